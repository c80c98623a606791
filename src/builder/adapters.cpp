#include "builder/adapters.hpp"

#include <algorithm>
#include <cmath>

#include "builder/operation.hpp"

namespace ferrule::adapt {
namespace {

/// An entry for each axis of positions. None is below `least`, which is also their default.
Ints for_each_axis(Value x, std::string_view name, const Ints& given, Int least) {
  if (x->rank() < 3) fail("the input must be [batch, channels, positions...], not {}", to_string(x->type));
  const int count = x->rank() - 2;
  if (given.empty()) return Ints(count, least);
  if (std::ssize(given) != count || std::ranges::min(given) < least)
    fail("{} needs {} entries of at least {}, not {}", name, count, least, given);
  return given;
}

/// The mask, the window and the key padding as one. Null if there is none.
Value whole_mask(Builder& b, Value q, Value k, Value mask, Int window, Value key_padding) {
  if (q->rank() < 2 || k->rank() < 2) fail("its operands need at least 2 axes");
  const auto keep_only = [&](Value kept) {
    const double dropped = mask && is_float(mask->dtype()) ? -ir::infinity : 0;
    mask = mask ? ir::where(b, kept, mask, dropped) : kept;
  };
  if (window > 0) {
    const ir::Shape shape{q->extent(-2), k->extent(-2)};
    const Exprs at = ir::coordinates_of(shape);
    keep_only(ir::less(b, ir::index(b, shape, shape[1] - shape[0] + at[0] - at[1]), ir::index(b, {}, window)));
  }
  if (key_padding) {
    if (key_padding->rank() != 2 || key_padding->dtype() != DType::boolean || q->rank() < 3)
      fail("key_padding must be bool[batch, keys], not {}", to_string(key_padding->type));
    while (key_padding->rank() < q->rank()) key_padding = ir::unsqueeze(b, key_padding, 1);
    keep_only(key_padding);
  }
  return mask;
}

}  // namespace

Values typed(Builder& b, Operand x, Operand y) {
  const Value beside = x.value ? x.value : y.value;
  const DType dtype = beside ? beside->dtype() : DType::f32;
  const auto node = [&](Operand each) { return each.value ? each.value : detail::exact_scalar(b, each.number, dtype); };
  return {node(x), node(y)};
}

Value where(Builder& b, Value condition, Operand x, Operand y) {
  const Values choices = typed(b, x, y);
  return ir::where(b, condition, choices[0], choices[1]);
}

Value reshape(Builder& b, Value x, Exprs shape) {
  if (std::ranges::count(shape, Expr(-1)) > 1) fail("only one size can be -1");
  if (const auto rest = std::ranges::find(shape, Expr(-1)); rest != shape.end()) {
    *rest = 1;
    const Expr others = sym::product(shape);
    if (others.range().high <= 0) fail("-1 needs the other sizes to be positive");
    *rest = sym::floor_div(x->elements(), others);
  }
  return ir::reshape(b, x, shape);
}

Value slice(Builder& b, Value x, Int axis, std::optional<Expr> start, std::optional<Expr> stop, Int step) {
  const Expr extent = x->extent(ir::checked_axis(axis, x->rank()));
  const Expr first = start.value_or(step > 0 ? 0 : -1);
  const Expr end = stop.value_or(step > 0 ? extent : -extent - 1);
  const Value taken = ir::slice_range(b, x, axis, first, end, step);
  if (step > 0 || first.range().low >= -1) return taken;
  // Going backwards from before the front, ONNX takes the first element and Python takes none.
  return ir::slice(b, taken, axis, 0, sym::min(taken->extent(axis), sym::max(first + extent + 1, 0)));
}

Value pad(Builder& b, Value x, Int axis, Expr before, Expr after, double fill) {
  // An infinity stands for the end of an integer's range, as the padding of a maximum needs.
  if (!std::isinf(fill)) detail::check_exact(fill, x->dtype());
  return ir::pad_axis(b, x, axis, before, after, fill);
}

Value gather_at(Builder& b, Value data, const Values& position) {
  const auto [shape, places] = ir::select_leading(b, data, position);
  return ir::gather_at(b, data, shape, places);
}

Value scatter_at(Builder& b, Value data, const Values& position, Value values, Combine combine) {
  const auto [shape, places] = ir::select_leading(b, data, position);
  return ir::scatter_at(b, data, ir::broadcast_to(b, values, shape), places, combine);
}

Value scatter_along(Builder& b, Value data, Value indices, Value values, Int axis, Combine combine) {
  const auto [shape, places] = ir::select_along(b, data, indices, axis);
  return ir::scatter_at(b, data, ir::broadcast_to(b, values, shape), places, combine);
}

Value scatter_mean(Builder& b, Value data, Value indices, Value values, Int axis, bool counts_data) {
  const auto [shape, places] = ir::select_along(b, data, indices, axis);
  return ir::scatter_mean(b, data, ir::broadcast_to(b, values, shape), places, counts_data);
}

Value fft(Builder& b, Value x) { return ir::fourier(b, ir::unsqueeze(b, x, -1), -2, /*inverse=*/false); }

Value attention(Builder& b, Value q, Value k, Value v, Value mask, bool causal, std::optional<double> scale,
                double soft_cap, Int window, Value key_padding) {
  if (window < 0 || !(soft_cap >= 0)) fail("the window and the soft cap cannot be negative");
  if (std::isinf(soft_cap)) fail("the soft cap must be finite. Give 0 for none");
  return ir::attention(b, q, k, v,
                       {.scale = scale,
                        .mask = whole_mask(b, q, k, mask, window, key_padding),
                        .causal = causal || window > 0,
                        .soft_cap = soft_cap});
}

ir::Window window_over(Value x, const Ints& strides, const Ints& padding, const Ints& dilations) {
  const Ints amounts = for_each_axis(x, "padding", padding, 0);
  const Exprs sides(amounts.begin(), amounts.end());
  return {for_each_axis(x, "strides", strides, 1), for_each_axis(x, "dilations", dilations, 1), sides, sides};
}

Value conv(Builder& b, Value x, Value weights, const Ints& strides, const Ints& padding, const Ints& dilations,
           Int groups) {
  return ir::conv(b, x, weights, window_over(x, strides, padding, dilations), groups);
}

Value deform_conv(Builder& b, Value x, Value weights, Value offsets, Value mask, Int offset_groups, const Ints& strides,
                  const Ints& padding, const Ints& dilations, Int groups) {
  if (groups < 1 || offset_groups < 1) fail("the numbers of groups must be positive");
  return ir::deform_conv(b, x, weights, offsets, mask, window_over(x, strides, padding, dilations), groups,
                         offset_groups);
}

Value conv_transpose(Builder& b, Value x, Value weights, const Ints& strides, const Ints& padding,
                     const Ints& output_padding, const Ints& dilations, Int groups) {
  const ir::Window window = window_over(x, strides, padding, dilations);
  const Ints added = for_each_axis(x, "output_padding", output_padding, 0);
  if (weights->rank() != x->rank() || groups < 1) {
    fail("cannot convolve {} with the transpose of {} in {} groups", to_string(x->type), to_string(weights->type),
         groups);
  }
  const ir::Shape kernel = ir::axes_from(weights, 2);
  ir::Shape lengths;
  for (int i = 0; i < std::ssize(kernel); ++i) {
    lengths.push_back(ir::span_of_all(x->extent(2 + i), kernel, window, i) + added[i] - window.before[i] -
                      window.after[i]);
    b.require(lengths.back(), "the padding crops more than the result has");
  }
  return ir::conv_transpose(b, x, weights, lengths, window, groups);
}

}  // namespace ferrule::adapt
