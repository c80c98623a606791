// Reading and writing at positions that come from data.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

/// The elements of `data` that the tuples along the last axis of `indices` select.
Selection select_by_tuples(Call& call, Value data, Value indices, Int batch) {
  Builder& b = call.b;
  const Int depth = call.fixed(indices->extent(checked_axis(-1, indices->rank())));
  if (batch < 0 || batch >= indices->rank() || batch + depth > data->rank()) {
    fail("cannot index {} by {} with {} batch axes", to_string(data->type), to_string(indices->type), batch);
  }
  const Int leading = indices->rank() - 1;
  const Shape shape = joined(part(indices->shape(), 0, leading), part(data->shape(), batch + depth, data->rank()));
  const Exprs position = coordinates_of(shape);
  Places places = places_of(part(position, 0, batch));
  for (int axis = 0; axis < batch; ++axis) b.unify(data->extent(axis), shape[axis], "the batch axes must agree");
  for (int i = 0; i < depth; ++i) {
    places.emplace_back(view(b, indices, {.shape = shape, .index = joined(part(position, 0, leading), {i})}));
  }
  return {shape, joined(places, places_of(part(position, leading, std::ssize(shape))))};
}

Item gather_nd(Call& call) {
  const auto [shape, places] = select_by_tuples(call, call.input(0), call.input(1), call.integer("batch_dims", 0));
  return gather_at(call.b, call.input(0), shape, places);
}

Value scattered(Call& call, Value updates, const Places& places) {
  static const std::map<Text, Combine> combinations{{"none", Combine::replace},
                                                    {"add", Combine::add},
                                                    {"mul", Combine::multiply},
                                                    {"min", Combine::minimum},
                                                    {"max", Combine::maximum}};
  const Text name = call.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (name == "mean") return scatter_mean(call.b, call.input(0), updates, places, /*counts_data=*/true);
  return scatter_at(call.b, call.input(0), updates, places, combinations.at(name));
}

Value updates_of_shape(Call& call, const Shape& shape) {
  const Value updates = input_of_rank(call, 2, static_cast<int>(shape.size()));
  for (int axis = 0; axis < updates->rank(); ++axis) {
    call.b.unify(updates->extent(axis), shape[axis], "the updates must have the shape that the indices select");
  }
  return view(call.b, updates, {.shape = shape, .index = coordinates_of(shape)});
}

Item scatter_nd(Call& call) {
  const auto [shape, places] = select_by_tuples(call, call.input(0), call.input(1), 0);
  return scattered(call, updates_of_shape(call, shape), places);
}

Item scatter_elements(Call& call) {
  const auto [shape, places] = select_along(call.b, call.input(0), call.input(1), call.integer("axis", 0));
  return scattered(call, updates_of_shape(call, shape), places);
}

Item tensor_scatter(Call& call) {
  Builder& b = call.b;
  const Value cache = call.input(0);
  const int axis = checked_axis(call.integer("axis", -2), cache->rank());
  if (axis == 0) fail("the axis cannot be the batch axis");
  const Expr length = input_of_rank(call, 1, cache->rank())->extent(axis);
  const Value update = broadcast_to(b, call.input(1), with_extent(cache->shape(), axis, length));
  Value at = iota(b, update->shape(), axis);
  if (call.has(2)) at = add(b, at, along(b, call.input(2), 0, cache->rank()));
  if (call.choice("mode", {"linear", "circular"}) == "circular") {
    at = map(b, Scalar::rem, {at, number(b, cache->extent(axis))});
  }
  Places places = places_of(coordinates_of(update->shape()));
  places[axis] = at;
  return scatter_at(b, cache, update, places);
}

Item convert_one_hot(Call& call) {
  Builder& b = call.b;
  const Expr depth = call.sizes(cast(b, scalar_input(call, 1), DType::i64)).front();
  const Value values = reshape(b, call.input(2), {2});
  Value indices = cast(b, call.input(0), DType::i64);
  if (call.opset >= 11) indices = where(b, less(b, indices, 0), add(b, indices, number(b, depth)), indices);
  const Value is_hot = one_hot(b, indices, depth, call.integer("axis", -1));
  return where(b, is_hot, pick(b, values, 0, Expr(1)), pick(b, values, 0, Expr(0)));
}

Item reverse_sequence(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const Ints axes = distinct_axes({call.integer("batch_axis", 1), call.integer("time_axis", 0)}, x->rank());
  const Value lengths = along(b, call.input(1), axes[0], x->rank());
  const Value time = iota(b, x->shape(), axes[1]);
  const Value source = where(b, less(b, time, lengths), sub(b, sub(b, lengths, 1), time), time);
  return take_along(b, x, source, axes[1]);
}

}  // namespace

OpRows indexing_ops() {
  return {
      {"Gather",
       [](Call& call) -> Item { return take(call.b, call.input(0), call.input(1), call.integer("axis", 0)); }},
      {"GatherElements",
       [](Call& call) -> Item { return take_along(call.b, call.input(0), call.input(1), call.integer("axis", 0)); }},
      {"GatherND", gather_nd},
      {"OneHot", convert_one_hot},
      {"ReverseSequence", reverse_sequence},
      {"Scatter", scatter_elements},
      {"ScatterElements", scatter_elements},
      {"ScatterND", scatter_nd},
      {"TensorScatter", tensor_scatter},
  };
}

}  // namespace ferrule::onnx
