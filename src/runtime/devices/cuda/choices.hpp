// Chooses among a kernel's schedules, once sizes are known.
#pragma once

#include "runtime/devices/cuda/code.hpp"

namespace ferrule::cuda {

/// A schedule, and how many blocks share the depth of each tile.
struct Choice {
  int schedule = 0;
  int split = 1;
};

/// Every choice among these schedules that is legal for these sizes, the most promising first.
std::vector<Choice> rank_choices(const KernelCode& code, std::span<const int> schedules, std::span<const Int> scalars,
                                 int sms);

/// Such as "128x256x4c2/1": the tile and its stages, a letter for the style, the blocks that share an operand if
/// they are persistent and otherwise an SM, and the split.
std::string name_of(const KernelCode& code, const Choice& choice);

/// Large clusters cannot use every SM.
double usable_sms(int sms, int cluster);

}  // namespace ferrule::cuda
