// Choosing elements by their values.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

struct Chosen {
  Value values;
  Value indices;  ///< i64
};

/// As `arg_extremum`, but an empty axis is an error.
Value position_of_extremum(Builder& b, Scalar op, Value x, Int axis, bool keep_axis, bool last = false);
/// As `argsort`, along any axis.
Value argsort_along(Builder& b, Value x, Int axis, bool descending);
/// The first `count` elements of the stable order.
Chosen top_k(Builder& b, Value x, Expr count, Int axis, bool largest);

}  // namespace ferrule::ir
