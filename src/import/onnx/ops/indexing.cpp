// Reading and writing at positions that come from data.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

/// The elements of `data` that the tuples along the last axis of `indices` select.
struct Selection {
  Shape shape;
  Places places;
};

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

/// The data counts as one term. Integers round down.
Value scattered_mean(Builder& b, Value data, Value updates, const Places& places) {
  const DType wide = is_float(data->dtype())       ? widened(b, data)->dtype()
                     : data->dtype() == DType::u64 ? DType::u64
                                                   : DType::i64;
  Value sum = scatter_at(b, cast(b, data, wide), cast(b, updates, wide), places, Scalar::add);
  const Value count =
      scatter_at(b, full(b, data->shape(), 1, wide), full(b, updates->shape(), 1, wide), places, Scalar::add);
  if (wide == DType::i64) sum = where(b, less(b, sum, 0), sub(b, sum, sub(b, count, 1)), sum);
  return cast(b, div(b, sum, count), data->dtype());
}

Value scattered(Call& call, Value updates, const Places& places) {
  const Value data = call.input(0);
  const Text name = call.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (name == "mean") return scattered_mean(call.b, data, updates, places);
  std::optional<Scalar> combine = scalar_named(name);
  if (combine && data->dtype() == DType::boolean) combine = name == "add" || name == "max" ? Scalar::max : Scalar::min;
  return scatter_at(call.b, data, updates, places, combine);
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
  const Value data = call.input(0);
  const Value indices = input_of_rank(call, 1, data->rank());
  const int axis = checked_axis(call.integer("axis", 0), data->rank());
  for (int other = 0; other < data->rank(); ++other) {
    if (other != axis) call.b.require(data->extent(other) - indices->extent(other), "the indices outgrow the data");
  }
  Places places = places_of(coordinates_of(indices->shape()));
  places[axis] = indices;
  return scattered(call, updates_of_shape(call, indices->shape()), places);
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

Item one_hot(Call& call) {
  Builder& b = call.b;
  const Expr depth = call.sizes(cast(b, scalar_input(call, 1), DType::i64)).front();
  const Value values = reshape(b, call.input(2), {2});
  const Int axis = call.integer("axis", -1);
  Value indices = unsqueeze(b, cast(b, call.input(0), DType::i64), axis);
  if (call.opset >= 11) indices = where(b, less(b, indices, 0), add(b, indices, number(b, depth)), indices);
  const Value is_hot = equal(b, indices, along(b, arange(b, depth), axis, indices->rank()));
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
      {"OneHot", one_hot},
      {"ReverseSequence", reverse_sequence},
      {"Scatter", scatter_elements},
      {"ScatterElements", scatter_elements},
      {"ScatterND", scatter_nd},
      {"TensorScatter", tensor_scatter},
  };
}

}  // namespace ferrule::onnx
