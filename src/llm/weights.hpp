// A checkpoint's tensors as values of a graph, checked against the shapes that the settings imply.
#pragma once

#include <set>

#include "ferrule/ops.hpp"
#include "llm/capacity.hpp"

namespace ferrule::llm {

class Weights {
 public:
  Weights(const Checkpoint& checkpoint, Graph graph, const Numerics& numerics)
      : checkpoint_(checkpoint), graph_(std::move(graph)), numerics_(numerics) {}

  bool has(const std::string& name) const { return checkpoint_.tensors.contains(name); }
  /// Layers are named without ".weight" or ".bias".
  bool has_layer(const std::string& layer) const { return has(layer + ".weight") || has(layer + ".0.weight"); }
  /// Of one expert, if it has them.
  Int outputs_of(const std::string& layer) const;

  /// As f32. Axes of size 1 do not count.
  Value get(const std::string& name, const Ints& shape);
  /// Rows of a table, as f32.
  Value look_up(const std::string& layer, const Value& ids, Int width);
  /// A layer's weights as f32, with its adapter merged into them.
  Value matrix(const std::string& layer, Int outputs, Int inputs);

  struct Layer {
    std::string name;
    Int outputs;
  };
  /// x times each layer's weights, plus its bias if it has one. Neighbours of one type make one product.
  std::vector<Value> project(const Value& x, const std::vector<Layer>& layers);
  Value project(const Value& x, const std::string& name, Int outputs) { return project(x, {{name, outputs}}).front(); }
  /// The same for layers of experts. `x` [..., inputs] broadcasts to `choices`.
  std::vector<Value> project(const Value& x, const Value& choices, const std::vector<Layer>& layers);

  /// No element of `x` is further from zero than `bound`, a constant. That saves looking for the largest.
  void note_bound(const Value& x, const Value& bound) { bounded_ = {x, bound}; }

  /// For tensors that files keep, though their models do not read them.
  void skip(const std::string& prefix);
  /// Ignoring a tensor would give wrong results.
  void refuse_unused() const;

 private:
  const Stored& entry(const std::string& name) const;
  /// Checks it, and counts it as used.
  const Stored& take(const std::string& name, const Ints& shape);
  Value value_of(const Stored& stored, const Ints& shape);
  Value stored(const std::string& name, const Ints& shape) { return value_of(take(name, shape), shape); }

  /// Layers whose kinds are equal can make one product.
  std::string kind_of(const Layer& layer) const;
  Value product(const Value& x, std::span<const Layer> layers);
  Value float8_product(const Value& x, std::span<const Layer> layers);
  /// One factor for each output, if it has any.
  Value scale_of(const Layer& layer);
  /// [outputs, rank] and [rank, inputs].
  std::pair<Value, Value> adapter_of(const Layer& layer, Int inputs);

  /// [experts, outputs of all, inputs]
  Value stack_of(std::span<const Layer> layers, Int inputs);
  /// The tensor `leaf` of all experts as [experts, size], if they have it.
  std::optional<Value> of_each_expert(const std::string& layer, const char* leaf, Int size);

  const Checkpoint& checkpoint_;
  Graph graph_;
  const Numerics& numerics_;
  std::set<std::string> used_;
  std::optional<std::pair<Value, Value>> bounded_;
};

}  // namespace ferrule::llm
