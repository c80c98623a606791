// StableHLO has no softmax, and the search for attention starts from one. So exp(x - max(x)) / sum(exp(x - max(x))) is
// raised to that op where its division is converted.
#include "import/stablehlo/ops/families.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

/// The node under some views and casts between floats, and where each element reads it.
std::pair<Value, Exprs> source_of(Value x) {
  Exprs position = coordinates_of(x->shape());
  const DType narrowest = x->dtype();
  while (true) {
    if (x->is(op::view) && view_of(x).guards.empty()) {
      position = sym::substitute(view_of(x).index, sym::at(position));
    } else if (!is_map(x, Scalar::cast) || x->dtype() != narrowest || x->input(0)->dtype() != DType::f32) {
      return {x, position};
    }
    x = x->input(0);
  }
}

/// Whether each element of `spread` is the reduction of its own row of `x`. Half precision may be reduced in f32.
bool is_row_reduction(Builder& b, Value spread, Scalar op, Value x, Int axis) {
  const auto found = source_of(b.local(spread));
  if (!found.first->is(op::reduce)) return false;
  const Value operand = found.first->dtype() == x->dtype() ? x : widened(b, x);
  return found == source_of(broadcast_to(b, reduce(b, op, operand, {axis}, true), x->shape()));
}

}  // namespace

Value as_softmax(Builder& b, Value x, Value divisor) {
  if (!is_map(x, Scalar::exp) || !is_map(x->input(0), Scalar::sub) || x->type != divisor->type) return nullptr;
  const Value logits = x->input(0)->input(0);
  const Value peak = x->input(0)->input(1);
  for (Int axis = x->rank(); axis-- > 0;) {
    if (is_row_reduction(b, divisor, Scalar::add, x, axis) && is_row_reduction(b, peak, Scalar::max, logits, axis))
      return softmax(b, logits, axis);
  }
  return nullptr;
}

}  // namespace ferrule::stablehlo
