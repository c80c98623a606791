// Steps, as reports and profiles show them.
#pragma once

#include "runtime/executor.hpp"

namespace ferrule::runtime {

KernelInfo info_of(const Program& program, const Launch& launch);
/// Of a call, a branch or a loop.
inline KernelInfo host_step_info(const std::string& source) { return {"host", {source}}; }

/// Gives `visit` each launch, and null for each call, branch and loop, in the order of the program's text.
void for_each_reported(const Program& program, const std::function<void(const KernelInfo&, const Launch*)>& visit);

/// `KernelProfile::shape` and `depth`, over the kernel's parameters.
std::pair<Exprs, Exprs> sizes_shown(const Kernel& kernel);

/// All but its time.
KernelProfile profile_of(const Program& program, const Dispatch& dispatch, const Sizes& sizes,
                         const std::function<Limits(DType)>& limits);

}  // namespace ferrule::runtime
