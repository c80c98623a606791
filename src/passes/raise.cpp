// An index-style kernel is ordinary ops between two kinds of edge, which keep it one kernel. Without the edges,
// `simplify` turns its reads into views, and it fuses like anything else.
#include <algorithm>

#include "passes/passes.hpp"

namespace ferrule::passes {

Graph raise_kernels(const Graph& graph, const Names& edges) {
  const auto opens = [&](const ir::Node& node) {
    const auto* edge = node.is(ir::op::contiguous) ? node.find<std::string>("kernel_edge") : nullptr;
    return edge && (std::ranges::count(edges, "all") > 0 || std::ranges::count(edges, *edge) > 0);
  };
  if (std::ranges::none_of(graph.nodes(), opens)) return graph;
  return rewrite(graph, [&](ir::Builder&, const ir::Node& old, const ir::Values& inputs) {
    return opens(old) ? inputs[0] : nullptr;
  });
}

}  // namespace ferrule::passes
