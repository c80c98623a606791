#pragma once

#include "kernel/body.hpp"
#include "kernel/program.hpp"

namespace ferrule::lir {

/// Removes each launch that only copies a buffer, where the two buffers can be one. This is what makes a scatter into
/// a state, or an elementwise update of it, happen in place while the graph stays pure.
void remove_copies(std::vector<Launch>& launches, const std::vector<Buffer>& buffers, bool overwrites_states);

/// Has a row kernel write over an operand that nothing else needs any more, as a gradient of logits can.
void overwrite_spent_rows(std::vector<Launch>& launches, const std::vector<Buffer>& buffers);

/// Pairs outputs with those of the `donated` inputs that have their type, and that nothing needs once they are written.
std::map<int, int> find_donors(const std::vector<Launch>& launches, const Program& program,
                               const std::vector<std::string>& donated);

}  // namespace ferrule::lir
