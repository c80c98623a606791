// For the rows of `ops.def` whose public arguments are not yet in the form that src/ops takes: empty lists for
// defaults, -1 for a size, a number for a tensor. Adapters check and convert. What an op computes belongs in src/ops.
#pragma once

#include "ops/vocabulary.hpp"

namespace ferrule::adapt {

// These hide the public types of the same names.
using ir::Builder;
using ir::Operand;
using ir::Value;
using ir::Values;

/// A number becomes a scalar of the other operand's type, which must hold it exactly. Two numbers are f32.
Values typed(Builder& b, Operand x, Operand y);

template <Scalar op>
Value unary(Builder& b, Value x) {
  return ir::map(b, op, {x});
}

template <Scalar op>
Value binary(Builder& b, Operand x, Operand y) {
  return ir::fold(b, op, typed(b, x, y));
}

template <Scalar op>
Value swapped(Builder& b, Operand x, Operand y) {
  return binary<op>(b, y, x);
}

template <auto definition>
Value on_operands(Builder& b, Operand x, Operand y) {
  const Values operands = typed(b, x, y);
  return definition(b, operands[0], operands[1]);
}

Value where(Builder& b, Value condition, Operand x, Operand y);

// Movement.
Value reshape(Builder& b, Value x, Exprs shape);
Value slice(Builder& b, Value x, Int axis, std::optional<Expr> start, std::optional<Expr> stop, Int step);
Value pad(Builder& b, Value x, Int axis, Expr before, Expr after, double fill);

template <auto definition>
Value triangle(Builder& b, Value x, Expr offset) {
  return definition(b, x, ir::number(b, offset));
}

// Indexing.
Value gather_at(Builder& b, Value data, const Values& position);
/// It is in kernels.cpp, since it marks the edge of a kernel.
Value element_at(Builder& b, Value data, const Values& position);
Value scatter_at(Builder& b, Value data, const Values& position, Value values, Combine combine);
Value scatter_along(Builder& b, Value data, Value indices, Value values, Int axis, Combine combine);
Value scatter_mean(Builder& b, Value data, Value indices, Value values, Int axis, bool counts_data);

// Along axes.
inline Ints axes_or_all(Value x, const std::optional<Ints>& axes) {
  return axes.value_or(ir::axes_between(0, x->rank()));
}

template <auto definition>
auto over_axes(Builder& b, Value x, const std::optional<Ints>& axes, bool keep_axes) {
  return definition(b, x, axes_or_all(x, axes), keep_axes);
}

template <Scalar op>
Value reduce(Builder& b, Value x, const std::optional<Ints>& chosen, bool keep_axes) {
  const Ints axes = axes_or_all(x, chosen);
  // As PyTorch's `max(dim)`.
  const bool first_wins = (op == Scalar::min || op == Scalar::max) && axes.size() == 1;
  return first_wins ? ir::first_extremum(b, op, x, axes, keep_axes) : ir::reduce(b, op, x, axes, keep_axes);
}

template <Scalar op>
Value position_of(Builder& b, Value x, Int axis, bool keep_axis) {
  return ir::position_of_extremum(b, op, x, axis, keep_axis);
}

template <Scalar op>
Value cumulative(Builder& b, Value x, Int axis) {
  return ir::cumulative(b, op, x, axis);
}

template <auto norm>
Value on_last_axis(Builder& b, Value x, double epsilon) {
  return norm(b, x, -1, epsilon);
}

Value fft(Builder& b, Value x);

// Ops with options, whose fields are the last arguments.
Value attention(Builder& b, Value q, Value k, Value v, Value mask, bool causal, std::optional<double> scale,
                double soft_cap, Int window, Value key_padding);
Value conv(Builder& b, Value x, Value weights, const Ints& strides, const Ints& padding, const Ints& dilations,
           Int groups);
Value conv_transpose(Builder& b, Value x, Value weights, const Ints& strides, const Ints& padding,
                     const Ints& output_padding, const Ints& dilations, Int groups);

Value deform_conv(Builder& b, Value x, Value weights, Value offsets, Value mask, Int offset_groups, const Ints& strides,
                  const Ints& padding, const Ints& dilations, Int groups);
inline Value roi_align(Builder& b, Value x, Value boxes, Value images, const Exprs& bins, double scale, Int samples,
                       bool centered, bool position_sensitive) {
  return ir::roi_align(b, x, boxes, images, {bins, scale, samples, centered, position_sensitive});
}

ir::Window window_over(Value x, const Ints& strides, const Ints& padding, const Ints& dilations);

template <auto definition>
auto pool(Builder& b, Value x, const Ints& kernel, const Ints& strides, const Ints& padding, const Ints& dilations,
          bool ceil_mode) {
  if (x->rank() != std::ssize(kernel) + 2) fail("a kernel of {} cannot slide over {}", kernel, to_string(x->type));
  const ir::Window window = window_over(x, strides.empty() ? kernel : strides, padding, dilations);
  return definition(b, x, ir::Pooling{{kernel.begin(), kernel.end()}, window, ceil_mode});
}

inline Value average_with_padding(Builder& b, Value x, const ir::Pooling& pooling) {
  return ir::average_pool(b, x, pooling, /*counts_padding=*/true);
}
inline Value average_without_padding(Builder& b, Value x, const ir::Pooling& pooling) {
  return ir::average_pool(b, x, pooling, /*counts_padding=*/false);
}

}  // namespace ferrule::adapt
