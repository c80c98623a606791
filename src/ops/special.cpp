// Where a function chooses between formulas, each formula gets an argument that suits it, also where it is not chosen.
// Otherwise the gradient would be 0 times infinity there.
#include "ops/special.hpp"

#include <array>
#include <cmath>
#include <numbers>

#include "ops/shorthand.hpp"
#include "ops/training.hpp"

namespace ferrule::ir {
namespace {

using std::numbers::pi;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
// The Bernoulli numbers B2, B4 and so on. Their asymptotic series are exact to f64 from `series_start` on.
constexpr std::array bernoulli{1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                               5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
constexpr int series_start = 10;

Value bits_in(Builder& b, Value x) {
  expect_floats(x);
  return bitcast(b, x, integer_type(bits_of(x->dtype()), true));
}
Value integer_like(Builder& b, Value x, Int value) {
  return constant(b, scalar_tensor(x->dtype(), {.integer = value}));
}
Value masked(Builder& b, Value bits, Int mask) { return map(b, Scalar::bit_and, {bits, integer_like(b, bits, mask)}); }

/// -1 or 1, by the sign bit. Unlike `abs`, a product with it has a slope at 0.
Value unit_like(Builder& b, Value x) { return where(b, sign_bit(b, x), -1, scalar(b, 1, x->dtype())); }

/// By Horner's rule. The highest power comes first.
Value polynomial(Builder& b, const std::vector<double>& coefficients, Value x) {
  Value y = scalar(b, coefficients.front(), x->dtype());
  for (const double next : std::span(coefficients).subspan(1)) y = add(b, mul(b, y, x), next);
  return y;
}

/// From here on, 1 - erf(x) has lost more digits than the continued fraction lacks.
double erfc_tail_start(Value x) { return x->dtype() == DType::f64 ? 2 : 1; }

/// exp(x^2) erfc(x), by the even part of Laplace's continued fraction.
Value scaled_erfc_tail(Builder& b, Value x) {
  const int terms = x->dtype() == DType::f64 ? 24 : 20;
  const Value doubled_square = mul(b, square(b, x), 2);
  Value fraction = add(b, doubled_square, 4 * terms + 1);
  for (int k = terms; k > 0; --k)
    fraction = sub(b, add(b, doubled_square, 4 * k - 3), div(b, (2 * k - 1) * 2 * k, fraction));
  return div(b, mul(b, x, 2 * std::numbers::inv_sqrtpi), fraction);
}

/// The single-precision polynomials of M. Giles, "Approximating the erfinv function".
Value inverse_erf_f32(Builder& b, Value x) {
  const Value w = neg(b, log1p(b, neg(b, square(b, x))));
  const Value centre = polynomial(b,
                                  {2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
                                   -0.00125372503, -0.00417768164, 0.246640727, 1.50140941},
                                  sub(b, w, 2.5));
  const Value tail = polynomial(b,
                                {-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
                                 -0.0076224613, 0.00943887047, 1.00167406, 2.83297682},
                                sub(b, sqrt(b, maximum(b, w, 1)), 3));
  return mul(b, where(b, less(b, w, 5), centre, tail), x);
}

/// The inverse of erf, for `x` from 0 to 1 and `rest` 1 - x, which may be known more exactly. It is Winitzki's
/// approximation, and then Newton's method on log erfc, which is nearly a parabola. Those steps give the gradient.
Value inverse_erf_f64(Builder& b, Value x, Value rest) {
  constexpr double winitzki = 0.147;
  const Value wanted = where(b, less(b, x, 0.5), log1p(b, neg(b, minimum(b, x, 0.75))), log(b, rest));
  const Value logarithm = add(b, wanted, log1p(b, x));
  const Value middle = add(b, mul(b, logarithm, 0.5), 2 / (pi * winitzki));
  const Value root = sqrt(b, sub(b, square(b, middle), div(b, logarithm, winitzki)));
  Value y = stop_gradient(b, sqrt(b, relu(b, sub(b, root, middle))));
  for (int step = 0; step < 3; ++step) {
    const Value scaled = scaled_erfc(b, y);
    const Value near_zero = log1p(b, neg(b, map(b, Scalar::erf, {minimum(b, y, 1)})));
    const Value found = where(b, less(b, y, 0.5), near_zero, sub(b, log(b, scaled), square(b, y)));
    y = add(b, y, mul(b, sub(b, found, wanted), mul(b, scaled, std::sqrt(pi) / 2)));
  }
  return where(b, equal(b, rest, 0), infinity, y);
}

Value is_pole(Builder& b, Value x) { return both(b, less_equal(b, x, 0), equal(b, x, floor(b, x))); }
/// For a negative x, the angle pi x, less whole half turns, which are taken off exactly.
Value half_turns(Builder& b, Value x) { return mul(b, where(b, less(b, x, 0), sub(b, x, round(b, x)), 0.25), pi); }
Value reflected(Builder& b, Value x) { return where(b, less(b, x, 0), sub(b, 1, x), x); }

}  // namespace

DType integer_type(int bits, bool is_signed) {
  switch (bits) {
    case 8: return is_signed ? DType::i8 : DType::u8;
    case 16: return is_signed ? DType::i16 : DType::u16;
    case 32: return is_signed ? DType::i32 : DType::u32;
    case 64: return is_signed ? DType::i64 : DType::u64;
    default: fail("the bits of a {}-bit type cannot be computed with", bits);
  }
}

Value sign_bit(Builder& b, Value x) { return less(b, is_float(x->dtype()) ? bits_in(b, x) : x, 0); }

Value copy_sign(Builder& b, Value magnitude, Value sign) {
  return where(b, sign_bit(b, sign), neg(b, abs(b, magnitude)), abs(b, magnitude));
}

Value total_order_key(Builder& b, Value x) {
  const Value bits = bits_in(b, x);
  const Value all_but_sign = integer_like(b, bits, highest_of(bits->dtype()).integer);
  return where(b, less(b, bits, 0), map(b, Scalar::bit_xor, {bits, all_but_sign}), bits);
}

Value next_after(Builder& b, Value x, Value target) {
  const Value bits = bits_in(b, x);
  const Value grows = equal(b, less(b, x, target), less(b, 0, x));
  const Value least = add(b, masked(b, bits_in(b, target), lowest_of(bits->dtype()).integer), 1);
  const Value stepped = where(b, equal(b, x, 0), least, where(b, grows, add(b, bits, 1), sub(b, bits, 1)));
  const Value next = where(b, equal(b, x, target), target, bitcast(b, stepped, x->dtype()));
  const Value y = where(b, either(b, is_nan(b, x), is_nan(b, target)), not_a_number, next);
  return straight_through(b, y, where(b, equal(b, x, target), 0, x));
}

Value reduce_precision(Builder& b, Value x, Int exponent_bits, Int mantissa_bits) {
  if (!contains(Domain::floats, x->dtype()) || exponent_bits < 1 || mantissa_bits < 0)
    fail("cannot round {} to {} bits of exponent and {} of mantissa", to_string(x->type), exponent_bits, mantissa_bits);
  const int width = bits_of(x->dtype());
  int own_mantissa = width == 64 ? 52 : 23;
  if (is_half(x->dtype())) own_mantissa = format_of(x->dtype()).mantissa_bits;
  Value y = x;
  if (const Int dropped = own_mantissa - mantissa_bits; dropped > 0) {
    const Value bits = bits_in(b, x);
    const Value is_odd = masked(b, map(b, Scalar::shift_right, {bits, static_cast<int>(dropped)}), 1);
    const Value carried = add(b, add(b, bits, is_odd), integer_like(b, bits, (Int{1} << (dropped - 1)) - 1));
    y = bitcast(b, masked(b, carried, -(Int{1} << dropped)), x->dtype());
  }
  if (exponent_bits < width - 1 - own_mantissa) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    y = where(b, less(b, abs(b, y), std::ldexp(1, bias + 1)), y, mul(b, y, infinity));
    y = where(b, less(b, abs(b, y), std::ldexp(1, 1 - bias)), mul(b, y, 0), y);
  }
  return where(b, is_nan(b, x), x, y);
}

// Adding a half first would round the float just below a half up to 1.
Value round_half_away(Builder& b, Value x) {
  const Value whole = floor(b, abs(b, x));
  return copy_sign(b, where(b, less_equal(b, 0.5, sub(b, abs(b, x), whole)), add(b, whole, 1), whole), x);
}

// A third is not a float, and one step of Newton's method removes the error of that.
Value cube_root(Builder& b, Value x) {
  const Value magnitude = abs(b, widened(b, x));
  const Value guess = map(b, Scalar::pow, {magnitude, 1.0 / 3});
  const Value root = add(b, guess, div(b, sub(b, div(b, magnitude, square(b, guess)), guess), 3));
  return copy_sign(b, cast(b, where(b, is_nan(b, root), magnitude, root), x->dtype()), x);
}

// The smaller side is divided by the larger, so that the quotient and its gradient stay finite.
Value atan2(Builder& b, Value y, Value x) {
  expect_floats(y);
  const Value rise = widened(b, y);
  const Value run = widened(b, x);
  const Value is_steep = less(b, abs(b, run), abs(b, rise));
  // Two zeros and two infinities have an angle, but no quotient.
  const Value are_infinite = both(b, equal(b, abs(b, rise), infinity), equal(b, abs(b, run), infinity));
  const Value level_rise = where(b, are_infinite, unit_like(b, rise), rise);
  const Value level_run = where(b, either(b, are_infinite, equal(b, run, 0)), unit_like(b, run), run);
  const Value quotient = div(b, where(b, is_steep, run, level_rise), where(b, is_steep, rise, level_run));
  const Value acute = map(b, Scalar::atan, {quotient});
  const Value half_turn = mul(b, unit_like(b, rise), pi);
  const Value level = where(b, sign_bit(b, run), add(b, acute, half_turn), acute);
  return cast(b, where(b, is_steep, sub(b, mul(b, half_turn, 0.5), acute), level), y->dtype());
}

Value hypot(Builder& b, Value x, Value y) {
  expect_floats(x);
  const Value run = abs(b, widened(b, x));
  const Value rise = abs(b, widened(b, y));
  const Value larger = maximum(b, run, rise);
  const Value ratio = div(b, minimum(b, run, rise), where(b, equal(b, larger, 0), 1, larger));
  const Value length = mul(b, larger, sqrt(b, add(b, square(b, ratio), 1)));
  return cast(b, where(b, either(b, equal(b, run, infinity), equal(b, rise, infinity)), infinity, length), x->dtype());
}

Value erfc(Builder& b, Value x) {
  constexpr int underflows = 30;
  expect_floats(x);
  const Value wide = widened(b, x);
  const Value is_tail = less(b, erfc_tail_start(x), wide);
  const Value bounded = where(b, is_tail, minimum(b, wide, underflows), underflows);
  const Value tail = mul(b, scaled_erfc_tail(b, bounded), exp(b, neg(b, square(b, bounded))));
  return cast(b, where(b, is_tail, tail, sub(b, 1, map(b, Scalar::erf, {wide}))), x->dtype());
}

Value scaled_erfc(Builder& b, Value x) {
  // From here on the function falls as 1 / x, and the fraction's squares are still finite.
  constexpr double asymptotic = 1e9;
  expect_floats(x);
  const Value wide = widened(b, x);
  const Value is_tail = less(b, erfc_tail_start(x), wide);
  const Value large = where(b, is_tail, wide, erfc_tail_start(x));
  const Value bounded = minimum(b, large, asymptotic);
  const Value tail = mul(b, scaled_erfc_tail(b, bounded), div(b, bounded, large));
  const Value small = where(b, is_tail, 0, wide);
  const Value centre = mul(b, exp(b, square(b, small)), sub(b, 1, map(b, Scalar::erf, {small})));
  return cast(b, where(b, is_tail, tail, centre), x->dtype());
}

Value inverse_erf(Builder& b, Value x) {
  expect_floats(x);
  const Value sign = unit_like(b, x);
  const Value size = mul(b, x, sign);
  if (x->dtype() == DType::f64) return mul(b, inverse_erf_f64(b, size, sub(b, 1, size)), sign);
  return where(b, equal(b, size, 1), mul(b, sign, infinity), cast(b, inverse_erf_f32(b, widened(b, x)), x->dtype()));
}

Value inverse_normal_cdf(Builder& b, Value given) {
  expect_floats(given);
  const Value p = cast(b, given, DType::f64);
  const Value centred = sub(b, mul(b, p, 2), 1);
  const Value sign = unit_like(b, centred);
  const Value rest = mul(b, where(b, less(b, p, 0.5), p, sub(b, 1, p)), 2);
  const Value y = inverse_erf_f64(b, mul(b, centred, sign), rest);
  return cast(b, mul(b, y, mul(b, sign, std::numbers::sqrt2)), given->dtype());
}

// Stirling's series, after a shift. Its terms cancel near the zeros at 1 and 2, so it is summed in f64.
Value log_gamma(Builder& b, Value given) {
  expect_floats(given);
  const Value x = cast(b, given, DType::f64);
  const Value z = reflected(b, x);
  const Value is_small = less(b, z, series_start);
  const Value small = where(b, is_small, z, 1);
  Value rising = small;
  for (int k = 1; k < series_start; ++k) rising = mul(b, rising, add(b, small, k));
  const Value w = where(b, is_small, add(b, z, series_start), z);
  std::vector<double> coefficients;
  for (int k = std::ssize(bernoulli); k > 0; --k) coefficients.push_back(bernoulli[k - 1] / (2 * k * (2 * k - 1)));
  const Value series = div(b, polynomial(b, coefficients, div(b, 1, square(b, w))), w);
  Value y = add(b, sub(b, mul(b, sub(b, w, 0.5), log(b, w)), w), add(b, series, std::log(2 * pi) / 2));
  y = sub(b, y, where(b, is_small, log(b, rising), 0));
  y = where(b, less(b, x, 0), sub(b, log(b, div(b, pi, abs(b, map(b, Scalar::sin, {half_turns(b, x)})))), y), y);
  y = straight_through(b, where(b, either(b, equal(b, x, 1), equal(b, x, 2)), 0, y), y);
  return cast(b, where(b, either(b, is_pole(b, x), equal(b, x, infinity)), infinity, y), given->dtype());
}

Value digamma(Builder& b, Value given) {
  expect_floats(given);
  const Value x = cast(b, given, DType::f64);
  const Value z = reflected(b, x);
  const Value w = add(b, z, series_start);
  std::vector<double> coefficients;
  for (int k = std::ssize(bernoulli); k > 0; --k) coefficients.push_back(bernoulli[k - 1] / (2 * k));
  coefficients.push_back(0);
  Value y = sub(b, sub(b, log(b, w), div(b, 0.5, w)), polynomial(b, coefficients, div(b, 1, square(b, w))));
  y = sub(b, y, div(b, 1, z));  // Adding 0 would lose the sign of -0.
  for (int k = 1; k < series_start; ++k) y = sub(b, y, div(b, 1, add(b, z, k)));
  y = where(b, less(b, x, 0), sub(b, y, div(b, pi, map(b, Scalar::tan, {half_turns(b, x)}))), y);
  return cast(b, where(b, both(b, is_pole(b, x), less(b, x, 0)), not_a_number, y), given->dtype());
}

}  // namespace ferrule::ir
