// Constants, and the ops that are views. A dynamic op differs from its static twin only in where its sizes come from.
#include <array>
#include <cmath>

#include "import/stablehlo/known.hpp"
#include "import/stablehlo/ops/families.hpp"
#include "ops/movement.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

Item literal(Call& call) {
  Builder& b = call.b;
  const Attribute& given = call.attribute("value");
  if (!given.elements) fail("its value must be a dense tensor");
  const Value stored = constant(b, *given.elements);
  const auto spread = [&](Value x) { return broadcast_to(b, x, call.fixed_result_shape()); };
  if (!given.type.is_complex) return spread(stored);
  // Each part of a single number is a constant of its own, so that it can be recognised.
  const auto part_at = [&](Int part) {
    if (stored->rank() > 1) return pick(b, stored, -1, part);
    return constant(b, scalar_tensor(stored->dtype(), element(*given.elements, part)));
  };
  return {spread(part_at(0)), spread(part_at(1))};
}

Item counted(Call& call, const Shape& shape) {
  const TensorType& type = call.result_type();
  const Value numbers = cast(call.b, iota(call.b, shape, call.integer("iota_dimension")), type.dtype);
  return {numbers, type.is_complex ? full(call.b, shape, 0, type.dtype) : nullptr};
}

Value broadcast_in_dim(Call& call, const Shape& shape) {
  const Value x = call[0];
  const Ints targets = call.axes("broadcast_dimensions", std::ssize(shape));
  if (std::ssize(targets) != x->rank()) fail("{} cannot go to the axes {}", to_string(x->type), targets);
  Ints order = axes_between(0, x->rank());
  std::ranges::sort(order, {}, [&](Int axis) { return targets[axis]; });
  Shape placed(shape.size(), 1);
  for (int axis = 0; axis < x->rank(); ++axis) placed[targets[axis]] = x->extent(axis);
  return broadcast_to(call.b, reshape(call.b, transpose(call.b, x, order), placed), shape);
}

Shape shape_operand(Call& call, Int position) {
  const Shape shape = call.sizes(position);
  for (const Expr& size : shape) call.b.require(size, fmt::format("{} cannot be a size", size));
  return shape;
}

Value sliced(Builder& b, Value x, const Exprs& starts, const Exprs& limits, const Exprs& strides) {
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Int stride = strides[axis].constant().value_or(0);
    if (stride < 1) fail("its strides must be fixed and positive, not {}", strides);
    x = slice(b, x, axis, starts[axis], sym::ceil_div(limits[axis] - starts[axis], stride), stride);
  }
  return x;
}

/// One op's three lists, each with a number for each axis of the first operand.
using Lists = std::array<Exprs, 3>;

Lists lists_named(Call& call, const std::array<std::string_view, 3>& names) {
  const auto list = [&](std::string_view name) { return as_exprs(call.integers(name, call[0]->rank())); };
  return {list(names[0]), list(names[1]), list(names[2])};
}

Lists lists_from(Call& call, Int first) {
  const auto list = [&](Int position) { return call.sizes(position, call[0]->rank()); };
  return {list(first), list(first + 1), list(first + 2)};
}

Value slice_by(Call& call, const Lists& lists) { return sliced(call.b, call[0], lists[0], lists[1], lists[2]); }
Value pad_by(Call& call, const Lists& lists) { return padded(call.b, call[0], call[1], lists[0], lists[1], lists[2]); }

/// With symbolic sizes, JAX writes a `dynamic_slice` as this op, whose starts are data and whose limits are those plus
/// sizes.
Value real_dynamic_slice(Call& call) {
  Builder& b = call.b;
  const Value starts = b.local(call[1]);
  const Value limits = b.local(call[2]);
  const Int rank = call[0]->rank();
  if (!starts->uses_inputs || !is_map(limits, Scalar::add) || limits->input(0) != starts ||
      call.sizes(3, rank) != Exprs(rank, 1)) {
    return slice_by(call, lists_from(call, 1));
  }
  Call with_sizes = call;
  with_sizes.operands[2] = limits->input(1);
  const Shape shape = with_sizes.sizes(2, rank);
  Values each;
  for (Int axis = 0; axis < rank; ++axis) each.push_back(pick(b, starts, 0, axis));
  return window_at(b, call[0], each, shape);
}

