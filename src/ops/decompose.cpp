#include "ops/decompose.hpp"

#include <algorithm>

#include "graph/builder.hpp"

namespace ferrule::ir {

Graph decompose(const Graph& graph, const std::vector<const Op*>& kept) {
  const auto expands = [&](const Node& node) {
    return node.op->decompose != nullptr && std::ranges::count(kept, node.op) == 0;
  };
  if (std::ranges::none_of(graph.nodes(), expands)) return graph;
  const auto rule = [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!expands(old)) return nullptr;
    Node node = old;
    node.inputs = inputs;
    return old.op->decompose(b, node);
  };
  return decompose(rewrite(graph, rule), kept);
}

}  // namespace ferrule::ir
