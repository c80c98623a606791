// The reverse of `recognize_attention`, for whatever cannot or should not stay fused.
#include <algorithm>

#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

Value expanded(Builder& b, const Node& attend, Value logits, Value values) {
  const Int batch_axes = attend.rank() - 2;
  if (weighing_of(attend) == Weighing::as_given) return contract(b, logits, values, batch_axes, 1);
  if (weighing_of(attend) == Weighing::statistics) {
    const Value peak = reduce(b, Scalar::max, logits, {-1}, true);
    return concat(b, {peak, reduce(b, Scalar::add, exp(b, sub(b, logits, peak)), {-1}, true)}, -1);
  }
  const Value weights = attention_weights(b, logits, zeroing_of(attend));
  return contract(b, cast(b, weights, values->dtype()), values, batch_axes, 1);
}

}  // namespace

Values scores_under(Value logits) {
  Values found;
  std::set<Value> seen;
  for (Values pending{logits}; !pending.empty();) {
    const Value next = pending.back();
    pending.pop_back();
    if (!seen.insert(next).second) continue;
    if (next->is(op::scores)) found.push_back(next);
    if (next->is(op::map)) pending = joined(std::move(pending), next->inputs);
  }
  return found;
}

Graph expand_attention(const Graph& graph, const std::function<bool(const Node&)>& stays_fused) {
  if (std::ranges::count(graph.nodes(), &op::scores, &Node::op) == 0) return graph;
  // What follows from scores is built twice, and whichever is not read is dropped.
  Values fused(graph.nodes().size());
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    Values fused_inputs = inputs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (fused[old.input(i)->id]) fused_inputs[i] = fused[old.input(i)->id];
    }
    if (old.is(op::scores)) {
      fused[old.id] = b.add(op::scores, inputs);
      return contract(b, inputs[0], move_axis(b, inputs[1], -1, -2), old.rank() - 2, 1);
    }
    if (old.is(op::map) && fused_inputs != inputs) fused[old.id] = b.add(op::map, fused_inputs, old.attributes);
    if (!old.is(op::attend)) return nullptr;
    return fused[old.input(0)->id] && stays_fused && stays_fused(old)
               ? b.add(op::attend, {fused_inputs[0], inputs[1]}, old.attributes)
               : expanded(b, old, inputs[0], inputs[1]);
  });
}

}  // namespace ferrule::passes
