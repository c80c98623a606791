// segment_power(fourier(x)) -> one step on the host, which holds one segment's spectrum at a time.
#include <algorithm>

#include "ops/host.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// The host sums in scalar code. A spectrum within a page costs next to nothing to store, and compiled code sums faster.
constexpr double least_saved_bytes = 4096;

}  // namespace

Graph fuse_welch_peaks(const Graph& graph) {
  if (std::ranges::count(graph.nodes(), &op::segment_power, &Node::op) == 0) return graph;
  const std::vector<Values> users = uses_of(graph);
  const auto fuses = [&](Value node) {
    return node->is(op::host_call) && node->get<std::string>("function") == "fourier" && users[node->id].size() == 1 &&
           users[node->id][0]->is(op::segment_power) &&
           sym::estimate(node->elements()) * static_cast<double>(size_of(node->dtype())) > least_saved_bytes;
  };
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (old.is(op::segment_power) && fuses(old.input(0))) return inputs[0];
    if (!fuses(&old)) return nullptr;
    const Type& sums = users[old.id][0]->type;
    return b.add(op::host_call, inputs, {{"function", "fourier_power"}, {"dtype", sums.dtype}, {"shape", sums.shape}});
  });
}

}  // namespace ferrule::passes
