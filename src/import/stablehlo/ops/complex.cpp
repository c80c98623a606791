// Complex numbers, as arithmetic on their two parts, and Fourier transforms.
#include "import/stablehlo/ops/families.hpp"
#include "ops/movement.hpp"
#include "ops/special.hpp"
#include "ops/spectrum.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

Item as_complex(Builder& b, const Item& x) {
  return x.imaginary ? x : Item(x.real, full(b, x.real->shape(), 0, x.real->dtype()));
}

Item chosen(Builder& b, Value condition, const Item& x, const Item& y) {
  return {where(b, condition, x.real, y.real), where(b, condition, x.imaginary, y.imaginary)};
}

Item number_like(Builder& b, const Item& x, double real) {
  return as_complex(b, full(b, x.real->shape(), real, x.real->dtype()));
}

Value is_zero(Builder& b, const Item& z) { return both(b, equal(b, z.real, 0), equal(b, z.imaginary, 0)); }
Value magnitude(Builder& b, const Item& z) { return hypot(b, z.real, z.imaginary); }
Value sin(Builder& b, Value x) { return map(b, Scalar::sin, {x}); }
Value cos(Builder& b, Value x) { return map(b, Scalar::cos, {x}); }
/// A product that is 0 wherever `factor` is, even if the other side has overflowed.
Value scaled(Builder& b, Value x, Value factor) { return where(b, equal(b, factor, 0), factor, mul(b, x, factor)); }

Item times(Builder& b, const Item& x, const Item& y) {
  return bilinear(b, x, y, [&](Value u, Value v) { return mul(b, u, v); });
}

// Smith's method, which squares neither part of the divisor.
Item over(Builder& b, const Item& x, const Item& y) {
  const Value is_flat = less_equal(b, abs(b, y.imaginary), abs(b, y.real));
  // Multiplying both sides by -i makes the divisor's real part the larger one.
  const auto turned = [&](const Item& z) { return chosen(b, is_flat, z, {z.imaginary, neg(b, z.real)}); };
  const auto [p, q] = turned(x);
  const auto [r, s] = turned(y);
  const Value ratio = where(b, equal(b, s, 0), 0, div(b, s, r));
  const Value scale = add(b, r, mul(b, s, ratio));
  return {div(b, add(b, p, scaled(b, q, ratio)), scale), div(b, sub(b, q, scaled(b, p, ratio)), scale)};
}

Item exponential(Builder& b, const Item& z) {
  const Value length = exp(b, z.real);
  return {mul(b, length, cos(b, z.imaginary)), scaled(b, length, sin(b, z.imaginary))};
}

// cos(y) - 1 is -2 sin(y / 2)^2, which does not cancel.
Item exponential_minus_one(Builder& b, const Item& z) {
  const Value versine = mul(b, square(b, sin(b, mul(b, z.imaginary, 0.5))), 2);
  return {sub(b, mul(b, expm1(b, z.real), cos(b, z.imaginary)), versine), exponential(b, z).imaginary};
}

Item logarithm(Builder& b, const Item& z) { return {log(b, magnitude(b, z)), atan2(b, z.imaginary, z.real)}; }

Item log_plus_one(Builder& b, const Item& z) {
  const Item plain = logarithm(b, {add(b, z.real, 1), z.imaginary});
  const Value excess = add(b, mul(b, z.real, add(b, z.real, 2)), square(b, z.imaginary));
  return {where(b, less(b, magnitude(b, z), 0.5), mul(b, log1p(b, excess), 0.5), plain.real), plain.imaginary};
}

// The larger part of the root comes from a sum, and the other from it, so nothing cancels.
Item square_root(Builder& b, const Item& z) {
  const Value larger = sqrt(b, add(b, mul(b, magnitude(b, z), 0.5), mul(b, abs(b, z.real), 0.5)));
  const Value smaller = where(b, is_zero(b, z), 0, div(b, abs(b, z.imaginary), mul(b, larger, 2)));
  const Item root = chosen(b, less(b, z.real, 0), {smaller, larger}, {larger, smaller});
  return {root.real, copy_sign(b, root.imaginary, z.imaginary)};
}

