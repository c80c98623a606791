// Where the lanes of an access lie when they are not simply neighbours. A gather takes a cycle or two for each lane,
// and most accesses can do without one.
#pragma once

#include "kernel/phases.hpp"

namespace ferrule::cpu {

/// Lanes that a few loads and one shuffle reach, as those of a strided, reversed or repeated axis.
struct LanePattern {
  Exprs starts;  ///< Of runs that are as long as the vector.
  /// For each lane, its element of those runs laid end to end.
  std::vector<int> sources;
};

std::optional<LanePattern> pattern_of(const lir::Vectorized& body, Expr offset, int lanes);

/// For an offset that is linear in pieces, as that of a reflecting pad or of a tiled axis is: expressions that have the
/// same value in two lanes only if those and all between them lie in one piece. Nothing unless some piece has
/// neighbouring lanes.
std::optional<Exprs> piece_numbers(const lir::Vectorized& body, Expr offset);

/// The groups of lanes that stay clear of a padded border. Their loads need no masks.
struct Interior {
  lir::Vectorized body;
  Exprs guards;  ///< A group is one of them if none of these is negative. They name no lane and no inner axis.
};

/// For lanes along an outer axis. Nothing if no load would lose a guard.
std::optional<Interior> interior_of(const lir::Vectorized& body);

}  // namespace ferrule::cpu
