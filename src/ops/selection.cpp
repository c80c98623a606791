#include "ops/selection.hpp"

#include "ops/host.hpp"

namespace ferrule::ir {

Value position_of_extremum(Builder& b, Scalar op, Value x, Int axis, bool keep_axis, bool last) {
  const int searched = checked_axis(axis, x->rank());
  b.require(x->extent(searched) - 1, fmt::format("an empty axis has no {}", op == Scalar::max ? "maximum" : "minimum"));
  return arg_extremum(b, op, x, searched, keep_axis, last);
}

Value argsort_along(Builder& b, Value x, Int axis, bool descending) {
  return move_axis(b, argsort(b, move_axis(b, x, axis, -1), descending), -1, axis);
}

Chosen top_k(Builder& b, Value x, Expr count, Int axis, bool largest) {
  const Value rows = move_axis(b, x, axis, -1);
  const Value order = slice(b, argsort(b, rows, largest), -1, 0, count);
  return {move_axis(b, take_along(b, rows, order, -1), -1, axis), move_axis(b, order, -1, axis)};
}

}  // namespace ferrule::ir
