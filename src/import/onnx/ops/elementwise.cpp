#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

template <Scalar op>
Item direct(Call& call) {
  const Values inputs = call.inputs();
  return map(call.b, op, {inputs.begin(), inputs.end()});
}

template <Scalar op>
Item swapped(Call& call) {
  return map(call.b, op, {call.input(1), call.input(0)});
}

template <Scalar op>
Item folded(Call& call) {
  return fold(call.b, op, call.inputs());
}

Item power(Call& call) {
  const Value base = call.input(0);
  if (is_integer(base->dtype()) && is_integer(call.input(1)->dtype())) {
    const Value exact = ir::power(call.b, cast(call.b, base, DType::i64), cast(call.b, call.input(1), DType::i64));
    return cast(call.b, exact, base->dtype());
  }
  const DType real = is_float(base->dtype()) ? widened(call.b, base)->dtype() : DType::f64;
  const Value result = map(call.b, Scalar::pow, {cast(call.b, base, real), cast(call.b, call.input(1), real)});
  return cast(call.b, result, base->dtype());
}

Item clip(Call& call) {
  Value x = call.input(0);
  if (call.opset < 11) {
    if (call.has_attribute("min")) x = maximum(call.b, x, call.real("min"));
    return call.has_attribute("max") ? minimum(call.b, x, call.real("max")) : x;
  }
  if (call.has(1)) x = maximum(call.b, x, call.input(1));
  return call.has(2) ? minimum(call.b, x, call.input(2)) : x;
}

Item average(Call& call) {
  return div(call.b, fold(call.b, Scalar::add, call.inputs()), static_cast<double>(call.input_count()));
}

Item modulo(Call& call) {
  Builder& b = call.b;
  const Value divisor = call.input(1);
  if (call.flag("fmod")) return map(b, Scalar::rem, {call.input(0), divisor});
  const Value rest = remainder(b, call.input(0), divisor);
  if (!is_float(rest->dtype())) return rest;
  // To ONNX, a zero has the divisor's sign too.
  return where(b, equal(b, rest, 0), where(b, less(b, divisor, 0), scalar(b, -0.0, rest->dtype()), 0), rest);
}

Item bit_shift(Call& call) {
  if (!call.has_attribute("direction")) fail("the attribute 'direction' is missing");
  const bool is_left = call.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return map(call.b, is_left ? Scalar::shift_left : Scalar::shift_right, {call.input(0), call.input(1)});
}

Value comparable(Call& call) {
  const Value x = call.input(0);
  return is_storage_only(x->dtype()) ? cast(call.b, x, DType::f32) : x;
}

Item is_infinite(Call& call) {
  Builder& b = call.b;
  const Value x = comparable(call);
  expect_floats(x);
  Value found = full(b, x->shape(), 0, DType::boolean);
  if (call.flag("detect_positive", true)) found = equal(b, x, infinity);
  return call.flag("detect_negative", true) ? either(b, found, equal(b, x, -infinity)) : found;
}

}  // namespace

OpRows elementwise_ops() {
  return {
      {"Abs", direct<Scalar::abs>},
      {"Acos", direct<Scalar::acos>},
      {"Acosh", direct<Scalar::acosh>},
      {"Add", direct<Scalar::add>},
      {"And", direct<Scalar::bit_and>},
      {"Asin", direct<Scalar::asin>},
      {"Asinh", direct<Scalar::asinh>},
      {"Atan", direct<Scalar::atan>},
      {"Atanh", direct<Scalar::atanh>},
      {"BitShift", bit_shift},
      {"BitwiseAnd", direct<Scalar::bit_and>},
      {"BitwiseNot", direct<Scalar::bit_not>},
      {"BitwiseOr", direct<Scalar::bit_or>},
      {"BitwiseXor", direct<Scalar::bit_xor>},
      {"Ceil", direct<Scalar::ceil>},
      {"Clip", clip},
      {"Cos", direct<Scalar::cos>},
      {"Cosh", direct<Scalar::cosh>},
      {"Div", direct<Scalar::div>},
      {"Equal", direct<Scalar::eq>},
      {"Erf", direct<Scalar::erf>},
      {"Exp", direct<Scalar::exp>},
      {"Floor", direct<Scalar::floor>},
      {"Greater", swapped<Scalar::lt>},
      {"GreaterOrEqual", swapped<Scalar::le>},
      {"Identity", [](Call& call) { return call.item(0); }},
      {"IsInf", is_infinite},
      {"IsNaN", [](Call& call) -> Item { return is_nan(call.b, comparable(call)); }},
      {"Less", direct<Scalar::lt>},
      {"LessOrEqual", direct<Scalar::le>},
      {"Log", [](Call& call) -> Item { return stable_log(call.b, call.input(0)); }},
      {"Max", folded<Scalar::max>},
      {"Mean", average},
      {"Min", folded<Scalar::min>},
      {"Mod", modulo},
      {"Mul", direct<Scalar::mul>},
      {"Neg", direct<Scalar::neg>},
      {"Not", direct<Scalar::bit_not>},
      {"Or", direct<Scalar::bit_or>},
      {"Pow", power},
      {"Reciprocal", [](Call& call) -> Item { return div(call.b, 1, call.input(0)); }},
      {"Round", direct<Scalar::round>},
      {"Sign", [](Call& call) -> Item { return sign(call.b, call.input(0)); }},
      {"Sin", direct<Scalar::sin>},
      {"Sinh", direct<Scalar::sinh>},
      {"Sqrt", direct<Scalar::sqrt>},
      {"Sub", direct<Scalar::sub>},
      {"Sum", folded<Scalar::add>},
      {"Tan", direct<Scalar::tan>},
      {"Tanh", direct<Scalar::tanh>},
      {"Where", direct<Scalar::select>},
      {"Xor", direct<Scalar::bit_xor>},
  };
}

}  // namespace ferrule::onnx
