#include "ops/places.hpp"

#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

/// The operands and attributes of a gather or a scatter.
struct Addressing {
  Values indices;
  Exprs extents;
  Exprs index;
};

Addressing addressing_of(Value data, const Places& places) {
  if (std::ssize(places) != data->rank()) fail("cannot index {} with {} axes", to_string(data->type), places.size());
  Addressing result;
  for (int axis = 0; axis < data->rank(); ++axis) {
    if (const auto* position = std::get_if<Expr>(&places[axis])) {
      result.index.push_back(*position);
      continue;
    }
    result.index.push_back(sym::variable(static_cast<int>(result.indices.size()), data->extent(axis)));
    result.indices.push_back(std::get<Value>(places[axis]));
    result.extents.push_back(data->extent(axis));
  }
  return result;
}

/// The sum of booleans is their maximum, and their product is their minimum.
std::optional<Scalar> scalar_of(Combine combine, DType dtype) {
  const bool is_boolean = dtype == DType::boolean;
  switch (combine) {
    case Combine::add: return is_boolean ? Scalar::max : Scalar::add;
    case Combine::multiply: return is_boolean ? Scalar::min : Scalar::mul;
    case Combine::minimum: return Scalar::min;
    case Combine::maximum: return Scalar::max;
    case Combine::replace: break;
  }
  return std::nullopt;
}

}  // namespace

Selection select_leading(Builder& b, Value data, const Values& position) {
  const int count = static_cast<int>(position.size());
  if (count > data->rank()) fail("{} cannot take {} indices", to_string(data->type), count);
  Shape front;
  for (const Value indices : position) front = broadcast_shapes(b, front, indices->shape());
  const Shape shape = joined(front, axes_from(data, count));
  const Exprs at = coordinates_of(shape);
  const View spread{.shape = shape, .index = part(at, 0, std::ssize(front))};
  Places places;
  for (const Value indices : position) places.emplace_back(view(b, broadcast_to(b, indices, front), spread));
  return {shape, joined(places, places_of(part(at, std::ssize(front), std::ssize(at))))};
}

Selection select_along(Builder& b, Value data, Value indices, Int axis) {
  const int indexed = checked_axis(axis, data->rank());
  const std::string complaint = fmt::format("cannot index {} by {}", to_string(data->type), to_string(indices->type));
  if (indices->rank() != data->rank()) fail("{}", complaint);
  for (int other = 0; other < data->rank(); ++other) {
    if (other != indexed) b.require(data->extent(other) - indices->extent(other), complaint);
  }
  Places places = places_of(coordinates_of(indices->shape()));
  places[indexed] = indices;
  return {indices->shape(), places};
}

Value take_along(Builder& b, Value data, Value indices, Int axis) {
  const auto [shape, places] = select_along(b, data, indices, axis);
  return gather_at(b, data, shape, places);
}

Value gather_at(Builder& b, Value data, const Shape& shape, const Places& places) {
  const auto [indices, extents, index] = addressing_of(data, places);
  if (indices.empty()) return view(b, data, {.shape = shape, .index = index});
  return gather(b, data, indices, extents, shape, index);
}

Value scatter_at(Builder& b, Value data, Value updates, const Places& places, Combine combine) {
  const auto [indices, extents, index] = addressing_of(data, places);
  return scatter(b, data, updates, indices, extents, index, scalar_of(combine, data->dtype()));
}

Value scatter_mean(Builder& b, Value data, Value updates, const Places& places, bool counts_data) {
  if (updates->dtype() != data->dtype())
    fail("cannot write {} into {}", to_string(updates->type), to_string(data->type));
  const DType wide = type_of_sums(data->dtype());
  const auto for_each_update = [&](double value) { return full(b, updates->shape(), value, wide); };
  Value count =
      scatter_at(b, full(b, data->shape(), counts_data ? 1 : 0, wide), for_each_update(1), places, Combine::add);
  Value sum = cast(b, data, wide);
  if (!counts_data) {
    sum = where(b, equal(b, count, 0), sum, 0);
    count = maximum(b, count, 1);
  }
  sum = scatter_at(b, sum, cast(b, updates, wide), places, Combine::add);
  if (wide == DType::i64) sum = where(b, less(b, sum, 0), sub(b, sum, sub(b, count, 1)), sum);
  return cast(b, div(b, sum, count), data->dtype());
}

}  // namespace ferrule::ir
