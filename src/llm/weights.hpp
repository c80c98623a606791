// A checkpoint's tensors as values of a graph, checked against the shapes that the settings imply.
#pragma once

#include <set>

#include "llm/checkpoint.hpp"

namespace ferrule::llm {

class Weights {
 public:
  Weights(const Checkpoint& checkpoint, Graph graph, bool rounds_activations)
      : checkpoint_(checkpoint), graph_(std::move(graph)), rounds_activations_(rounds_activations) {}

  bool has(const std::string& name) const { return checkpoint_.tensors.contains(name); }
  Int rows_of(const std::string& name) const;
  /// As f32. Axes of size 1 do not count.
  Value get(const std::string& name, const Ints& shape);
  /// Rows of a table, as f32.
  Value look_up(const std::string& name, const Value& ids, Int width);

  struct Layer {
    std::string name;  ///< Without ".weight" or ".bias".
    Int outputs;
  };
  /// x times each layer's weights, plus its bias if it has one. Neighbours of one type make one product.
  std::vector<Value> project(const Value& x, const std::vector<Layer>& layers);
  Value project(const Value& x, const std::string& name, Int outputs) { return project(x, {{name, outputs}}).front(); }

  /// Ignoring a tensor would give wrong results.
  void refuse_unused(Int layers) const;

 private:
  const gguf::Entry& entry(const std::string& name) const;
  Value stored(const std::string& name, const Ints& shape);

  const Checkpoint& checkpoint_;
  Graph graph_;
  bool rounds_activations_;
  std::set<std::string> used_;
};

}  // namespace ferrule::llm