Value padded_with_number(Builder& b, Value x, double fill, const Exprs& before, const Exprs& after,
                         const Exprs& between) {
  View how{.fill = fill};
  for (int axis = 0; axis < x->rank(); ++axis) {
    b.require(between[axis], "the interior padding is negative");
    const Expr step = between[axis] + 1;
    const Expr length = x->extent(axis) + sym::max(x->extent(axis) - 1, 0) * between[axis];
    how.shape.push_back(length);
    how.index.push_back(sym::floor_div(sym::coordinate(axis, length), step));
    how.guards.push_back(-sym::mod(sym::coordinate(axis, length), step));
  }
  return pad(b, view(b, x, how), before, after, fill);
}

Value concatenate(Call& call) {
  Values pieces;
  for (Int i = 0; i < call.size(); ++i) pieces.push_back(call[i]);
  return concat(call.b, pieces, call.integer("dimension"));
}

Value reverse(Call& call) {
  Value x = call[0];
  for (const Int axis : call.axes("dimensions", x->rank())) x = flip(call.b, x, axis);
  return x;
}

Value dimension_size(Call& call) {
  return folded(call.b, number(call.b, call[0]->extent(call.axis("dimension", call[0]->rank())), DType::i32));
}

}  // namespace

Value padded(Builder& b, Value x, Value fill, const Exprs& before, const Exprs& after, const Exprs& between) {
  if (fill->type != Type{x->dtype(), {}}) fail("cannot pad {} with {}", to_string(x->type), to_string(fill->type));
  const Exprs none(x->rank(), 0);
  if (before == none && after == none && between == none) return x;
  if (const auto known = uniform_value(fill); known && !is_storage_only(x->dtype())) {
    // A view's fill is a double, which holds neither every 64-bit integer nor the bits of a NaN.
    const double number = to_double(*known, x->dtype());
    const bool is_exact = is_float(x->dtype()) ? !std::isnan(number) : std::abs(number) < 0x1p53;
    if (is_exact) return padded_with_number(b, x, number, before, after, between);
  }
  const Value is_inside = padded_with_number(b, full(b, x->shape(), 1, DType::boolean), 0, before, after, between);
  return where(b, is_inside, padded_with_number(b, x, 0, before, after, between), fill);
}

Converters movement_ops() {
  using enum Converter::OnComplex;
  const auto view_op = [](const std::function<Value(Call&)>& conversion) { return Converter{conversion, each_part}; };
  const auto with_leading_axes = [](Call& c) {
    return broadcast_to(c.b, c[0], joined(as_exprs(c.integers("broadcast_sizes")), c[0]->shape()));
  };
  const auto static_pad = [](Call& c) {
    return pad_by(c, lists_named(c, {"edge_padding_low", "edge_padding_high", "interior_padding"}));
  };
  const auto static_slice = [](Call& c) {
    return slice_by(c, lists_named(c, {"start_indices", "limit_indices", "strides"}));
  };
  return {
      {"stablehlo.broadcast", view_op(with_leading_axes)},
      {"stablehlo.broadcast_in_dim", view_op([](Call& c) { return broadcast_in_dim(c, c.fixed_result_shape()); })},
      {"stablehlo.concatenate", view_op(concatenate)},
      {"stablehlo.constant", {literal}},
      {"stablehlo.dynamic_broadcast_in_dim", view_op([](Call& c) { return broadcast_in_dim(c, shape_operand(c, 1)); })},
      {"stablehlo.dynamic_iota", {[](Call& c) { return counted(c, shape_operand(c, 0)); }}},
      {"stablehlo.dynamic_pad", view_op([](Call& c) { return pad_by(c, lists_from(c, 2)); })},
      {"stablehlo.dynamic_reshape", view_op([](Call& c) { return reshape(c.b, c[0], shape_operand(c, 1)); })},
      {"stablehlo.get_dimension_size", {dimension_size, handled}},
      {"stablehlo.iota", {[](Call& c) { return counted(c, c.fixed_result_shape()); }}},
      {"stablehlo.pad", view_op(static_pad)},
      {"stablehlo.real_dynamic_slice", view_op(real_dynamic_slice)},
      {"stablehlo.reshape", view_op([](Call& c) { return reshape(c.b, c[0], c.fixed_result_shape()); })},
      {"stablehlo.reverse", view_op(reverse)},
      {"stablehlo.slice", view_op(static_slice)},
      {"stablehlo.transpose", view_op([](Call& c) { return transpose(c.b, c[0], c.integers("permutation")); })},
  };
}

}  // namespace ferrule::stablehlo
