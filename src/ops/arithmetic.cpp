#include "ops/arithmetic.hpp"

#include "ops/shorthand.hpp"
#include "ops/training.hpp"

namespace ferrule::ir {

Value fold(Builder& b, Scalar op, const Values& operands) {
  const bool is_extremum = op == Scalar::min || op == Scalar::max;
  Value result = operands.front();
  for (const Value next : std::span(operands).subspan(1))
    result = is_extremum ? fair_extremum(b, op, result, next) : map(b, op, {result, next});
  return result;
}

Value sign(Builder& b, Value x) {
  // A zero passes through, but its gradient must not.
  if (is_float(x->dtype())) x = stop_gradient(b, x);
  const Value unless_positive = is_unsigned_integer(x->dtype()) ? x : where(b, less(b, x, 0), -1, x);
  return where(b, less(b, 0, x), 1, unless_positive);
}

Value remainder(Builder& b, Value x, Value divisor) {
  const Value rest = map(b, Scalar::rem, {x, divisor});
  if (is_unsigned_integer(rest->dtype())) return rest;
  const Value has_other_sign = both(b, differ(b, rest, 0), differ(b, less(b, rest, 0), less(b, divisor, 0)));
  return where(b, has_other_sign, add(b, rest, divisor), rest);
}

}  // namespace ferrule::ir
