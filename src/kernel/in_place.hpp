#pragma once

#include "kernel/body.hpp"
#include "kernel/program.hpp"

namespace ferrule::lir {

/// Removes each launch that only copies a buffer, where the two buffers can be one. This is what makes a scatter into
/// a state, or an elementwise update of it, happen in place while the graph stays pure.
void remove_copies(std::vector<Launch>& launches, const std::vector<Buffer>& buffers);

}  // namespace ferrule::lir
