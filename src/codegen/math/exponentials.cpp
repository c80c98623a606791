// The exponential, the logarithm, and what is made of them. Coefficients that are written as decimals are minimax fits
// of relative error. The others are interpolated here, from each function's series.
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>

#include "codegen/math/transcendental.hpp"

namespace ferrule::math {
namespace {

using std::numbers::ln2, std::numbers::log2e;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
// What remains of an argument of exp is within ln 2 / 2 of zero.
constexpr double max_remainder = 0.3466;
// Of ((m - 1) / (m + 1))^2, for m between the roots of 1/2 and 2.
constexpr double max_ratio_squared = 0.0295;

/// Beyond this, exp is 0 or infinite.
double max_argument_for(const Real& like) { return like.by_type(110, 746); }

/// A sum whose terms are kept apart, for twice the precision: double-double arithmetic.
struct Sum {
  Real high;
  Real low;
};

/// Dekker's Fast2Sum, for an `a` that is the larger or zero.
Sum exact_sum(const Real& a, const Real& b) {
  const Real high = a + b;
  return {high, b - (high - a)};
}

Sum exact_product(const Real& a, const Real& b) {
  const Real high = a * b;
  return {high, cancelling_multiply_add(a, b, -high)};
}

/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
std::pair<double, double> ln2_parts(const Real& like) {
  if (like.is_wide()) return {0x1.62e42feep-1, 0x1.a39ef35793c76p-33};
  return {0.693359375, ln2 - 0.693359375};
}

/// Adding this rounds to an integer, which then stands in the low bits.
double shifter_for(const Real& like) { return std::ldexp(1.5, like.mantissa_bits()); }

/// The power of two whose biased exponent stands in the low bits.
Real from_biased_exponent(const Real& shifted) {
  return shifted.from_bits(shifted.bits().with(Op::shift_left, shifted.mantissa_bits()));
}

Real two_to_the(const Real& n) { return from_biased_exponent(n + (shifter_for(n) + n.exponent_bias())); }

/// x = n ln 2 + r, by Cody and Waite's reduction.
struct Reduced {
  Real n;
  Real r;
  Real scale;  ///< 2^(n + offset), if that is a normal number.
};

Reduced reduced(const Real& x, int offset) {
  const double shifter = shifter_for(x) + x.exponent_bias() + offset;
  const Real shifted = multiply_add(x, log2e, shifter);
  const Real n = shifted - shifter;
  const auto [high, low] = ln2_parts(x);
  return {n, multiply_add(n, -low, multiply_add(n, -high, x)), from_biased_exponent(shifted)};
}

/// e^r - 1 for a reduced argument.
Real growth(const Real& r, int terms) {
  const Curve rest = power_series([](int k) { return 1 / factorial(k + 2); });
  return multiply_add(r * r, polynomial(r, interpolate(rest, -max_remainder, max_remainder, terms)), r);
}
Real growth(const Real& r) { return growth(r, r.by_type(6, 11)); }

/// e^(x + correction). It scales in two steps, to reach both the largest and the subnormal results.
Real full_exponential(const Real& x, const std::optional<Real>& correction) {
  const Reduced parts = reduced(clamped(x, -max_argument_for(x), max_argument_for(x)), 0);
  const Real half = multiply_add(parts.n, 0.5, shifter_for(x)) - shifter_for(x);
  const Real scale = two_to_the(half);
  return multiply_add(growth(correction ? parts.r + *correction : parts.r), scale, scale) * two_to_the(parts.n - half);
}

/// e^|x| / 4 - `less`. The quarter stays finite for as long as sinh and cosh do.
Real quarter_exponential(const Real& x, double less) {
  const Reduced parts = reduced(at_most(magnitude(x), (x.exponent_bias() + 2.25) * ln2), -2);
  return multiply_add(growth(parts.r), parts.scale, parts.scale - less);
}

/// n and m such that a positive normal x is 2^n m, with m between the roots of 1/2 and 2.
std::pair<Real, Real> exponent_and_mantissa_of_normal(const Real& x) {
  const Int root_half = x.by_type<Int>(0x3f3504f3, 0x3fe6a09e667f3bcd);
  const Register exponent = x.bits().with(Op::subtract, root_half).with(Op::shift_right, x.mantissa_bits());
  const Real m = x.from_bits(x.bits().with(Op::subtract, exponent.with(Op::shift_left, x.mantissa_bits())));
  return {exponent.as(Op::convert, DType::i32).as(Op::convert, x.held().type), m};
}

std::pair<Real, Real> exponent_and_mantissa(const Real& x) {
  const Flag is_subnormal = x < std::ldexp(1.0, 1 - x.exponent_bias());
  const auto [n, m] = exponent_and_mantissa_of_normal(where(is_subnormal, x * std::ldexp(1.0, x.mantissa_bits()), x));
  return {where(is_subnormal, n - x.mantissa_bits(), n), m};
}

/// The series of 2 atanh(s) / s in s^2, from term `first` on.
Coefficients atanh_tail(int first, int terms) {
  return interpolate(power_series([=](int k) { return 2.0L / (2 * (k + first) + 1); }), 0, max_ratio_squared, terms);
}

/// ln(1 + d) = 2 atanh(s), with s = d / (2 + d). Since 2 s = d - s d, the largest term is exact.
Real logarithm_near_one(const Real& d, int terms) {
  const Real s = d / (d + 2);
  const Real square = s * s;
  return multiply_add(s, multiply_add(square, polynomial(square, atanh_tail(1, terms)), -d), d);
}

/// ln(2^n (1 + d)).
Real logarithm_of_parts(const Real& n, const Real& d) {
  const auto [high, low] = ln2_parts(d);
  return multiply_add(n, high, multiply_add(n, low, logarithm_near_one(d, d.by_type(3, 7))));
}

/// Corrects a logarithm where `x` is zero, infinite or NaN.
Real with_limits(const Real& logarithm, const Real& x) {
  return where(equal(x, 0), -infinity, where(x < infinity, logarithm, x));
}

/// ln(1 + t) for t >= 0, and ln 2 more in the lanes that `doubles` names.
Real logarithm_of_one_plus(const Real& t, const std::optional<Flag>& doubles = std::nullopt) {
  const auto [n, m] = exponent_and_mantissa_of_normal(t + 1);
  // The mantissa has lost the last bits of t, unless t is so large that they do not count.
  const Real scale = two_to_the(-n);
  const Real d = where(n < t.mantissa_bits(), multiply_add(t, scale, scale - 1), m - 1);
  return where(t < infinity, logarithm_of_parts(doubles ? where(*doubles, n + 1, n) : n, d), t);
}

/// ln x, to about ten more bits than its type has.
Sum precise_logarithm(const Real& x) {
  const double two_thirds_low = (2.0 / 3 - x.nearest(2.0 / 3)) + 0x1.5555555555555p-55;  // What the type lacks of 2/3.
  const auto [n, m] = exponent_and_mantissa(x);
  const Real d = m - 1;
  const Sum divisor = exact_sum(2, d);
  const Real inverse = 1 / divisor.high;
  const Real s = d * inverse;
  const Real s_low = multiply_add(-s, divisor.low, cancelling_multiply_add(-s, divisor.high, d)) * inverse;

  // 2 s + 2/3 s^3 needs both halves, and the rest of the series only one.
  const auto [square, square_low] = exact_product(s, s);
  const auto [cube, cube_low] = exact_product(square, s);
  const Sum second = exact_product(cube, 2.0 / 3);
  Real rest =
      multiply_add(multiply_add(square_low, s, cube_low), 2.0 / 3, multiply_add(cube, two_thirds_low, second.low));
  rest = multiply_add(s_low, polynomial(square, {2, 2, 2}), rest);
  rest = multiply_add(cube * square, polynomial(square, atanh_tail(2, x.by_type(4, 8))), rest);

  const auto [ln2_high, ln2_low] = ln2_parts(x);
  const Sum first = exact_sum(n * ln2_high, s + s);
  const Sum both = exact_sum(first.high, second.high);
  return exact_sum(both.high, multiply_add(n, ln2_low, first.low + both.low) + rest);
}

/// e^(y ln x) for x >= 0. The product magnifies the logarithm's error, so that needs more bits than the result.
Real positive_power(const Real& x, const Real& y) {
  if (x.is_wide() || !x.held().emitter->has_fast_f64()) {
    const Sum log = precise_logarithm(x);
    const Sum product = exact_product(y, with_limits(log.high, x));
    return full_exponential(
        product.high, where(magnitude(product.high) < max_argument_for(x), multiply_add(y, log.low, product.low), 0));
  }
  const auto [n, m] = exponent_and_mantissa(x);
  const Real log = multiply_add(with_limits(n, x).widened(), ln2, logarithm_near_one((m - 1).widened(), 4));
  const Reduced parts = reduced(clamped(y.widened() * log, -max_argument_for(x), max_argument_for(x)), 0);
  return multiply_add(growth(parts.r, 6), parts.scale, parts.scale).narrowed_like(x);
}

/// x P(x^2) / Q(x^2), for a function that is 1 from `limit` on.
Real odd_saturating(const Real& x, double limit, const Coefficients& above, const Coefficients& below) {
  const Real t = clamped(x, -limit, limit);
  const Real square = t * t;
  const Real numerator = t * polynomial(square, above);
  return clamped(numerator / polynomial(square, below), -1, 1);
}

/// e^(x^2) erfc(x) for x >= 1, by Laplace's continued fraction.
long double scaled_complement(long double x) {
  constexpr int depth = 500;
  long double denominator = x;
  for (int k = depth; k > 0; --k) denominator = x + k / (2 * denominator);
  return std::numbers::inv_sqrtpi_v<long double> / denominator;
}

/// The series up to 1, and beyond it 1 - erfc, whose smooth factor is a polynomial in (x - c) / (x + c).
Real wide_error_function(const Real& x) {
  static constexpr double centre = 2.5;
  constexpr double limit = 6;
  const Real a = at_most(magnitude(x), limit);
  const Real square = a * a;
  const Curve series = power_series([](int k) {
    const long double term = 2 * std::numbers::inv_sqrtpi_v<long double> / (factorial(k) * (2 * k + 1));
    return k == 0 ? term - 1 : k % 2 == 0 ? term : -term;
  });
  const Real near = multiply_add(a, polynomial(square, interpolate(series, 0, 1, 13)), a);

  const auto folded = [](const auto& value) { return (value - centre) / (value + centre); };
  const Curve smooth = [](long double t) { return scaled_complement(centre * (1 + t) / (1 - t)); };
  const Reduced parts = reduced(-square, 0);
  const Real bell = multiply_add(growth(parts.r), parts.scale, parts.scale);
  const Real far = multiply_add(-bell, polynomial(folded(a), interpolate(smooth, folded(1.0), folded(limit), 16)), 1);
  return times_sign_of(where(a < 1, near, far), x);
}

/// From here on, x^2 + 1 and x^2 - 1 round to x^2.
Flag is_huge(const Real& x) { return x > std::ldexp(1.0, x.mantissa_bits()); }

}  // namespace

Real exponential(const Real& x) {
  if (x.is_wide()) return full_exponential(x, std::nullopt);
  // Scaling by 2^(n - 1) lets n reach 128, and makes n = -126 give zero.
  const Reduced parts = reduced(clamped(x, -87.6, 88.8), -1);
  Coefficients doubled{1, 0.999999707, 0.499991495, 0.166676363, 0.0418979392, 0.00829031325};
  for (double& coefficient : doubled) coefficient *= 2;
  return polynomial(parts.r, doubled) * parts.scale;
}

Real logarithm(const Real& x) {
  const auto [n, m] = exponent_and_mantissa(x);
  return where(x < 0, not_a_number, with_limits(logarithm_of_parts(n, m - 1), x));
}

Real power(const Real& x, const Real& y) {
  const auto is_whole = [](const Real& value) { return equal(truncated(value), value); };
  const Real base = magnitude(x);
  Real result = positive_power(base, y);
  result = where(equal(y, 0) | equal(x, 1) | (equal(base, 1) & is_whole(y)), 1, result);
  result = where(is_whole(y) & !is_whole(y * 0.5), times_sign_of(result, x), result);
  return where((x < 0) & (x > -infinity) & !is_whole(y), not_a_number, result);
}

Real error_function(const Real& x) {
  if (x.is_wide()) return wide_error_function(x);
  return odd_saturating(x, 4.25, {1.12837911, 0.190407142, 0.052748818, 0.00376564753, 0.000284883659, 2.05008519e-06},
                        {1, 0.502076685, 0.114109397, 0.0149692772, 0.00116254343, 3.80917409e-05});
}

// (t + t / (t + 1)) / 2 with t = e^x - 1, which cancels nothing near zero.
Real hyperbolic_sine(const Real& x) {
  const Real quarter = quarter_exponential(x, 0.25);
  const Real value = multiply_add(quarter / (quarter + 0.25), 0.5, quarter + quarter);
  // A quarter of a tiny number could lose bits.
  return where(magnitude(x) < std::ldexp(1.0, -x.mantissa_bits()), x, times_sign_of(value, x));
}

Real hyperbolic_cosine(const Real& x) {
  const Real quarter = quarter_exponential(x, 0);
  return multiply_add(quarter, 2, 0.125 / quarter);
}

Real hyperbolic_tangent(const Real& x) {
  if (!x.is_wide()) {
    return odd_saturating(x, 9, {1, 0.133810267, 0.00349558867, 2.06090899e-05, 1.33546711e-08},
                          {1, 0.467143416, 0.025876984, 0.000328563561, 7.77656226e-07});
  }
  // t / (t + 2) with t = e^2x - 1.
  const Reduced parts = reduced(at_most(magnitude(x), 20) * 2, 0);
  const Real t = multiply_add(growth(parts.r), parts.scale, parts.scale - 1);
  return times_sign_of(t / (t + 2), x);
}

// The three inverses are logarithms of 1 plus something, which is arranged to cancel nothing.
Real inverse_hyperbolic_sine(const Real& x) {
  const Real a = magnitude(x);
  const Real t = multiply_add(a, a / (square_root(multiply_add(a, a, 1)) + 1), a);
  return times_sign_of(logarithm_of_one_plus(where(is_huge(a), a, t), is_huge(a)), x);
}

Real inverse_hyperbolic_cosine(const Real& x) {
  const Real d = x - 1;
  const Real t = d + square_root(multiply_add(d, d, d + d));
  return where(x < 1, not_a_number, logarithm_of_one_plus(where(is_huge(x), x, t), is_huge(x)));
}

Real inverse_hyperbolic_tangent(const Real& x) {
  const Real a = magnitude(x);
  const Real twice = a + a;
  return where(a > 1, not_a_number, times_sign_of(logarithm_of_one_plus(twice / (1 - a)) * 0.5, x));
}

}  // namespace ferrule::math
