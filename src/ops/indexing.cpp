// Movement that a view cannot express: joining tensors, and positions that are read from data.
#include <algorithm>

#include "ops/rules.hpp"

namespace ferrule::ir {
namespace {

Type infer_concat(const Node& node) {
  Type type = node.input(0)->type;
  const int axis = axis_count(node, "axis", node.input(0)->rank() - 1);
  Exprs lengths;
  for (const Value piece : node.inputs) {
    if (piece->rank() == node.input(0)->rank()) type.shape[axis] = piece->extent(axis);
    if (piece->type != type) {
      fail("cannot join {} and {} along axis {}", to_string(node.input(0)->type), to_string(piece->type), axis);
    }
    lengths.push_back(piece->extent(axis));
  }
  type.shape[axis] = sym::running_sums(lengths).back();
  return type;
}

void check_indices(const Node& node, std::size_t first) {
  expect_operands(node, first + node.get<Exprs>("extents").size());
  if (std::ssize(node.get<Exprs>("index")) != node.input(0)->rank()) {
    fail("{} of {} needs one index for each axis", node.op->name, to_string(node.input(0)->type));
  }
  for (const Value indices : std::span(node.inputs).subspan(first)) {
    if (indices->type != Type{DType::i64, node.get<Exprs>("shape")}) {
      fail("the indices of {} must be i64{}, not {}", node.op->name, node.get<Exprs>("shape"),
           to_string(indices->type));
    }
  }
}

Type infer_gather(const Node& node) {
  check_indices(node, 1);
  return {node.input(0)->dtype(), node.get<Exprs>("shape")};
}

Type infer_scatter(const Node& node) {
  check_indices(node, 2);
  const DType dtype = node.input(0)->dtype();
  if (node.input(1)->type != Type{dtype, node.get<Exprs>("shape")}) {
    fail("cannot write {} into {}", to_string(node.input(1)->type), to_string(node.input(0)->type));
  }
  const auto* combine = node.find<Scalar>("op");
  if (combine &&
      (info_of(*combine).arity != 2 || is_comparison(*combine) || !contains(info_of(*combine).domain, dtype))) {
    fail("cannot combine {} by {}", name_of(dtype), info_of(*combine).name);
  }
  return node.input(0)->type;
}

Value indexed(Builder& b, const Op& op, Values operands, const Values& indices, const Exprs& extents,
              const Shape& shape, const Exprs& index, std::optional<Scalar> combine = std::nullopt) {
  for (const Value tensor : indices) {
    if (!is_integer(tensor->dtype())) fail("indices must be integers, not {}", to_string(tensor->type));
    operands.push_back(broadcast_to(b, cast(b, tensor, DType::i64), shape));
  }
  // A bad index is replaced by 0 until the run ends, so 0 must be safe.
  for (const Expr& extent : extents) {
    b.require(sym::max(extent - 1, -sym::product(shape)), "an index is out of range, since its axis is empty");
  }
  Attributes attributes{{"shape", shape}, {"extents", extents}, {"index", index}};
  if (combine) attributes.emplace_back("op", *combine);
  return b.add(op, std::move(operands), std::move(attributes));
}

}  // namespace

const Op op::concat{"concat", infer_concat};
const Op op::gather{"gather", infer_gather};
const Op op::scatter{"scatter", infer_scatter};

Value concat(Builder& b, const Values& pieces, Int axis) {
  if (pieces.empty()) fail("there is nothing to join");
  const int along = checked_axis(axis, pieces.front()->rank());
  Shape shape = pieces.front()->shape();
  for (const Value piece : pieces) {
    const auto complaint = [&] {
      return fmt::format("cannot join {} and {} along axis {}", to_string(pieces[0]->type), to_string(piece->type),
                         axis);
    };
    if (piece->rank() != std::ssize(shape) || piece->dtype() != pieces[0]->dtype()) fail("{}", complaint());
    for (int i = 0; i < piece->rank(); ++i) {
      if (i != along && shape[i] != piece->extent(i)) shape[i] = b.unify(shape[i], piece->extent(i), complaint());
    }
  }
  Values kept;
  for (const Value piece : pieces) {
    shape[along] = piece->extent(along);
    if (shape[along] != 0) kept.push_back(with_shape(b, piece, shape));
  }
  if (kept.size() <= 1) return kept.empty() ? pieces.front() : kept.front();
  return b.add(op::concat, kept, {{"axis", Int{along}}});
}

Exprs piece_starts(const Node& concat) {
  Exprs lengths;
  for (const Value piece : concat.inputs) lengths.push_back(piece->extent(concat.get<Int>("axis")));
  return sym::running_sums(lengths);
}

Value gather(Builder& b, Value data, const Values& indices, const Exprs& extents, const Shape& shape,
             const Exprs& index) {
  return indexed(b, op::gather, {data}, indices, extents, shape, index);
}

Value scatter(Builder& b, Value data, Value updates, const Values& indices, const Exprs& extents, const Exprs& index,
              std::optional<Scalar> combine) {
  return indexed(b, op::scatter, {data, updates}, indices, extents, updates->shape(), index, combine);
}

Value take(Builder& b, Value data, Value indices, Int axis) {
  const int along = checked_axis(axis, data->rank());
  const Shape after = part(data->shape(), along + 1, data->rank());
  const Shape shape = joined(joined(part(data->shape(), 0, along), indices->shape()), after);
  const Exprs position = coordinates_of(shape);
  const int end = along + indices->rank();
  const Value spread = view(b, indices, {.shape = shape, .index = part(position, along, end)});
  const Exprs index = joined(joined(part(position, 0, along), {sym::variable(0, data->extent(along))}),
                             part(position, end, std::ssize(shape)));
  return gather(b, data, {spread}, {data->extent(along)}, shape, index);
}

Value put(Builder& b, Value data, Value indices, Value values) {
  checked_axis(0, data->rank());
  const Shape shape = joined(indices->shape(), part(data->shape(), 1, data->rank()));
  const Exprs position = coordinates_of(shape);
  const Value spread = view(b, indices, {.shape = shape, .index = part(position, 0, indices->rank())});
  const Exprs index = joined({sym::variable(0, data->extent(0))}, part(position, indices->rank(), std::ssize(shape)));
  return scatter(b, data, broadcast_to(b, values, shape), {spread}, {data->extent(0)}, index);
}

Value update_slice(Builder& b, Value data, Value values, Value position, Int axis) {
  const int along = checked_axis(axis, data->rank());
  const std::string complaint = fmt::format("cannot write {} into {}", to_string(values->type), to_string(data->type));
  if (values->rank() != data->rank()) fail("{}", complaint);
  for (int i = 0; i < data->rank(); ++i) {
    if (i != along) b.unify(data->extent(i), values->extent(i), complaint);
  }
  if (!is_integer(position->dtype())) fail("a position must be an integer, not {}", to_string(position->type));
  const Value start = cast(b, reshape(b, position, {}), DType::i64);
  const Value positions = add(b, iota(b, values->shape(), along), start);
  // A negative start would wrap around in the middle of the slice, so it is made to fail.
  const Value checked = where(b, less(b, start, 0), index(b, {}, data->extent(along)), positions);
  Exprs target = coordinates_of(values->shape());
  target[along] = sym::variable(0, data->extent(along));
  return scatter(b, data, values, {checked}, {data->extent(along)}, target);
}

}  // namespace ferrule::ir
