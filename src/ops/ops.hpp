// The vocabulary that importers and the public builder write models in.
// Operands broadcast as in NumPy, but types never convert by themselves. A negative axis counts from the end.
#pragma once

#include "ops/primitives.hpp"

namespace ferrule::ir {

/// Checks an axis, and makes it non-negative.
int checked_axis(Int axis, Int rank);

// Leaves.
Value input(Builder& b, const std::string& name, const Type& type);
Value state(Builder& b, const std::string& name, const Type& type);
/// Shares the elements.
Value constant(Builder& b, const Tensor& value);
Value scalar(Builder& b, double value, DType dtype);
Value full(Builder& b, const Shape& shape, double value, DType dtype);
/// An i64 tensor whose elements are an expression of `coordinates_of(shape)` and symbols.
Value index(Builder& b, const Shape& shape, Expr value);
/// Each element's position along `axis`.
Value iota(Builder& b, const Shape& shape, Int axis);

// Elementwise.
/// A value, or a number that takes the type of the values beside it.
struct Operand {
  Operand(Value tensor) : value(tensor) {}
  Operand(double literal) : number(literal) {}
  Operand(int literal) : number(literal) {}

  Value value = nullptr;
  double number = 0;
};

Value map(Builder& b, Scalar op, const std::vector<Operand>& operands);
/// Floats that a small format cannot hold become its infinity or NaN. Clamp first to saturate.
Value cast(Builder& b, Value x, DType to);
Value bitcast(Builder& b, Value x, DType to);
inline Value add(Builder& b, Operand x, Operand y) { return map(b, Scalar::add, {x, y}); }
inline Value sub(Builder& b, Operand x, Operand y) { return map(b, Scalar::sub, {x, y}); }
inline Value mul(Builder& b, Operand x, Operand y) { return map(b, Scalar::mul, {x, y}); }
inline Value div(Builder& b, Operand x, Operand y) { return map(b, Scalar::div, {x, y}); }
inline Value minimum(Builder& b, Operand x, Operand y) { return map(b, Scalar::min, {x, y}); }
inline Value maximum(Builder& b, Operand x, Operand y) { return map(b, Scalar::max, {x, y}); }
inline Value clamp(Builder& b, Value x, Operand low, Operand high) { return minimum(b, maximum(b, x, low), high); }
inline Value equal(Builder& b, Operand x, Operand y) { return map(b, Scalar::eq, {x, y}); }
inline Value less(Builder& b, Operand x, Operand y) { return map(b, Scalar::lt, {x, y}); }
inline Value less_equal(Builder& b, Operand x, Operand y) { return map(b, Scalar::le, {x, y}); }
inline Value is_nan(Builder& b, Value x) { return map(b, Scalar::ne, {x, x}); }
inline Value where(Builder& b, Value condition, Operand x, Operand y) {
  return map(b, Scalar::select, {condition, x, y});
}
inline Value neg(Builder& b, Value x) { return map(b, Scalar::neg, {x}); }
inline Value exp(Builder& b, Value x) { return map(b, Scalar::exp, {x}); }
inline Value log(Builder& b, Value x) { return map(b, Scalar::log, {x}); }
inline Value sqrt(Builder& b, Value x) { return map(b, Scalar::sqrt, {x}); }
inline Value tanh(Builder& b, Value x) { return map(b, Scalar::tanh, {x}); }
inline Value relu(Builder& b, Value x) { return maximum(b, x, 0); }
Value log1p(Builder& b, Value x);
Value expm1(Builder& b, Value x);
Value softplus(Builder& b, Value x);
/// As `log`. That of a sigmoid, or of 1 less one, stays finite where the sigmoid itself rounds to 0 or 1.
Value stable_log(Builder& b, Value x);
/// As `minimum` or `maximum`, but a tie shares the gradient even with a constant, where a ReLU's gets none.
Value fair_extremum(Builder& b, Scalar op, Value x, Value y);
Value sigmoid(Builder& b, Value x);
/// For 1 / (exp(u) + 1), the value `u`. Null for anything else.
Value sigmoid_exponent(Value x);
Value silu(Builder& b, Value x);
Value gelu(Builder& b, Value x, bool tanh_approximation = false);

// Movement.
Shape broadcast_shapes(Builder& b, const Shape& x, const Shape& y);
Value broadcast_to(Builder& b, Value x, const Shape& shape);
Value reshape(Builder& b, Value x, const Shape& shape);
/// Axis `i` of the result is axis `order[i]` of `x`.
Value transpose(Builder& b, Value x, const Ints& order);
Value move_axis(Builder& b, Value x, Int from, Int to);
Value unsqueeze(Builder& b, Value x, Int axis);
Value squeeze(Builder& b, Value x, Int axis);
/// `length` elements from `start`, which must all exist.
Value slice(Builder& b, Value x, Int axis, Expr start, Expr length, Int step = 1);
/// As Python's `x[start:stop:step]`: negative ends count from the back, and both are clamped.
Value slice_range(Builder& b, Value x, Int axis, Expr start, Expr stop, Int step = 1);
/// One amount for each axis. A negative amount crops.
Value pad(Builder& b, Value x, const Exprs& before, const Exprs& after, double fill = 0);
Value concat(Builder& b, const Values& pieces, Int axis);
/// Where each operand of a concatenation starts along its axis.
Exprs piece_starts(const Node& concat);
/// As `numpy.take`.
Value take(Builder& b, Value data, Value indices, Int axis);
/// `data` after NumPy's `data[indices] = values`.
Value put(Builder& b, Value data, Value indices, Value values);
/// As `numpy.take_along_axis`, with no broadcasting.
Value take_along(Builder& b, Value data, Value indices, Int axis);
/// `data` with `values` written along `axis` from `position`, an integer tensor with one element.
Value update_slice(Builder& b, Value data, Value values, Value position, Int axis);

// Along axes. `op` is add, mul, min or max.
Value reduce(Builder& b, Scalar op, Value x, const Ints& axes, bool keep_axes = false);
/// As `reduce` by min or max. But of equal elements the first gets the whole gradient, where otherwise all share it.
Value first_extremum(Builder& b, Scalar op, Value x, const Ints& axes, bool keep_axes = false);
Value mean(Builder& b, Value x, const Ints& axes, bool keep_axes = false);
Value cumulative(Builder& b, Scalar op, Value x, Int axis);
/// The position of the first, or else the last, minimum or maximum.
Value arg_extremum(Builder& b, Scalar op, Value x, Int axis, bool keep_axis = false, bool last = false);
Value softmax(Builder& b, Value x, Int axis);
Value log_softmax(Builder& b, Value x, Int axis);
/// Both normalise over `first_axis` and the axes after it. Scale and shift the result yourself.
Value layer_norm(Builder& b, Value x, Int first_axis, double epsilon);
Value rms_norm(Builder& b, Value x, Int first_axis, double epsilon);

// Products.
/// As `numpy.matmul`.
Value matmul(Builder& b, Value lhs, Value rhs);

struct AttentionOptions {
  std::optional<double> scale;  ///< By default 1 / sqrt(d).
  Value mask = nullptr;         ///< Booleans that keep keys, or floats to add. It broadcasts to the scores.
  bool causal = false;          ///< The last query sees every key.
  double soft_cap = 0;
};
/// q is [..., heads, queries, d]. k and v are [..., kv_heads, keys, d], and each of their heads serves several of q's.
Value attention(Builder& b, Value q, Value k, Value v, const AttentionOptions& options = {});
/// What `attention` takes the softmax of.
Value attention_logits(Builder& b, Value q, Value k, const AttentionOptions& options);

/// A window that slides over the axes after the first two. Every list has an entry for each of those axes.
struct Window {
  Ints strides;
  Ints dilations;
  Exprs before;  ///< Padding.
  Exprs after;
};
/// [batch, channels, positions...] becomes [batch, channels, window positions..., kernel...].
Value windows(Builder& b, Value x, const Shape& kernel, const Window& window, double fill);
/// x is [batch, channels, positions...], and weights are [outputs, channels / groups, kernel...].
Value conv(Builder& b, Value x, Value weights, const Window& window, Int groups = 1);
/// The reverse of `windows`: each element of the result, whose last axes are `lengths`, sums the taps that fall on it.
/// The window's `after` follows from those, and is not read.
Value overlap_add(Builder& b, Value patches, const Shape& lengths, const Window& window);
/// The reverse of `conv`, with weights [channels, outputs / groups, kernel...]. The rest is as for `overlap_add`.
Value conv_transpose(Builder& b, Value x, Value weights, const Shape& lengths, const Window& window, Int groups);

}  // namespace ferrule::ir
