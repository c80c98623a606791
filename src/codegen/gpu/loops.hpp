// How any GPU divides elementwise kernels, reductions and scans among its threads.
//
// Where lanes run along an outer axis, a thread has a group of lanes to itself, and does their reductions one element
// after another. Where they run along an inner axis, a row is shared by some threads of a block, and stays in their
// registers from one reduction to the next if it fits.
#pragma once

#include "kernel/phases.hpp"

namespace ferrule::gpu {

/// A window with up to so many taps is short enough for one thread to unroll.
constexpr Int max_unrolled_taps = 64;

struct LoopForm {
  lir::Kernel kernel;       ///< With a register tile, if one pays.
  std::optional<int> axis;  ///< The one in the lanes.
  int lanes;
};
LoopForm loop_form_of(const lir::Kernel& kernel);

/// A long reduction is shared even if that means strided reads: one thread would take forever.
bool shares_rows(const LoopForm& form);

struct RowSharing {
  Int threads;  ///< Of each row.
  /// Where a reduction runs down columns, the threads of so many rows take turns, and so read whole sectors.
  Int abreast;
  Int rows_per_block;
  bool is_held;  ///< Whether the row stays in registers.
  bool lanes_are_inner;
};
/// `outer` and `inner` count groups of lanes.
RowSharing row_sharing_of(const LoopForm& form, const Exprs& outer, const Exprs& inner, Int most_block_threads);

/// The loads of an elementwise kernel that are contiguous along another axis than its lanes. They are best transposed
/// in shared memory.
struct Crossing {
  int axis = 0;
  std::vector<int> loads;
};
Crossing crossing_of(const LoopForm& form);

/// A thread's share of a scanned row should be about so many groups.
constexpr Int scanned_chunks = 4;
Int threads_for_scan(Expr groups, Expr rows, Int most_block_threads);

/// A walk for these reductions can end at the largest of the values of some instructions. None if it cannot.
std::vector<int> bounds_of(const lir::Vectorized& body, const std::vector<int>& reductions);

}  // namespace ferrule::gpu
