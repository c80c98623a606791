// Chooses among a kernel's schedules, once sizes are known.
#pragma once

#include "runtime/devices/cuda/code.hpp"

namespace ferrule::cuda {

/// A schedule, and how many blocks share the depth of each tile.
struct Choice {
  int schedule = 0;
  int split = 1;
};

/// Every legal choice for these sizes, the most promising first.
std::vector<Choice> rank_choices(const KernelCode& code, std::span<const Int> scalars, const Gpu& gpu);

}  // namespace ferrule::cuda
