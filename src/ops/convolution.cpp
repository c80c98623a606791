// Convolution is a product whose left side is a view of sliding windows. Nothing is ever unfolded in memory.
#include <algorithm>

#include "ops/convolution.hpp"
#include "ops/rules.hpp"

namespace ferrule::ir {
namespace {

Shape window_positions(const Type& x, const Shape& kernel, const Window& window) {
  const std::size_t rank = kernel.size();
  if (x.shape.size() != rank + 2 || window.strides.size() != rank || window.dilations.size() != rank ||
      window.before.size() != rank || window.after.size() != rank) {
    fail("a window of {} axes, with as many strides, dilations and pads, cannot slide over {}", rank, to_string(x));
  }
  Shape positions;
  for (std::size_t i = 0; i < rank; ++i) {
    if (window.strides[i] < 1 || window.dilations[i] < 1 || kernel[i].range().high < 1) {
      fail("kernel sizes, strides and dilations must be positive");
    }
    const Expr room = x.shape[i + 2] + window.before[i] + window.after[i] - (kernel[i] - 1) * window.dilations[i] - 1;
    positions.push_back(sym::floor_div(room + window.strides[i], window.strides[i]));
  }
  return positions;
}

void require_room(Builder& b, Value x, const Shape& kernel, const Window& window) {
  for (const Expr& count : window_positions(x->type, kernel, window)) {
    b.require(count, fmt::format("{} is smaller than the window {}", to_string(x->type), kernel));
  }
}

Window window_of(const Node& node) {
  return {node.get<Ints>("strides"), node.get<Ints>("dilations"), node.get<Exprs>("before"), node.get<Exprs>("after")};
}

Shape kernel_of(Value weights) { return part(weights->shape(), std::min(2, weights->rank()), weights->rank()); }

Type infer_conv(const Node& node) {
  expect_operands(node, 2);
  const Value x = node.input(0);
  const Value weights = node.input(1);
  const Int groups = node.get<Int>("groups");
  if (x->rank() < 3 || weights->rank() != x->rank() || x->dtype() != weights->dtype() || groups < 1 ||
      x->extent(1) != weights->extent(1) * groups || sym::mod(weights->extent(0), groups).range().low > 0) {
    fail("cannot convolve {} with {} in {} groups", to_string(x->type), to_string(weights->type), groups);
  }
  return {x->dtype(),
          joined({x->extent(0), weights->extent(0)}, window_positions(x->type, kernel_of(weights), window_of(node)))};
}

// Channels come last in the product, so that they are contiguous in its operand and in its result.
Value decompose_conv(Builder& b, const Node& node) {
  const Value weights = node.input(1);
  const Int groups = node.get<Int>("groups");
  const Shape kernel = kernel_of(weights);
  const Int spatial = std::ssize(kernel);
  const Expr group_inputs = weights->extent(1);
  const Expr group_outputs = sym::floor_div(weights->extent(0), groups);
  if (groups > 1 && group_inputs == 1) return direct_conv(b, node, node.input(0), weights);

  // [batch, positions..., kernel..., channels]
  const Value patches = move_axis(b, windows(b, node.input(0), kernel, window_of(node), 0), 1, -1);
  const Shape patch_axes = part(patches->shape(), 0, patches->rank() - 1);
  const Value lhs = move_axis(b, reshape(b, patches, joined(patch_axes, {groups, group_inputs})), -2, 0);
  Value rhs = reshape(b, weights, joined({groups, group_outputs, group_inputs}, kernel));
  rhs = move_axis(b, move_axis(b, rhs, 2, -1), 1, -1);
  const Value grouped = move_axis(b, contract(b, lhs, rhs, 1, spatial + 1), 0, -2);
  return move_axis(b, reshape(b, grouped, joined(part(patch_axes, 0, spatial + 1), {weights->extent(0)})), -1, 1);
}

}  // namespace

const Op op::conv{"conv", infer_conv, decompose_conv};

Value direct_conv(Builder& b, const Node& conv, Value x, Value weights) {
  const int spatial = x->rank() - 2;
  const Expr group_inputs = weights->extent(1);
  const Expr group_outputs = sym::floor_div(weights->extent(0), conv.get<Int>("groups"));
  const Value patches = windows(b, x, kernel_of(weights), window_of(conv), 0);

  // [batch, positions..., outputs, inputs of the group, kernel...]
  const Shape shape = joined(joined({x->extent(0)}, part(patches->shape(), 2, x->rank())), weights->shape());
  const Exprs at = coordinates_of(shape);
  const Expr channel = sym::floor_div(at[spatial + 1], group_outputs) * group_inputs + at[spatial + 2];
  const Exprs index = joined(joined({at[0], channel}, part(at, 1, spatial + 1)), part(at, spatial + 3, std::ssize(at)));
  const Value taps = move_axis(b, contiguous(b, move_axis(b, weights, 0, -1)), -1, 0);
  const Value terms = mul(b, view(b, patches, {.shape = shape, .index = index}), taps);
  const Attributes attributes{{"op", Scalar::add}, {"depth", Int{spatial + 1}}, {"is_product", Int{1}}};
  return move_axis(b, b.add(op::reduce, {terms}, attributes), -1, 1);
}

Value windows(Builder& b, Value x, const Shape& kernel, const Window& window, double fill) {
  require_room(b, x, kernel, window);
  View how{.shape = joined(joined(part(x->shape(), 0, 2), window_positions(x->type, kernel, window)), kernel),
           .fill = fill};
  const Exprs position = coordinates_of(how.shape);
  how.index = part(position, 0, 2);
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const Expr read =
        position[2 + i] * window.strides[i] + position[2 + kernel.size() + i] * window.dilations[i] - window.before[i];
    how.index.push_back(read);
    if (!sym::known_at_most(window.before[i], 0)) how.guards.push_back(read);
    if (!sym::known_at_most(window.after[i], 0)) how.guards.push_back(x->shape()[2 + i] - 1 - read);
  }
  return view(b, x, how);
}

Value conv(Builder& b, Value x, Value weights, const Window& window, Int groups) {
  if (x->rank() >= 3 && weights->rank() == x->rank() && groups >= 1) {
    const std::string complaint =
        fmt::format("cannot convolve {} with {} in {} groups", to_string(x->type), to_string(weights->type), groups);
    Shape shape = x->shape();
    shape[1] = weights->extent(1) * groups;
    b.unify(x->extent(1), shape[1], complaint);
    x = with_shape(b, x, shape);
    require_room(b, x, kernel_of(weights), window);
  }
  return b.add(op::conv, {x, weights},
               {{"groups", groups},
                {"strides", window.strides},
                {"dilations", window.dilations},
                {"before", window.before},
                {"after", window.after}});
}

}  // namespace ferrule::ir
