// A scan is always built as a loop. The compiler unrolls it, once the options and the sizes are known.
#include "builder/operation.hpp"
#include "ferrule/ops.hpp"
#include "ops/host.hpp"

namespace ferrule {
namespace {

using detail::Access;
using detail::GraphState;

/// Sends the user's calls to a loop's body while it lives.
class InBody {
 public:
  InBody(GraphState& graph, ir::Builder& body)
      : graph_(graph), scope_(graph, body.source().substr(graph.scope.size())) {
    graph.finished_bodies.push_back(body.graph());
    graph.bodies.push_back(&body);
  }
  ~InBody() { graph_.bodies.pop_back(); }
  InBody(const InBody&) = delete;
  InBody& operator=(const InBody&) = delete;

 private:
  GraphState& graph_;
  detail::Scope scope_;
};

Expr length_of(ir::Builder& b, const ir::Values& inputs) {
  for (const ir::Value input : inputs) {
    if (input->rank() == 0) fail("an input needs an axis to walk along");
    b.unify(inputs.front()->extent(0), input->extent(0), "the inputs must have one length");
  }
  return inputs.front()->extent(0);
}

void check_carried(const ir::Values& before, const ir::Values& after) {
  if (before.size() != after.size())
    fail("the body is given {} carried values, and gives back {}", before.size(), after.size());
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (before[i]->type == after[i]->type) continue;
    fail("carried value {} is {}, and the body gives back {}", i, to_string(before[i]->type),
         to_string(after[i]->type));
  }
}

}  // namespace

ScanStep scan(const std::vector<Value>& initial, const std::vector<Value>& inputs, const ScanBody& body) {
  if (inputs.empty()) fail("scan: there must be an input to walk along. For a plain loop, give it graph.arange(count)");
  const std::shared_ptr<GraphState> graph = Access::state(inputs.front());
  const detail::Operation operation("scan", graph);
  const auto nodes_of = [&](const std::vector<Value>& values) {
    ir::Values nodes;
    for (const Value& value : values) nodes.push_back(operation.node(value));
    return nodes;
  };
  const auto values_of = [&](const ir::Values& nodes) {
    std::vector<Value> values;
    for (const ir::Value node : nodes) values.push_back(Access::value(graph, node));
    return values;
  };
  ir::Values results;
  operation.build([&](ir::Builder& b) {
    const ir::Value trips = index(b, {}, length_of(b, nodes_of(inputs)));
    results = loop(b, trips, nullptr, nodes_of(initial),
                   [&](ir::Builder& inner, ir::Value iteration, const ir::Values& carried) {
                     const InBody in_body(*graph, inner);
                     ir::Values slices;
                     for (const ir::Value input : nodes_of(inputs))
                       slices.push_back(take(inner, inner.local(input), iteration, 0));
                     const ScanStep step = body(values_of(carried), values_of(slices));
                     check_carried(carried, nodes_of(step.carried));
                     return ir::LoopStep{nullptr, nodes_of(step.carried), nodes_of(step.collected)};
                   });
    return trips;
  });
  const Int carried = std::ssize(initial);
  return {values_of(ir::part(results, 0, carried)), values_of(ir::part(results, carried, std::ssize(results)))};
}

}  // namespace ferrule
