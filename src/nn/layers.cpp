#include <cmath>
#include <random>

#include "nn/shapes.hpp"

namespace ferrule::nn {
namespace {

using Sizes = std::vector<std::int64_t>;

/// Calls `draw` for each element, with an engine that is seeded by the name.
Value param(const Value& beside, const std::string& name, const Sizes& shape, auto draw) {
  if (std::ranges::min(shape) < 1) fail("{}: every size must be positive, not {}", name, shape);
  std::seed_seq seed(name.begin(), name.end());
  std::mt19937 engine(seed);
  const Tensor initial(DType::f32, shape);
  for (float& element : initial.values<float>()) element = draw(engine);
  return beside.graph().param(name, initial);
}

auto uniform(std::int64_t fan_in) {
  const float bound = 1 / std::sqrt(static_cast<float>(std::max<std::int64_t>(fan_in, 1)));
  return std::uniform_real_distribution(-bound, bound);
}

Value filled(const Value& x, const std::string& name, float value, int axis = -1) {
  return param(x, name, {fixed_extent(x, axis, "the width")}, [=](std::mt19937&) { return value; });
}

}  // namespace

Value linear(const Value& x, const std::string& name, std::int64_t outputs, bool has_bias) {
  const std::int64_t inputs = fixed_extent(x, -1, "the width");
  const Value product = matmul(x, param(x, name + ".weight", {inputs, outputs}, uniform(inputs)));
  return has_bias ? product + param(x, name + ".bias", {outputs}, uniform(inputs)) : product;
}

Value embedding(const Value& ids, const std::string& name, std::int64_t rows, std::int64_t width) {
  return gather(param(ids, name + ".weight", {rows, width}, std::normal_distribution<float>()), ids);
}

Value layer_norm(const Value& x, const std::string& name, double epsilon) {
  const Value scaled = ferrule::layer_norm(x, epsilon) * filled(x, name + ".weight", 1);
  return scaled + filled(x, name + ".bias", 0);
}

Value rms_norm(const Value& x, const std::string& name, double epsilon) {
  return ferrule::rms_norm(x, epsilon) * filled(x, name + ".weight", 1);
}

Value batch_norm(const Value& x, const std::string& name, double epsilon, double momentum) {
  const BatchNormWeights weights{filled(x, name + ".weight", 1, 1), filled(x, name + ".bias", 0, 1),
                                 filled(x, name + ".running_mean", 0, 1), filled(x, name + ".running_var", 1, 1)};
  return ferrule::batch_norm(x, weights, epsilon, momentum);
}

Value conv(const Value& x, const std::string& name, std::int64_t outputs, const Sizes& kernel,
           const ConvOptions& options, bool has_bias) {
  if (options.groups < 1) fail("{}: groups must be positive", name);
  Sizes shape{outputs, fixed_extent(x, 1, "the channels") / options.groups};
  std::vector<Dim> bias_shape{outputs};
  std::int64_t fan_in = shape[1];
  for (const std::int64_t size : kernel) {
    shape.push_back(size);
    bias_shape.emplace_back(1);
    if (__builtin_mul_overflow(fan_in, size, &fan_in)) fail("{}: the kernel {} is too large", name, kernel);
  }
  const Value result = ferrule::conv(x, param(x, name + ".weight", shape, uniform(fan_in)), options);
  return has_bias ? result + reshape(param(x, name + ".bias", {outputs}, uniform(fan_in)), bias_shape) : result;
}

}  // namespace ferrule::nn
