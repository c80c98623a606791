// StableHLO has no softmax, and the search for attention starts from one. So exp(x - max(x)) / sum(exp(x - max(x))) is
// raised to that op where its division is converted.
#include "import/stablehlo/ops/families.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

struct Reading {
  Value value;
  Exprs position;

  bool operator==(const Reading&) const = default;
};

/// Looks through views, and through the casts by which half precision is reduced in f32.
Reading source_of(Reading reading, DType dtype) {
  const auto is_exact = [&](Value x) { return x->dtype() == dtype || (is_half(dtype) && x->dtype() == DType::f32); };
  while (true) {
    const Value x = reading.value;
    if (x->is(op::view) && view_of(x).guards.empty()) {
      reading.position = sym::substitute(view_of(x).index, sym::at(reading.position));
    } else if (!is_map(x, Scalar::cast) || !is_exact(x) || !is_exact(x->input(0))) {
      return reading;
    }
    reading.value = x->input(0);
  }
}

/// Whether each element of `spread` is the reduction of its own row of `x`, however `vmap` has transposed the two.
bool is_row_reduction(Value spread, Scalar op, Value x, Int axis) {
  const Exprs at = coordinates_of(x->shape());
  const auto [total, row] = source_of({spread, at}, x->dtype());
  const auto moves = [&](Expr e) { return e.depends_on(at[axis]); };
  if (!total->is(op::reduce) || total->get<Scalar>("op") != op || total->get<Int>("depth") != 1 || at[axis] == 0 ||
      total->input(0)->extent(-1) != x->extent(axis) || std::ranges::any_of(row, moves)) {
    return false;
  }
  return source_of({total->input(0), joined(row, {at[axis]})}, x->dtype()) == source_of({x, at}, x->dtype());
}

}  // namespace

Value as_softmax(Builder& b, Value x, Value divisor) {
  if (!is_map(x, Scalar::exp) || !is_map(x->input(0), Scalar::sub) || x->type != divisor->type) return nullptr;
  const Value logits = x->input(0)->input(0);
  const Value peak = x->input(0)->input(1);
  for (Int axis = x->rank(); axis-- > 0;) {
    if (is_row_reduction(divisor, Scalar::add, x, axis) && is_row_reduction(peak, Scalar::max, logits, axis))
      return softmax(b, logits, axis);
  }
  return nullptr;
}

}  // namespace ferrule::stablehlo
