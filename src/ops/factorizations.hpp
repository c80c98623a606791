// Dense linear algebra on batches of matrices, as loops that handle one row or column in each step.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

/// The x with `a` x = `rhs`. Only the lower triangle of `a` is read, or else the upper.
Value solve_triangular(Builder& b, Value a, Value rhs, bool is_lower, bool has_unit_diagonal);

/// The lower factor, from the lower triangle of `a`. Where `a` is not positive definite, it is NaN from the first bad
/// column on.
Value cholesky(Builder& b, Value a);

struct LuFactors {
  Value factors;  ///< U, and below the diagonal L, whose own diagonal is 1.
  Value pivots;   ///< i64: the row that step `i` exchanged with row `i`.
};
/// Gaussian elimination.
LuFactors lu_factors(Builder& b, Value a, bool has_partial_pivoting = true);

}  // namespace ferrule::ir
