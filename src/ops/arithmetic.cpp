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

Value power(Builder& b, Value base, Value exponent) {
  if (is_float(base->dtype())) return map(b, Scalar::pow, {base, exponent});
  // Exponentiation by squaring.
  Value result = full(b, base->shape(), 1, base->dtype());
  Value squared = base;
  for (int bit = 0; bit < bits_of(base->dtype()); ++bit, squared = square(b, squared)) {
    const Value is_set =
        differ(b, both(b, map(b, Scalar::shift_right, {exponent, bit}), scalar(b, 1, base->dtype())), 0);
    result = where(b, is_set, mul(b, result, squared), result);
  }
  return where(b, both(b, less(b, exponent, 0), differ(b, abs(b, base), 1)), 0, result);
}

Value saturated_integer(Builder& b, Value x, DType to) {
  const Value wide = widened(b, x);
  const Value bounded = where(b, is_nan(b, wide), 0, maximum(b, wide, to_double(lowest_of(to), to)));
  // The highest integer may be no float, but the one after it is.
  const double past_highest = std::ldexp(1, bits_of(to) - (is_signed_integer(to) ? 1 : 0));
  const Value fits = less(b, bounded, past_highest);
  return where(b, fits, cast(b, where(b, fits, bounded, 0), to), constant(b, scalar_tensor(to, highest_of(to))));
}

}  // namespace ferrule::ir
