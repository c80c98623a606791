// x w  ->  (decode(x / s) decode(w / t)) s t, with scales that follow from the operands in each run.
#include <cmath>

#include "base/scaled_format.hpp"
#include "ops/rules.hpp"
#include "ops/training.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;
using Layout = ScaledQuant::Layout;

constexpr Int mx_block = 32;
constexpr Int nvfp4_block = 16;
// Above the largest int8 and f8e4m3, whose codes go to matrix instructions as they are.
constexpr double most_unscaled = 512;
constexpr int f32_mantissa_bits = 23;
constexpr int f32_bias = 127;

Value exponent_field(Builder& b, Value magnitude, int carry = 0) {
  return map(b, Scalar::shift_right, {add(b, bitcast(b, magnitude, DType::i32), carry), f32_mantissa_bits});
}

Value power_of_two(Builder& b, Value field) {
  return bitcast(b, map(b, Scalar::shift_left, {field, f32_mantissa_bits}), DType::f32);
}

/// Clamps, then rounds to the nearest value of the format, with ties to the even code.
Value rounded(Builder& b, Value x, const ScaledFormat& format) {
  const Value clamped = clamp(b, x, -format.largest, format.largest);
  const Value magnitude = map(b, Scalar::abs, {clamped});
  const int least_field = f32_bias + 1 - format.bias;
  const Value field = maximum(b, exponent_field(b, magnitude), least_field);
  const Value step = power_of_two(b, sub(b, field, format.mantissa_bits));
  if (format.mantissa_bits > 0) return mul(b, map(b, Scalar::round, {div(b, clamped, step)}), step);
  // With no mantissa, the exponent decides which code is even.
  const Value is_odd = cast(b, map(b, Scalar::bit_and, {sub(b, field, least_field), 1}), DType::f32);
  const Value steps = add(b, map(b, Scalar::round, {sub(b, div(b, magnitude, step), is_odd)}), is_odd);
  return mul(b, steps, where(b, less(b, clamped, 0), neg(b, step), step));
}

Value scale_for(Builder& b, Value x, const Ints& axes, double largest) {
  const Value most = reduce(b, Scalar::max, map(b, Scalar::abs, {x}), axes, true);
  // The floor keeps the scale of tiny numbers from vanishing.
  return where(b, less_equal(b, most, 0), 1, maximum(b, div(b, most, largest), 0x1p-127));
}

/// The operand is about `values * scale`. The scale is constant along the last axis, so it can wait for the product.
struct Quantized {
  Value values;
  Value scale;
};

/// Moves a power of two into the scale, so that values up to `largest` fit half precision, and their products f32.
Quantized with_headroom(Builder& b, Value values, Value scale, double largest) {
  const double factor = std::exp2(std::ceil(std::log2(largest / most_unscaled)));
  return factor <= 1 ? Quantized{values, scale} : Quantized{mul(b, values, 1 / factor), mul(b, scale, factor)};
}

Quantized in_blocks(Builder& b, Value x, const ScaledFormat& format, Layout layout) {
  const Int size = layout == Layout::mx ? mx_block : nvfp4_block;
  const Expr count = sym::ceil_div(x->extent(-1), size);
  const Shape rows = part(x->shape(), 0, x->rank() - 1);
  const Value padded = pad(b, x, Exprs(x->rank(), 0), joined(Exprs(rows.size(), 0), {count * size - x->extent(-1)}));
  const Value blocks = reshape(b, padded, joined(rows, {count, size}));
  Value scales = scale_for(b, blocks, {-1}, format.largest);
  Value whole = full(b, Shape(x->rank(), 1), 1, DType::f32);
  double largest = 1;
  if (layout == Layout::mx) {
    const Value rounded_up = power_of_two(b, exponent_field(b, scales, (1 << f32_mantissa_bits) - 1));
    scales = where(b, less(b, 0x1p-127, scales), rounded_up, scales);
  } else {
    const ScaledFormat scale_format = *scaled_format_named("f8e4m3");
    largest = format.largest * scale_format.largest;
    whole = scale_for(b, x, axes_between(0, x->rank()), largest);
    scales = rounded(b, div(b, scales, whole), scale_format);
  }
  // A block whose scale rounds to zero is all zeros.
  const Value divisors = where(b, equal(b, scales, 0), 1, mul(b, scales, whole));
  const Value values = mul(b, rounded(b, div(b, blocks, divisors), format), scales);
  return with_headroom(b, slice(b, reshape(b, values, padded->shape()), -1, 0, x->extent(-1)), whole, largest);
}

Quantized quantized(Builder& b, Value x, const std::string& format_name, Layout layout) {
  const ScaledFormat format = *scaled_format_named(format_name);
  x = cast(b, x, DType::f32);
  if (layout == Layout::mx || layout == Layout::nvfp4) return in_blocks(b, x, format, layout);
  const Value scale =
      scale_for(b, x, layout == Layout::per_row ? Ints{-1} : axes_between(0, x->rank()), format.largest);
  const Value scaled = div(b, x, scale);
  if (!format.dtype) return with_headroom(b, rounded(b, scaled, format), scale, format.largest);
  const Value in_range =
      is_float(*format.dtype) ? clamp(b, scaled, -format.largest, format.largest) : rounded(b, scaled, format);
  return with_headroom(b, cast(b, cast(b, in_range, *format.dtype), DType::f32), scale, format.largest);
}

}  // namespace

Graph quantize_products(const Graph& graph, const ScaledQuant& how, bool keeps_gradients) {
  if (how.format.empty() && how.lhs_format.empty()) return graph;
  const Graph nested =
      with_subgraphs(graph, [&](const Graph& inner) { return quantize_products(inner, how, keeps_gradients); });
  return rewrite(nested, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::contract) || inputs[1]->rank() != 2 || old.get<Int>("batch_axes") != 0 || !is_float(old.dtype()))
      return nullptr;
    const Quantized lhs =
        quantized(b, inputs[0], how.lhs_format.empty() ? how.format : how.lhs_format, how.layout.value());
    const Quantized rhs = quantized(b, move_axis(b, inputs[1], 0, 1),
                                    how.rhs_format.empty() ? how.format : how.rhs_format, how.layout.value());
    const Value product = contract(b, lhs.values, move_axis(b, rhs.values, 0, 1), 0, 1);
    const Value result = cast(b, mul(b, product, mul(b, lhs.scale, squeeze(b, rhs.scale, -1))), old.dtype());
    if (!keeps_gradients) return result;
    const auto decoded = [&](const Quantized& operand, Value exact) {
      return straight_through(b, cast(b, mul(b, operand.values, operand.scale), exact->dtype()), exact);
    };
    const Value weights = move_axis(b, decoded(rhs, move_axis(b, inputs[1], 0, 1)), 0, 1);
    return straight_through(b, result, contract(b, decoded(lhs, inputs[0]), weights, 0, 1));
  });
}

}  // namespace ferrule::passes
