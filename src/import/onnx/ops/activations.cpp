#include <algorithm>
#include <cctype>
#include <utility>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Value logistic(Builder& b, Value x, double alpha) { return sigmoid(b, alpha == 1 ? x : mul(b, x, alpha)); }
Value swish(Builder& b, Value x, double alpha) { return mul(b, x, logistic(b, x, alpha)); }
Value affine(Builder& b, Value x, double alpha, double beta) { return add(b, mul(b, x, alpha), beta); }

struct Parameter {
  Text name;
  double otherwise = 0;
};

struct Formula {
  Text name;
  Value (*apply)(Builder&, Value, double, double);
  Parameter first;
  Parameter second;
};

const std::vector<Formula>& formulas() {
  static const std::vector<Formula> table{
      {"Affine", affine, {"alpha", 1}, {"beta", 0}},
      {"Celu", [](Builder& b, Value x, double alpha, double) { return elu(b, x, alpha, 1 / alpha); }, {"alpha", 1}},
      {"Elu", [](Builder& b, Value x, double alpha, double) { return elu(b, x, alpha); }, {"alpha", 1}},
      {"Expm1", [](Builder& b, Value x, double, double) { return expm1(b, x); }},
      {"HardSigmoid", hard_sigmoid, {"alpha", 0.2}, {"beta", 0.5}},
      {"HardSwish", [](Builder& b, Value x, double, double) { return hard_swish(b, x); }},
      {"LeakyRelu", [](Builder& b, Value x, double alpha, double) { return leaky_relu(b, x, alpha); }, {"alpha", 0.01}},
      {"Log1p", [](Builder& b, Value x, double, double) { return log1p(b, x); }},
      {"Mish", [](Builder& b, Value x, double, double) { return mish(b, x); }},
      {"ParametricSoftplus",
       [](Builder& b, Value x, double alpha, double beta) { return mul(b, softplus(b, mul(b, x, beta)), alpha); },
       {"alpha", 1},
       {"beta", 1}},
      {"QuickGelu", [](Builder& b, Value x, double alpha, double) { return swish(b, x, alpha); }, {"alpha", 1.702}},
      {"Relu", [](Builder& b, Value x, double, double) { return relu(b, x); }},
      {"ScaledTanh",
       [](Builder& b, Value x, double alpha, double beta) { return mul(b, tanh(b, mul(b, x, beta)), alpha); },
       {"alpha", 1},
       {"beta", 1}},
      {"Selu",
       [](Builder& b, Value x, double alpha, double gamma) { return mul(b, elu(b, x, alpha), gamma); },
       {"alpha", 1.67326319217681884765625},
       {"gamma", 1.05070102214813232421875}},
      {"Sigmoid", [](Builder& b, Value x, double, double) { return sigmoid(b, x); }},
      {"Softplus", [](Builder& b, Value x, double, double) { return softplus(b, x); }},
      {"Softsign", [](Builder& b, Value x, double, double) { return softsign(b, x); }},
      {"Swish", [](Builder& b, Value x, double alpha, double) { return swish(b, x, alpha); }, {"alpha", 1}},
      {"Tanh", [](Builder& b, Value x, double, double) { return tanh(b, x); }},
      {"ThresholdedRelu",
       [](Builder& b, Value x, double alpha, double) { return where(b, less(b, alpha, x), x, 0); },
       {"alpha", 1}},
  };
  return table;
}

const Formula& formula_named(Text name) {
  const auto same_letter = [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); };
  for (const Formula& formula : formulas()) {
    if (std::ranges::equal(formula.name, name, same_letter)) return formula;
  }
  fail("the activation '{}' is not supported", name);
}

Item by_formula(Call& call) {
  const Formula& formula = formula_named(call.op_type());
  const auto read = [&](const Parameter& parameter) {
    return parameter.name.empty() ? 0 : call.real(parameter.name, parameter.otherwise);
  };
  const Value x = call.input(0);
  return cast(call.b, formula.apply(call.b, widened(call.b, x), read(formula.first), read(formula.second)), x->dtype());
}

Item prelu(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  return rectified(b, x, mul(b, x, broadcast_to(b, call.input(1), x->shape())));
}

Item shrink(Call& call) {
  Builder& b = call.b;
  const Value x = is_float(call.input(0)->dtype()) ? call.input(0) : cast(b, call.input(0), DType::f64);
  const double bias = call.real("bias", 0);
  const double limit = call.real("lambd", 0.5);
  const Value y = where(b, less(b, x, -limit), add(b, x, bias), where(b, less(b, limit, x), sub(b, x, bias), 0));
  return cast(b, y, call.input(0)->dtype());
}

/// A second input is a bias.
Value biased_gelu(Call& call, bool approximates) {
  const Value x = plus(call.b, call.input(0), call.optional(1));
  return cast(call.b, gelu(call.b, widened(call.b, x), approximates), x->dtype());
}

bool approximates(Call& call) { return call.choice("approximate", {"none", "tanh"}) == "tanh"; }

Item gated(Call& call) {
  Builder& b = call.b;
  const Value x = widened(b, call.input(0));
  const Value gate = call.op_type() == "GeGLU" ? gelu(b, x, approximates(call)) : swish(b, x, call.real("alpha", 1));
  return cast(b, mul(b, gate, widened(b, call.input(1))), call.input(0)->dtype());
}

}  // namespace

Activation activation_named(Text name, std::span<const double>& alphas, std::span<const double>& betas) {
  const Formula& formula = formula_named(name);
  const auto next = [](const Parameter& parameter, std::span<const double>& given) {
    if (parameter.name.empty() || given.empty()) return parameter.otherwise;
    return std::exchange(given, given.subspan(1)).front();
  };
  return [&formula, alpha = next(formula.first, alphas), beta = next(formula.second, betas)](Builder& b, Value x) {
    return formula.apply(b, x, alpha, beta);
  };
}

OpRows activation_ops() {
  return {
      {"Affine", by_formula},
      {"Celu", by_formula},
      {"Elu", by_formula},
      {"Expm1", by_formula},
      {"GeGLU", gated},
      {"Gelu", [](Call& call) -> Item { return biased_gelu(call, approximates(call)); }},
      {"HardSigmoid", by_formula},
      {"HardSwish", by_formula},
      {"LeakyRelu", by_formula},
      {"Log1p", by_formula},
      {"Mish", by_formula},
      {"PRelu", prelu},
      {"ParametricSoftplus", by_formula},
      {"Relu", [](Call& call) -> Item { return relu(call.b, call.input(0)); }},
      {"ScaledTanh", by_formula},
      {"Selu", by_formula},
      {"Shrink", shrink},
      {"Sigmoid", by_formula},
      {"Softplus", by_formula},
      {"Softsign", by_formula},
      {"SwiGLU", gated},
      {"Swish", by_formula},
      {"ThresholdedRelu", by_formula},
      {"com.microsoft::BiasGelu", [](Call& call) -> Item { return biased_gelu(call, false); }},
      {"com.microsoft::FastGelu", [](Call& call) -> Item { return biased_gelu(call, true); }},
      {"com.microsoft::Gelu", [](Call& call) -> Item { return biased_gelu(call, false); }},
      {"com.microsoft::QuickGelu", by_formula},
  };
}

}  // namespace ferrule::onnx
