#include "import/onnx/ops/vocabulary.hpp"

#include <algorithm>
#include <numeric>

#include "ops/training.hpp"

namespace ferrule::onnx {
namespace {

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

}  // namespace

std::optional<Ints> axes_of(Call& call, Int input_since) {
  if (call.opset >= input_since) return call.has(1) ? std::optional(call.fixed_integers(call.input(1))) : std::nullopt;
  return call.has_attribute("axes") ? std::optional(call.integers("axes")) : std::nullopt;
}

Value input_of_rank(Call& call, std::size_t i, int rank) {
  const Value x = call.input(i);
  if (x->rank() != rank) fail("input {} must have {} axes, and is {}", i, rank, to_string(x->type));
  return x;
}

Value scalar_input(Call& call, std::size_t i) { return reshape(call.b, call.input(i), {}); }

Int count_attribute(Call& call, Text name, std::optional<Int> otherwise) {
  const Int count = call.integer(name, otherwise);
  if (count < 1 || count > Int{1} << 31) fail("the attribute '{}' is {}, and must be from 1 to 2^31", name, count);
  return count;
}

DType type_attribute(Call& call, Text name, DType otherwise) {
  const Int code = call.integer(name, 0);
  return code == 0 ? otherwise : dtype_of(code);
}

void refuse_input(Call& call, std::size_t i, Text name) {
  if (call.has(i)) fail("the input '{}' is not supported", name);
}

Ints axis_range(Int first, Int end) {
  Ints axes(std::max<Int>(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Ints distinct_axes(Ints axes, Int rank) {
  for (Int& axis : axes) axis = checked_axis(axis, rank);
  if (std::set(axes.begin(), axes.end()).size() != axes.size()) fail("the axes {} repeat", axes);
  return axes;
}

Shape with_extent(Shape shape, int axis, Expr extent) {
  shape[checked_axis(axis, std::ssize(shape))] = extent;
  return shape;
}

Value saturating_cast(Builder& b, Value x, DType to) {
  if (!is_float(to)) return cast(b, clamp(b, x, to_double(lowest_of(to), to), to_double(highest_of(to), to)), to);
  const int code = format_of(to).largest_code;
  const double largest = load_element(to, &code, 0).real;
  return cast(b, clamp(b, cast(b, x, DType::f32), -largest, largest), to);
}

Value vector_of(Builder& b, const Exprs& elements) {
  Values pieces{full(b, {0}, 0, DType::i64)};
  for (const Expr& e : elements) pieces.push_back(index(b, {1}, e));
  return concat(b, pieces, 0);
}

Value along(Builder& b, Value vector, Int axis, Int rank) {
  return reshape(b, vector, with_extent(Shape(rank, 1), checked_axis(axis, rank), vector->elements()));
}

Value per_channel(Builder& b, Value vector, Value x) {
  checked_axis(1, x->rank());
  return reshape(b, cast(b, vector, x->dtype()), with_extent(Shape(x->rank() - 1, 1), 0, x->extent(1)));
}

Value pick(Builder& b, Value x, Int axis, Expr position) { return squeeze(b, slice(b, x, axis, position, 1), axis); }

Value pick(Builder& b, Value x, Int axis, Value position) {
  // The body of a loop over an empty axis never runs, but is built for its shapes.
  if (x->extent(checked_axis(axis, x->rank())) == 0) x = pad_axis(b, x, axis, 0, 1);
  const auto known = uniform_value(position);
  return known ? pick(b, x, axis, Expr(known->integer)) : take(b, x, position, axis);
}

Value stack(Builder& b, Values pieces, Int axis) {
  for (Value& piece : pieces) piece = unsqueeze(b, piece, axis);
  return concat(b, pieces, axis);
}

Value flip(Builder& b, Value x, Int axis) {
  const Expr extent = x->extent(checked_axis(axis, x->rank()));
  return slice(b, x, axis, extent - 1, extent, -1);
}

Value pad_axis(Builder& b, Value x, Int axis, Expr before, Expr after, double fill) {
  const Exprs none(x->rank(), 0);
  const int padded = checked_axis(axis, x->rank());
  return pad(b, x, with_extent(none, padded, before), with_extent(none, padded, after), fill);
}

Value gather_at(Builder& b, Value data, const Shape& shape, const Places& places) {
  const auto [indices, extents, index] = addressing_of(data, places);
  if (indices.empty()) return view(b, data, {.shape = shape, .index = index});
  return gather(b, data, indices, extents, shape, index);
}

Value scatter_at(Builder& b, Value data, Value updates, const Places& places, std::optional<Scalar> combine) {
  const auto [indices, extents, index] = addressing_of(data, places);
  return scatter(b, data, updates, indices, extents, index, combine);
}

Values repeat(Call& call, Builder& b, Expr trips, const Values& initial, const LoopBody& body) {
  // With no iteration, only a real loop learns the shapes of what would be collected.
  const Int count = trips.constant().value_or(0);
  if (!call.unrolls(count)) return loop(b, number(b, trips), nullptr, initial, body);
  Values results = initial;
  std::vector<Values> collected;
  for (Int i = 0; i < count; ++i) {
    const LoopStep step = body(b, number(b, i), results);
    results = step.carried;
    collected.resize(step.collected.size());
    for (std::size_t j = 0; j < collected.size(); ++j) collected[j].push_back(step.collected[j]);
  }
  for (const Values& pieces : collected) results.push_back(stack(b, pieces, 0));
  return results;
}

}  // namespace ferrule::onnx
