#include "llm/weights.hpp"

#include <algorithm>

#include "nn/shapes.hpp"

namespace ferrule::llm {
namespace {

Ints without_ones(Ints shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

const gguf::Entry& Weights::entry(const std::string& name) const {
  if (!has(name)) fail("it lacks the tensor that GGUF calls '{}'", name);
  return checkpoint_.tensors.at(name);
}

Int Weights::rows_of(const std::string& name) const {
  const Ints& shape = entry(name).shape;
  if (shape.size() != 2 || shape[0] == 0) fail("the tensor '{}' is {}, and must be a matrix", name, shape);
  return shape[0];
}

Value Weights::stored(const std::string& name, const Ints& shape) {
  const auto& [found, format, data] = entry(name);
  if (without_ones(found) != without_ones(shape))
    fail("it is inconsistent: the tensor '{}' is {}, and its settings imply {}", name, found, shape);
  if (!format && !is_float(data.dtype()))
    fail("the tensor '{}' is {}, and must be floats", name, name_of(data.dtype()));
  used_.insert(name);
  if (!format) return graph_.weights(Tensor(data.dtype(), shape, data.data(), data.owner()));
  return graph_.weights({*format, data}, shape, rounds_activations_);
}

Value Weights::get(const std::string& name, const Ints& shape) { return cast(stored(name, shape), DType::f32); }

Value Weights::look_up(const std::string& name, const Value& ids, Int width) {
  return cast(gather(stored(name, {rows_of(name), width}), ids), DType::f32);
}

std::vector<Value> Weights::project(const Value& x, const std::vector<Layer>& layers) {
  const Int inputs = nn::fixed_extent(x, -1, "the width");
  const auto type_of = [&](const Layer& layer) {
    const gguf::Entry& matrix = entry(layer.name + ".weight");
    return std::tuple(matrix.format, matrix.data.dtype(), has(layer.name + ".bias"));
  };
  std::vector<Value> results;
  for (auto first = layers.begin(); first != layers.end();) {
    const std::span family(first, std::find_if(first, layers.end(),
                                               [&](const Layer& other) { return type_of(other) != type_of(*first); }));
    std::vector<Value> matrices;
    std::vector<Value> biases;
    for (const auto& [name, outputs] : family) {
      matrices.push_back(stored(name + ".weight", {outputs, inputs}));
      if (has(name + ".bias")) biases.push_back(get(name + ".bias", {outputs}));
    }
    Value all = matmul(x, transpose(cast(concat(matrices, 0), DType::f32), {1, 0}));
    if (!biases.empty()) all = all + concat(biases, 0);
    for (Int start = 0; const Layer& layer : family)
      results.push_back(narrow(all, -1, std::exchange(start, start + layer.outputs), layer.outputs));
    first += std::ssize(family);
  }
  // An adapter stays a product of its own. Merged into halves, its small changes would be rounded away.
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const auto& [name, outputs] = layers[i];
    if (!has(name + ".lora_a")) continue;
    const Int rank = rows_of(name + ".lora_a");
    const Value up = get(name + ".lora_b", {outputs, rank}) * get(name + ".lora_scale", {});
    const Value reduced = matmul(x, transpose(get(name + ".lora_a", {rank, inputs}), {1, 0}));
    results[i] = results[i] + matmul(reduced, transpose(up, {1, 0}));
  }
  return results;
}

void Weights::refuse_unused(Int layers) const {
  const std::string unused_head = checkpoint_.config.has_prediction_head ? fmt::format("blk.{}.", layers) : "none";
  for (const auto& [name, tensor] : checkpoint_.tensors) {
    if (!name.starts_with(unused_head) && !used_.contains(name)) {
      fail("it has the tensor '{}', which is no part of a {} model with its settings", name,
           checkpoint_.config.architecture);
    }
  }
}

}  // namespace ferrule::llm
