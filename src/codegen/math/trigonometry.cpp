// The periodic functions and their inverses. Coefficients are interpolated here, from each function's series.
#include <cmath>
#include <numbers>

#include "codegen/math/transcendental.hpp"

namespace ferrule::math {
namespace {

using std::numbers::pi, std::numbers::sqrt2;

// What f64 lacks of pi / 2, and what it lacks of that.
constexpr double half_pi_low = 0x1.1a62633145c07p-54;
constexpr double half_pi_lowest = -0x1.f1976b7ed8fbcp-110;
// Up to here, those parts leave a remainder with all its bits right.
constexpr double max_angle = 0x1p40;
// Adding this rounds an f64 to an integer, which then stands in the low bits.
constexpr double shifter = 0x1.8p52;

long double alternating(int k) { return k % 2 == 0 ? 1 : -1; }

/// r + r^3 P(r^2), where `rest` is the series of P. The largest term is exact.
Real odd_function(const Real& r, const Real& square, const Curve& rest, double max_square, int terms) {
  return multiply_add(r * square, polynomial(square, interpolate(rest, 0, max_square, terms)), r);
}

// Cody and Waite's reduction, in f64 for both types.
ReducedAngle reduced_angle(const Real& x) {
  const Real angle = magnitude(x).widened();
  const Real shifted = multiply_add(angle, 2 / pi, shifter);
  const Real n = shifted - shifter;
  const Real r = cancelling_multiply_add(n, -half_pi_low, cancelling_multiply_add(n, -pi / 2, angle));
  return {x.is_wide() ? multiply_add(n, -half_pi_lowest, r) : r.narrowed_like(x),
          shifted.bits().as(Op::convert, x.by_type(DType::i32, DType::i64))};
}

Flag has_bit(const Register& word, Int bit) {
  const Register zero = word.emitter->constant({}, word.type);
  return !Flag{word.emitter->emit(Op::equal, DType::boolean, {word.with(Op::bit_and, bit), zero})};
}

/// For f32, where f64 has bits to spare. With x = r + (n + phase) pi, both sine and cosine are sin r, whose sign
/// alternates with n.
Real narrow_sinusoid(const Real& x, double phase) {
  const Real angle = x.widened();
  const Real shifted = multiply_add(angle, std::numbers::inv_pi, -phase) + shifter;
  const Real half_turns = (shifted - shifter) + phase;
  const Real r = multiply_add(half_turns, -2 * half_pi_low, cancelling_multiply_add(half_turns, -pi, angle));
  const Curve series = power_series([](int k) { return alternating(k) / factorial(2 * k + 1); });
  const Real value = r * polynomial(r * r, interpolate(series, 0, pi * pi / 4, 6));
  const Real sign = shifted.from_bits(shifted.bits().with(Op::shift_left, 63));
  return times_sign_of(value, sign).narrowed_like(x);
}

/// `quarter_turns` pi / 2 + angle, with what the type lacks of pi added first.
Real plus_quarter_turns(const Real& quarter_turns, const Real& angle) {
  const double high = angle.nearest(pi / 2);
  return multiply_add(quarter_turns, high, multiply_add(quarter_turns, (pi / 2 - high) + half_pi_low, angle));
}

/// asin |x| up to 1/2. Beyond that, acos |x| / 2, which is asin sqrt((1 - |x|) / 2).
std::pair<Real, Flag> folded_arcsine(const Real& x) {
  const Real a = magnitude(x);
  const Flag is_folded = a > 0.5;
  const Real square = where(is_folded, multiply_add(a, -0.5, 0.5), a * a);
  const Curve rest = power_series([](int k) {
    const int n = k + 1;
    return std::ldexp(factorial(2 * n) / (factorial(n) * factorial(n) * (2 * n + 1)), -2 * n);
  });
  return {odd_function(where(is_folded, square_root(square), a), square, rest, 0.25, x.by_type(5, 13)), is_folded};
}

}  // namespace

Real periodic_function_of(Scalar op, const Real& x, const ReducedAngle& angle) {
  constexpr double max_square = 0.6172;
  const Real square = angle.rest * angle.rest;
  const Curve sine_rest = power_series([](int k) { return -alternating(k) / factorial(2 * k + 3); });
  const Curve cosine_rest = power_series([](int k) { return -alternating(k) / factorial(2 * k + 2); });
  const Real sine = odd_function(angle.rest, square, sine_rest, max_square, x.by_type(3, 6));
  const Real cosine =
      multiply_add(square, polynomial(square, interpolate(cosine_rest, 0, max_square, x.by_type(4, 7))), 1);
  const Flag is_odd = has_bit(angle.turns, 1);
  if (op == Scalar::tan) return times_sign_of(where(is_odd, -cosine, sine) / where(is_odd, sine, cosine), x);
  const Real in_first_half = op == Scalar::sin ? where(is_odd, cosine, sine) : where(is_odd, -sine, cosine);
  const Real value = where(has_bit(angle.turns, 2), -in_first_half, in_first_half);
  return op == Scalar::sin ? times_sign_of(value, x) : value;
}

Partial periodic_function_of(Scalar op, const Real& x) {
  const Flag is_missing = magnitude(x) > max_angle;
  if (x.is_wide() || op == Scalar::tan) return {periodic_function_of(op, x, reduced_angle(x)), is_missing};
  return {narrow_sinusoid(x, op == Scalar::sin ? 0 : -0.5), is_missing};
}

Real arcsine(const Real& x) {
  const auto [angle, is_folded] = folded_arcsine(x);
  return times_sign_of(where(is_folded, plus_quarter_turns(x.number(1), angle * -2), angle), x);
}

Real arccosine(const Real& x) {
  const auto [angle, is_folded] = folded_arcsine(x);
  const Real quarter_turns = where(is_folded, where(x < 0, 2, x.number(0)), 1);
  return plus_quarter_turns(quarter_turns, times_sign_of(where(is_folded, angle + angle, -angle), x));
}

// Measured from the nearest of 0, pi / 4 and pi / 2, the angle is within pi / 8.
Real arctangent(const Real& x) {
  const Real a = magnitude(x);
  const Flag is_small = a < sqrt2 - 1;
  const Flag is_large = a > sqrt2 + 1;
  const Real above = where(is_small, a, where(is_large, -1, a - 1));
  const Real r = above / where(is_small, 1, where(is_large, a, a + 1));
  const Curve rest = power_series([](int k) { return -alternating(k) / (2 * k + 3); });
  const Real angle = odd_function(r, r * r, rest, (sqrt2 - 1) * (sqrt2 - 1), x.by_type(5, 11));
  return times_sign_of(plus_quarter_turns(where(is_small, 0, where(is_large, 1, x.number(0.5))), angle), x);
}

// While the quotient's integer part fits the mantissa, it is right or one too large, and the fused product is exact.
Partial truncated_remainder(const Real& x, const Real& y) {
  const Real a = magnitude(x);
  const Real b = magnitude(y);
  const Real quotient = a / b;
  const Real rest = cancelling_multiply_add(-truncated(quotient), b, a);
  const Real value = where(a < b, a, where(rest < 0, rest + b, rest));
  return {times_sign_of(value, x), quotient > std::ldexp(1.0, x.mantissa_bits())};
}

}  // namespace ferrule::math
