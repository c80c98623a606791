// The values that a set of inputs gives to a graph's symbols.
#pragma once

#include "graph/graph.hpp"

namespace ferrule::ir {

struct Port {
  std::string name;
  Type type;
};

std::vector<Port> ports_of(const Values& inputs);

class Sizes {
 public:
  Sizes() = default;
  /// Throws `InputError` unless the tensors fit the ports and meet the requirements.
  Sizes(std::span<const Port> ports, std::span<const Tensor> tensors, std::span<const Requirement> requirements);

  /// Each axis of `shape` that is a lone symbol takes its size from `tensor`.
  void learn(const Shape& shape, const Tensor& tensor);
  /// Checks those requirements whose symbols all have values.
  void check(std::span<const Requirement> requirements) const;
  bool knows(Expr e) const;

  Int of(const sym::Atom& symbol) const;
  Int of(Expr e) const;
  Ints of(const Shape& shape) const;

 private:
  std::string describe(Expr e) const;

  std::vector<std::pair<sym::Ref<sym::Atom>, Int>> values_;
};

}  // namespace ferrule::ir
