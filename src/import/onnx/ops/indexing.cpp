#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Item gather_nd(Call& call) {
  Builder& b = call.b;
  const Value data = call.input(0);
  const Value indices = call.input(1);
  const Int batch = call.integer("batch_dims", 0);
  const Int depth = call.fixed(indices->extent(checked_axis(-1, indices->rank())));
  if (batch < 0 || batch >= indices->rank() || batch + depth > data->rank()) {
    fail("cannot index {} by {} with {} batch axes", to_string(data->type), to_string(indices->type), batch);
  }
  const Int leading = indices->rank() - 1;
  const Shape shape = joined(part(indices->shape(), 0, leading), part(data->shape(), batch + depth, data->rank()));
  const Exprs position = coordinates_of(shape);
  const Exprs extents = part(data->shape(), batch, batch + depth);
  Exprs index = part(position, 0, batch);
  for (int axis = 0; axis < batch; ++axis) b.unify(data->extent(axis), shape[axis], "the batch axes must agree");
  Values components;
  for (int i = 0; i < depth; ++i) {
    components.push_back(view(b, indices, {.shape = shape, .index = joined(part(position, 0, leading), {i})}));
    index.push_back(sym::variable(i, extents[i]));
  }
  return gather(b, data, components, extents, shape, joined(index, part(position, leading, std::ssize(shape))));
}

}  // namespace

OpRows indexing_ops() {
  return {
      {"Gather",
       [](Call& call) -> Item { return take(call.b, call.input(0), call.input(1), call.integer("axis", 0)); }},
      {"GatherElements",
       [](Call& call) -> Item { return take_along(call.b, call.input(0), call.input(1), call.integer("axis", 0)); }},
      {"GatherND", gather_nd},
  };
}

}  // namespace ferrule::onnx
