// Runs stretches of compiled code, and the host ops between them.
#pragma once

#include "runtime/executable.hpp"
#include "runtime/plan.hpp"

namespace ferrule::runtime {

using LoadStretch = std::function<std::unique_ptr<Executable>(const Stretch&)>;

/// The sequence must outlive the result.
std::unique_ptr<Executable> load_stages(const Sequence& sequence, const LoadStretch& load, const Transfer& transfer,
                                        Device device);

}  // namespace ferrule::runtime
