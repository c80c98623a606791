// Choosing elements by their values.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

namespace op {
/// {descending, count}: the first `count` places of `argsort`. `lower_sorts` turns it into kernels.
extern const Op argsort;
}  // namespace op

struct Chosen {
  Value values;
  Value indices;  ///< i64
};

/// As `arg_extremum`, but an empty axis is an error.
Value position_of_extremum(Builder& b, Scalar op, Value x, Int axis, bool keep_axis, bool last = false);
/// The stable order along the last axis, as i64, or its first `count` places. NaN counts as the largest value.
Value argsort(Builder& b, Value x, bool descending, std::optional<Expr> count = std::nullopt);
/// As `argsort`, along any axis.
Value argsort_along(Builder& b, Value x, Int axis, bool descending);
/// The first `count` elements of the stable order.
Chosen top_k(Builder& b, Value x, Expr count, Int axis, bool largest);

/// The row-major offsets of the true elements, as i64[n]. Only n goes to the host.
Value true_offsets(Builder& b, Value mask);
/// Greedy non-maximum suppression. Boxes are f32[batch, n, 4] as two opposite corners, and scores f32[batch, classes,
/// n]. The limit is i64[] for each class, and the thresholds are f32[]. Gives i64[kept, 3]: batch, class and box.
Value suppress_boxes(Builder& b, Value boxes, Value scores, Value limit, Value overlap_threshold,
                     Value score_threshold);

}  // namespace ferrule::ir
