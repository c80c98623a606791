// Runs elementwise regions through one kernel that interprets their encoding, so that none needs compiling.
#pragma once

#include "codegen/cuda/schedules.hpp"
#include "kernel/region.hpp"

namespace ferrule::cuda {

Schedule schedule_region(const lir::Region& region);
/// Extends a launch's buffers to the `Region` of `skeletons/region.cuh`.
void describe_region(Ints& arguments, const lir::Region& region, std::span<const Int> sizes);

}  // namespace ferrule::cuda
