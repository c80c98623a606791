#include "import/onnx/ops/vocabulary.hpp"

namespace ferrule::onnx {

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

Item convert_as(Call& call, Text name) { return converters().at(name)(call); }

Value convert_in_layout(Call& call, Text name, bool has_channels_last) {
  if (!has_channels_last) return convert_as(call, name).value;
  call.replace_input(0, move_axis(call.b, call.input(0), -1, 1));
  return move_axis(call.b, convert_as(call, name).value, 1, -1);
}

Value integer_vector(Builder& b, const Ints& elements) {
  return constant(b, i64_tensor(elements, {std::ssize(elements)}));
}

Value real_vector(Builder& b, const std::vector<double>& elements, DType dtype) {
  const Tensor tensor(dtype, {std::ssize(elements)});
  for (Int i = 0; i < tensor.size(); ++i) store_element(dtype, tensor.data(), i, number_of(elements[i], dtype));
  return constant(b, tensor);
}

Item string_vector(Call& call, Text name) {
  Ints codes;
  for (const Text string : call.texts(name)) codes.push_back(call.code_of(string));
  return as_strings_if(true, integer_vector(call.b, codes));
}

Ints distinct_axes(Ints axes, Int rank) {
  for (Int& axis : axes) axis = checked_axis(axis, rank);
  if (std::set(axes.begin(), axes.end()).size() != axes.size()) fail("the axes {} repeat", axes);
  return axes;
}

Value saturating_cast(Builder& b, Value x, DType to) {
  // The highest value of a narrower type is a float, so a clamp is exact.
  if (is_integer(to) && bits_of(to) >= 32 && is_float(x->dtype())) return saturated_integer(b, x, to);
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

Value per_channel(Builder& b, Value vector, Value x) {
  checked_axis(1, x->rank());
  return reshape(b, cast(b, vector, x->dtype()), with_extent(Shape(x->rank() - 1, 1), 0, x->extent(1)));
}

Value pick(Builder& b, Value x, Int axis, Value position) {
  // The body of a loop over an empty axis never runs, but is built for its shapes.
  if (x->extent(checked_axis(axis, x->rank())) == 0) x = pad_axis(b, x, axis, 0, 1);
  const auto known = uniform_value(position);
  return known ? pick(b, x, axis, Expr(known->integer)) : take(b, x, position, axis);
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
