// The builder's ops whose positions are read from data.
#include "builder/operation.hpp"
#include "ferrule/ops.hpp"
#include "ops/host.hpp"

namespace ferrule {

using detail::Operation;

Value gather(const Value& data, const Value& indices, std::int64_t axis) {
  const Operation operation("gather", data);
  return operation.build(
      [&](ir::Builder& b) { return ir::take(b, operation.node(data), operation.node(indices), axis); });
}

Value scatter(const Value& data, const Value& indices, const Value& values) {
  const Operation operation("scatter", data);
  return operation.build([&](ir::Builder& b) {
    return ir::put(b, operation.node(data), operation.node(indices), operation.node(values));
  });
}

namespace {

/// Without `values` it reads.
Value indexed_at(const char* name, const Value& data, const std::vector<Value>& position, const Value* values,
                 std::optional<Scalar> combine) {
  const Operation operation(name, data);
  return operation.build([&](ir::Builder& b) {
    const ir::Value whole = operation.node(data);
    const int count = static_cast<int>(position.size());
    if (count > whole->rank()) fail("{} cannot take {} indices", to_string(whole->type), count);
    ir::Shape front;
    for (const Value& index : position) front = broadcast_shapes(b, front, operation.node(index)->shape());
    const ir::Shape shape = ir::joined(front, ir::part(whole->shape(), count, whole->rank()));
    const Exprs at = ir::coordinates_of(shape);
    ir::Values indices;
    Exprs index;
    for (int axis = 0; axis < count; ++axis) {
      indices.push_back(view(b, broadcast_to(b, operation.node(position[axis]), front),
                             {.shape = shape, .index = ir::part(at, 0, std::ssize(front))}));
      index.push_back(sym::variable(axis, whole->extent(axis)));
    }
    index = ir::joined(index, ir::part(at, std::ssize(front), std::ssize(at)));
    const Exprs extents = ir::part(whole->shape(), 0, count);
    if (!values) return ir::gather(b, whole, indices, extents, shape, index);
    return ir::scatter(b, whole, broadcast_to(b, operation.node(*values), shape), indices, extents, index, combine);
  });
}

}  // namespace

Value gather_at(const Value& data, const std::vector<Value>& position) {
  return indexed_at("gather_at", data, position, nullptr, std::nullopt);
}

Value scatter_at(const Value& data, const std::vector<Value>& position, const Value& values, Combine combine) {
  constexpr std::array<std::optional<Scalar>, 5> scalars{std::nullopt, Scalar::add, Scalar::mul, Scalar::min,
                                                         Scalar::max};
  return indexed_at("scatter_at", data, position, &values, scalars.at(static_cast<std::size_t>(combine)));
}

Value update_slice(const Value& data, const Value& values, const Value& position, std::int64_t axis) {
  const Operation operation("update_slice", data);
  return operation.build([&](ir::Builder& b) {
    return ir::update_slice(b, operation.node(data), operation.node(values), operation.node(position), axis);
  });
}

Value argsort(const Value& x, std::int64_t axis, bool descending) {
  const Operation operation("argsort", x);
  return operation.build([&](ir::Builder& b) {
    return move_axis(b, ir::argsort(b, move_axis(b, operation.node(x), axis, -1), descending), -1, axis);
  });
}

}  // namespace ferrule
