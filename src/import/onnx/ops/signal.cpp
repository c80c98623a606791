// Fourier transforms, window functions and mel filters.
#include <numbers>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Expr size_input(Call& call, std::size_t i) { return call.sizes(scalar_input(call, i)).front(); }

/// A real signal has one component on its last axis.
Value as_signal(Builder& b, Value x) {
  const Expr components = x->extent(checked_axis(-1, x->rank()));
  b.require(sym::min(components - 1, 2 - components), "the last axis of a signal must have one or two elements");
  return components == 1 ? widened(b, x) : pad_axis(b, widened(b, x), -1, 0, 2 - components);
}

Value spectrum(Builder& b, Value x, int axis, bool is_one_sided) {
  const Expr length = x->extent(axis);
  return fourier(b, x, axis, /*inverse=*/false, is_one_sided ? sym::floor_div(length, 2) + 1 : length);
}

Item dft(Call& call) {
  Builder& b = call.b;
  const Int given_axis = call.opset < 20 ? call.integer("axis", 1)
                         : call.has(2)   ? call.fixed_integers(scalar_input(call, 2)).front()
                                         : -2;
  const int axis = checked_axis(given_axis, call.input(0)->rank());
  if (axis == call.input(0)->rank() - 1) fail("the last axis cannot be transformed");
  const bool is_inverse = call.flag("inverse");
  const bool is_one_sided = call.flag("onesided");
  Value x = as_signal(b, call.input(0));
  const Expr length = call.has(1)                  ? size_input(call, 1)
                      : is_inverse && is_one_sided ? 2 * x->extent(axis) - 2
                                                   : x->extent(axis);
  b.require(length - 1, "a Fourier transform needs at least one point");
  x = pad_axis(b, x, axis, 0, length - x->extent(axis));
  if (!is_inverse) return cast(b, spectrum(b, x, axis, is_one_sided), call.input(0)->dtype());
  if (is_one_sided) {
    // A bin and its missing conjugate add up to twice the real part.
    const Value bin = mul(b, along(b, arange(b, length), axis, x->rank()), 2);
    const Value is_paired = both(b, less(b, 0, bin), less(b, bin, number(b, length)));
    x = where(b, less(b, number(b, length), bin), 0, where(b, is_paired, mul(b, x, 2), x));
  }
  const Value y = div(b, fourier(b, x, axis, /*inverse=*/true), number(b, length, x->dtype()));
  return cast(b, is_one_sided ? slice(b, y, -1, 0, 1) : y, call.input(0)->dtype());
}

Item stft(Call& call) {
  Builder& b = call.b;
  const Value given = call.input(0);
  const Value signal = as_signal(b, given->rank() == 2 ? unsqueeze(b, given, 2) : input_of_rank(call, 0, 3));
  const Expr step = size_input(call, 1);
  const Expr length = call.has(2)   ? input_of_rank(call, 2, 1)->extent(0)
                      : call.has(3) ? size_input(call, 3)
                                    : signal->extent(1);
  if (call.has(3)) b.unify(length, size_input(call, 3), "the window must be as long as a frame");
  b.require(sym::min(step, length) - 1, "the step and the length of frames must be positive");
  b.require(signal->extent(1) - length, "the signal is shorter than a frame");
  const Shape shape{signal->extent(0), sym::floor_div(signal->extent(1) - length, step) + 1, length, signal->extent(2)};
  const Exprs at = coordinates_of(shape);
  Value frames = view(b, signal, {.shape = shape, .index = {at[0], at[1] * step + at[2], at[3]}});
  if (call.has(2)) frames = mul(b, frames, along(b, widened(b, call.input(2)), 2, 4));
  return cast(b, spectrum(b, frames, 2, call.flag("onesided", true)), given->dtype());
}

/// a - b cos(t) + c cos(2t)
Value cosine_window(Call& call, double constant_term, double first, double second) {
  Builder& b = call.b;
  const Expr size = size_input(call, 0);
  const Value period = number(b, call.flag("periodic", true) ? size : size - 1, DType::f64);
  const Value angle = div(b, mul(b, arange(b, size, DType::f64), 2 * std::numbers::pi), period);
  Value y = sub(b, constant_term, mul(b, map(b, Scalar::cos, {angle}), first));
  if (second != 0) y = add(b, y, mul(b, map(b, Scalar::cos, {mul(b, angle, 2)}), second));
  return cast(b, y, type_attribute(call, "output_datatype", DType::f32));
}

Item hamming_window(Call& call) {
  const double alpha = call.opset < 29 ? 25.0 / 46 : 0.54;
  return cosine_window(call, call.real("alpha", alpha), call.real("beta", 1 - alpha), 0);
}

/// Triangles whose corners are evenly spaced in log(1 + hertz / 700), and rounded down to bins.
Item mel_weights(Call& call) {
  Builder& b = call.b;
  const Expr bands = size_input(call, 0);
  const Expr length = size_input(call, 1);
  const auto real = [&](std::size_t i) { return cast(b, scalar_input(call, i), DType::f64); };
  const Value low = log1p(b, div(b, real(3), 700));
  const Value step = div(b, sub(b, log1p(b, div(b, real(4), 700)), low), number(b, bands + 2, DType::f64));
  const Value hertz = mul(b, expm1(b, add(b, low, mul(b, arange(b, bands + 2, DType::f64), step))), 700);
  const Value corners = floor(b, div(b, mul(b, hertz, number(b, length + 1, DType::f64)), real(2)));
  const Value left = slice(b, corners, 0, 0, bands);
  const Value peak = slice(b, corners, 0, 1, bands);
  const Value right = slice(b, corners, 0, 2, bands);
  const Value bin = along(b, arange(b, sym::floor_div(length, 2) + 1, DType::f64), 0, 2);
  const Value slope = where(b, less(b, bin, peak), div(b, sub(b, bin, left), maximum(b, sub(b, peak, left), 1)),
                            div(b, sub(b, right, bin), maximum(b, sub(b, right, peak), 1)));
  return cast(b, where(b, equal(b, bin, peak), 1, relu(b, slope)), type_attribute(call, "output_datatype", DType::f32));
}

}  // namespace

OpRows signal_ops() {
  return {
      {"BlackmanWindow", [](Call& call) -> Item { return cosine_window(call, 0.42, 0.5, 0.08); }},
      {"DFT", dft},
      {"HammingWindow", hamming_window},
      {"HannWindow", [](Call& call) -> Item { return cosine_window(call, 0.5, 0.5, 0); }},
      {"MelWeightMatrix", mel_weights},
      {"STFT", stft},
  };
}

}  // namespace ferrule::onnx
