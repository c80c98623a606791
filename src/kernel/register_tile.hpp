// Register tiles for reductions: unroll and jam.
//
// Neighbouring results often read the same elements: windows overlap, and the columns of a narrow product share a row.
// A kernel that computes several of them at once loads each such element once, and its sums do not wait for each other.
#pragma once

#include "kernel/kernel.hpp"

namespace ferrule::lir {

/// The same work, with up to `most` positions along one outer axis in each step, and a reduction and a store for each.
/// A row of a window's taps becomes several operands of its reduction. The outer axes keep their numbers, and the one
/// in the lanes stays whole. Nothing if that would save few loads.
std::optional<Kernel> with_register_tile(const Kernel& kernel, int vector_axis, Int most);

}  // namespace ferrule::lir
