// Finds the masks of attention that depend on positions alone, so that a schedule can skip the keys that they hide.
#pragma once

#include "kernel/kernel.hpp"

namespace ferrule::lir {

/// A comparison that cuts the plane of queries and keys along a line. On one side, every key weighs nothing.
struct Mask {
  int test = 0;  ///< The instruction.
  bool shows_if = true;
  bool favours_late_queries = false;
  bool favours_late_keys = false;
};

std::vector<Mask> masks_of(const Kernel& attention);
/// Whether, where all these masks show a key, its logit is its score times a factor that is the same for a whole head.
bool only_scales_where_shown(const Kernel& attention, std::span<const Mask> masks);

}  // namespace ferrule::lir