Item power(Builder& b, const Item& base, const Item& exponent) {
  const Item general = exponential(b, times(b, logarithm(b, base), exponent));
  const Value vanishes = both(b, is_zero(b, base), less(b, 0, exponent.real));
  return chosen(b, is_zero(b, exponent), number_like(b, base, 1),
                chosen(b, vanishes, number_like(b, base, 0), general));
}

Item sine(Builder& b, const Item& z) {
  return {scaled(b, map(b, Scalar::cosh, {z.imaginary}), sin(b, z.real)),
          mul(b, map(b, Scalar::sinh, {z.imaginary}), cos(b, z.real))};
}

Item cosine(Builder& b, const Item& z) {
  return {mul(b, map(b, Scalar::cosh, {z.imaginary}), cos(b, z.real)),
          neg(b, scaled(b, map(b, Scalar::sinh, {z.imaginary}), sin(b, z.real)))};
}

// By the addition theorem, with tanh(iy) = i tan(y), so nothing overflows.
Item hyperbolic_tangent(Builder& b, const Item& z) {
  const Value along = tanh(b, z.real);
  const Value across = map(b, Scalar::tan, {z.imaginary});
  return over(b, {along, across}, {number_like(b, z, 1).real, mul(b, along, across)});
}

Item tangent(Builder& b, const Item& z) {
  const Item swapped = hyperbolic_tangent(b, {z.imaginary, z.real});
  return {swapped.imaginary, swapped.real};
}

Item direction(Builder& b, const Item& z) {
  const Value length = magnitude(b, z);
  return chosen(b, is_zero(b, z), z, {div(b, z.real, length), div(b, z.imaginary, length)});
}

Conversion unary(Item (*formula)(Builder&, const Item&)) {
  return [formula](Call& call) { return formula(call.b, as_complex(call.b, call.item(0))); };
}

Conversion binary(Item (*formula)(Builder&, const Item&, const Item&)) {
  return [formula](Call& call) {
    conform_operands(call);
    return formula(call.b, as_complex(call.b, call.item(0)), as_complex(call.b, call.item(1)));
  };
}

Value compare(Call& call) {
  Builder& b = call.b;
  conform_operands(call);
  const Item x = as_complex(b, call.item(0));
  const Item y = as_complex(b, call.item(1));
  const Value is_equal = both(b, equal(b, x.real, y.real), equal(b, x.imaginary, y.imaginary));
  const std::string_view wanted = call.word("comparison_direction");
  if (wanted != "EQ" && wanted != "NE") fail("complex numbers can be compared only for equality");
  return wanted == "EQ" ? is_equal : map(b, Scalar::bit_not, {is_equal});
}

Item convert_parts(Call& call) {
  const TensorType& to = call.result_type();
  const Item x = as_complex(call.b, call.item(0));
  return {converted(call.b, x.real, to.dtype), to.is_complex ? converted(call.b, x.imaginary, to.dtype) : nullptr};
}

/// All `length` bins of a real signal's spectrum, from the first half: the others are their conjugates.
Value whole_spectrum(Builder& b, Value half, Expr length) {
  half = conformed(b, half, with_extent(half->shape(), -2, sym::floor_div(length, 2) + 1));
  View how{.shape = with_extent(half->shape(), -2, length)};
  how.index = coordinates_of(how.shape);
  Expr& bin = how.index[half->rank() - 2];
  bin = sym::min(bin, length - bin);
  const Value whole = view(b, half, how);
  const Value is_conjugate = less(b, number(b, length), mul(b, iota(b, how.shape, -2), 2));
  return where(b, both(b, is_conjugate, equal(b, iota(b, how.shape, -1), 1)), neg(b, whole), whole);
}

