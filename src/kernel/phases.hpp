// Analyses that the schedules of every back end share.
#pragma once

#include "kernel/kernel.hpp"

namespace ferrule::lir {

/// A row kernel walks its inner axes once for each level of reductions that depend on each other, and once more if it
/// stores along them.
struct Phases {
  std::vector<bool> is_inner;                ///< Whether each instruction changes along the inner axes.
  std::vector<int> level;                    ///< How many walks must finish before it can be computed.
  std::vector<std::vector<int>> reductions;  ///< For each walk but the storing one.
  std::vector<int> inner_stores;
  std::vector<int> outer_stores;  ///< Those that happen once for a row, after all its walks.
  /// For each walk, what it computes that a later one needs again.
  std::vector<std::vector<int>> reused;
};
Phases phases_of(const Kernel& kernel);

/// An f32 total rounds each term to its own last place, and equal terms all round the same way. With more than this
/// many, the error could pass 1e-5.
constexpr Int max_plain_terms = 512;
/// Whether a reduction or a scan may add more than that to one total, and so needs more than f32 to do it.
bool is_long_sum(const Instruction& reduction, Expr terms);
/// The same for the depth of a product. Its terms seldom share a sign, so it is allowed more.
bool is_long_depth(Expr terms);

/// What a whole row has in common at a level. It is computed before the walk, so that no element computes it again.
std::vector<int> row_values(const Kernel& kernel, const Phases& phases, std::size_t level);

/// If a sum's terms are zeros from some place along its one inner axis on: the instruction that gives that place.
std::optional<int> bound_of(const Kernel& kernel, const Instruction& reduction);

/// For a scatter that combines whole rows, which are its last axis: their width. Two rows coincide or do not meet.
std::optional<Int> combined_row_width(const Kernel& kernel);

/// The axis to put in vector lanes: the last outer or the last inner one, whichever is contiguous in more accesses.
/// Nothing if the kernel must go element by element.
std::optional<int> vector_axis_of(const Kernel& kernel);

/// A kernel whose `axis` counts groups of `width` elements. `lane` is the position in a group.
struct Vectorized {
  Kernel kernel;
  Expr group;
  Expr lane;
  std::vector<bool> varies;  ///< From lane to lane.

  bool varies_in(Expr e) const;
  /// The distance from one lane to the next, if that is the same for all lanes.
  std::optional<Expr> stride_of(Expr e) const;
  Expr first_lane(Expr e) const { return sym::substitute(e, sym::replacing(lane, 0)); }
};
Vectorized vectorize(const Kernel& kernel, std::optional<int> axis, Int width);

}  // namespace ferrule::lir
