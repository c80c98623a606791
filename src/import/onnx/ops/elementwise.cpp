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
  Value result = nullptr;
  for (const Value next : call.inputs()) result = result ? map(call.b, op, {result, next}) : next;
  return result;
}

template <Value (*function)(Builder&, Value)>
Item unary(Call& call) {
  return function(call.b, call.input(0));
}

Item power(Call& call) {
  const Value base = call.input(0);
  const DType real = is_float(base->dtype()) ? base->dtype() : DType::f64;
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

Item convert_cast(Call& call) {
  call.ignore("saturate");
  return cast(call.b, call.input(0), dtype_of(call.integer("to")));
}

Item convert_gelu(Call& call) {
  return gelu(call.b, call.input(0), call.choice("approximate", {"none", "tanh"}) == "tanh");
}

}  // namespace

OpRows elementwise_ops() {
  return {
      {"Add", direct<Scalar::add>},
      {"And", direct<Scalar::bit_and>},
      {"Cast", convert_cast},
      {"Clip", clip},
      {"Div", direct<Scalar::div>},
      {"Equal", direct<Scalar::eq>},
      {"Erf", direct<Scalar::erf>},
      {"Exp", direct<Scalar::exp>},
      {"Gelu", convert_gelu},
      {"Greater", swapped<Scalar::lt>},
      {"GreaterOrEqual", swapped<Scalar::le>},
      {"Identity", [](Call& call) { return call.item(0); }},
      {"IsNaN", unary<is_nan>},
      {"Less", direct<Scalar::lt>},
      {"LessOrEqual", direct<Scalar::le>},
      {"Max", folded<Scalar::max>},
      {"Min", folded<Scalar::min>},
      {"Mul", direct<Scalar::mul>},
      {"Pow", power},
      {"Relu", unary<relu>},
      {"Sigmoid", unary<sigmoid>},
      {"Sqrt", direct<Scalar::sqrt>},
      {"Sub", direct<Scalar::sub>},
      {"Tanh", direct<Scalar::tanh>},
      {"Where", direct<Scalar::select>},
  };
}

}  // namespace ferrule::onnx