Item fft(Call& call) {
  Builder& b = call.b;
  const std::string_view kind = call.word("fft_type");
  const Ints lengths = call.integers("fft_length");
  const auto& [real, imaginary] = call.item(0);
  const bool is_inverse = kind == "IFFT" || kind == "IRFFT";
  if (!is_inverse && kind != "FFT" && kind != "RFFT") fail("'{}' is no kind of transform", kind);
  if (lengths.empty() || std::ssize(lengths) > real->rank() || std::ranges::min(lengths) < 1 ||
      (kind == "RFFT") == (imaginary != nullptr)) {
    fail("{} has no {} of the lengths {}", to_string(real->type), kind, lengths);
  }
  const Int last = real->rank() - 1;
  Value x = imaginary ? stack(b, {real, imaginary}, -1) : unsqueeze(b, real, -1);
  // The real side of a transform belongs to the last axis.
  if (kind == "RFFT") x = fourier(b, x, last, false, sym::floor_div(x->extent(last), 2) + 1);
  for (Int axis = real->rank() - std::ssize(lengths); axis < last; ++axis) x = fourier(b, x, axis, is_inverse);
  if (kind == "IRFFT") x = whole_spectrum(b, x, lengths.back());
  if (kind != "RFFT") x = fourier(b, x, last, is_inverse);
  if (is_inverse) x = div(b, x, number(b, sym::product(as_exprs(lengths)), x->dtype()));
  return {pick(b, x, -1, 0), kind == "IRFFT" ? nullptr : pick(b, x, -1, 1)};
}

}  // namespace

Item bilinear(Builder& b, const Item& x, const Item& y, const std::function<Value(Value, Value)>& product) {
  if (!x.imaginary && !y.imaginary) return product(x.real, y.real);
  const auto [p, q] = as_complex(b, x);
  const auto [r, s] = as_complex(b, y);
  return {sub(b, product(p, r), product(q, s)), add(b, product(p, s), product(q, r))};
}

std::map<std::string, Conversion, std::less<>> complex_arithmetic() {
  return {
      {"chlo.square", unary([](Builder& b, const Item& z) { return times(b, z, z); })},
      {"stablehlo.abs", unary([](Builder& b, const Item& z) { return Item(magnitude(b, z)); })},
      {"stablehlo.compare", compare},
      {"stablehlo.convert", convert_parts},
      {"stablehlo.cosine", unary(cosine)},
      {"stablehlo.divide", binary(over)},
      {"stablehlo.exponential", unary(exponential)},
      {"stablehlo.exponential_minus_one", unary(exponential_minus_one)},
      {"stablehlo.log", unary(logarithm)},
      {"stablehlo.log_plus_one", unary(log_plus_one)},
      {"stablehlo.multiply", binary(times)},
      {"stablehlo.power", binary(power)},
      {"stablehlo.rsqrt",
       unary([](Builder& b, const Item& z) { return over(b, number_like(b, z, 1), square_root(b, z)); })},
      {"stablehlo.sign", unary(direction)},
      {"stablehlo.sine", unary(sine)},
      {"stablehlo.sqrt", unary(square_root)},
      {"stablehlo.tan", unary(tangent)},
      {"stablehlo.tanh", unary(hyperbolic_tangent)},
  };
}

Converters complex_ops() {
  using enum Converter::OnComplex;
  const auto from_parts = [](Call& call) {
    if (call[0]->dtype() != call[1]->dtype()) fail("its parts must have one type");
    return Item(call[0], conformed(call.b, call[1], call[0]->shape()));
  };
  return {
      {"stablehlo.complex", {from_parts}},
      {"stablehlo.fft", {fft, handled}},
      {"stablehlo.imag", {[](Call& call) { return as_complex(call.b, call.item(0)).imaginary; }, handled}},
      {"stablehlo.real", {[](Call& call) { return call[0]; }, handled}},
  };
}

}  // namespace ferrule::stablehlo
