// A product for each group of a convolution would fill a few lanes of each register. With the channels of all groups
// side by side in a plain reduction, every lane works.
#include <algorithm>

#include "ops/convolution.hpp"
#include "ops/rules.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {

using namespace ir;

Graph convolve_narrow_groups(const Graph& graph, const Traits& traits) {
  const auto is_narrow = [&](const Node& node) {
    if (!node.is(op::conv) || node.get<Int>("groups") == 1 || std::ranges::all_of(node.inputs, is_quantized))
      return false;
    const Expr outputs = sym::floor_div(node.extent(1), node.get<Int>("groups"));
    return sym::max(outputs, node.input(1)->extent(1)).range().high <= traits.direct_group_channels;
  };
  if (std::ranges::none_of(graph.nodes(), is_narrow)) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) {
    return is_narrow(old) ? direct_conv(b, old, inputs[0], inputs[1]) : nullptr;
  });
}

}  // namespace ferrule::passes
