// The builder's functions that take a body, which is built as a graph of its own.
#include "builder/operation.hpp"
#include "ferrule/ops.hpp"
#include "ops/host.hpp"
#include "transforms/tape.hpp"

namespace ferrule {
namespace {

using detail::Access;
using detail::GraphState;

/// Sends the user's calls to a body while it lives.
class InBody {
 public:
  InBody(GraphState& graph, ir::Builder& body)
      : graph_(graph), scope_(graph, body.source().substr(std::min(graph.scope.size(), body.source().size()))) {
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

/// An operation on lists of values.
class Region : public detail::Operation {
 public:
  Region(std::string_view name, const Value& operand) : Operation(name, operand), graph_(Access::state(operand)) {}

  ir::Values nodes_of(const std::vector<Value>& values) const {
    ir::Values nodes;
    for (const Value& value : values) nodes.push_back(node(value));
    return nodes;
  }
  std::vector<Value> values_of(const ir::Values& nodes) const {
    std::vector<Value> values;
    for (const ir::Value each : nodes) values.push_back(Access::value(graph_, each));
    return values;
  }
  InBody enter(ir::Builder& body) const { return {*graph_, body}; }
  ir::Values apply(ir::Builder& inner, const Body& body, const ir::Values& arguments) const {
    const InBody in_body = enter(inner);
    return nodes_of(body(values_of(arguments)));
  }
  std::vector<Value> build_all(const std::function<ir::Values(ir::Builder&)>& make) const {
    ir::Values results;
    build([&](ir::Builder& b) {
      results = make(b);
      return nullptr;
    });
    return values_of(results);
  }

 private:
  std::shared_ptr<GraphState> graph_;
};

ir::Value checked_condition(ir::Value condition) {
  if (condition->dtype() != DType::boolean || condition->elements() != 1)
    fail("a condition must be one bool, not {}", to_string(condition->type));
  return condition;
}

ir::Value argument(ir::Builder& b, const ir::Type& type) {
  return input(b, fmt::format("argument{}", b.graph().inputs.size()), type);
}

void check_alike(const ir::Values& given, const ir::Values& results, std::string_view what) {
  if (given.size() != results.size()) fail("there are {} {} for {} results", given.size(), what, results.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i]->type == results[i]->type) continue;
    fail("result {} is {}, but among the {} it is {}", i, to_string(results[i]->type), what, to_string(given[i]->type));
  }
}

}  // namespace

// A scan is always built as a loop. The compiler unrolls it, once the options and the sizes are known.
ScanStep scan(const std::vector<Value>& initial, const std::vector<Value>& inputs, const ScanBody& body) {
  if (inputs.empty()) fail("scan: there must be an input to walk along. For a plain loop, give it graph.arange(count)");
  const Region region("scan", inputs.front());
  const std::vector<Value> results = region.build_all([&](ir::Builder& b) {
    const ir::Values walked = region.nodes_of(inputs);
    return loop(b, index(b, {}, length_of(b, walked)), nullptr, region.nodes_of(initial),
                [&](ir::Builder& inner, ir::Value iteration, const ir::Values& carried) {
                  const InBody in_body = region.enter(inner);
                  ir::Values slices;
                  for (const ir::Value input : walked) slices.push_back(take(inner, inner.local(input), iteration, 0));
                  const ScanStep step = body(region.values_of(carried), region.values_of(slices));
                  check_carried(carried, region.nodes_of(step.carried));
                  return ir::LoopStep{nullptr, region.nodes_of(step.carried), region.nodes_of(step.collected)};
                });
  });
  const auto collected = results.begin() + std::ssize(initial);
  return {{results.begin(), collected}, {collected, results.end()}};
}

std::vector<Value> branch(const Value& condition, const Body& if_true, const Body& if_false,
                          const std::vector<Value>& operands) {
  const Region region("branch", condition);
  return region.build_all([&](ir::Builder& b) {
    const ir::Values arguments = region.nodes_of(operands);
    return ir::branch(
        b, checked_condition(region.node(condition)),
        [&](ir::Builder& inner) { return region.apply(inner, if_true, arguments); },
        [&](ir::Builder& inner) { return region.apply(inner, if_false, arguments); });
  });
}

std::vector<Value> while_loop(const std::function<Value(const std::vector<Value>&)>& condition, const Body& body,
                              const std::vector<Value>& initial) {
  if (initial.empty()) fail("while_loop: there must be a value to carry");
  const Region region("while_loop", initial.front());
  const Value at_first = condition(initial);
  return region.build_all([&](ir::Builder& b) {
    return loop(b, nullptr, checked_condition(region.node(at_first)), region.nodes_of(initial),
                [&](ir::Builder& inner, ir::Value, const ir::Values& carried) {
                  const InBody in_body = region.enter(inner);
                  const std::vector<Value> next = body(region.values_of(carried));
                  check_carried(carried, region.nodes_of(next));
                  return ir::LoopStep{region.node(condition(next)), region.nodes_of(next)};
                });
  });
}

std::vector<Value> pull_back(const Body& function, const std::vector<Value>& inputs,
                             const std::vector<Value>& cotangents, const std::vector<Value>& results) {
  if (inputs.empty()) fail("pull_back: there must be an input");
  const Region region("pull_back", inputs.front());
  return region.build_all([&](ir::Builder& b) {
    ir::Builder forward(b, argument);
    ir::Values parameters;
    for (const ir::Value input : region.nodes_of(inputs)) parameters.push_back(argument(forward, input->type));
    for (int number = 0; const ir::Value result : region.apply(forward, function, parameters))
      forward.declare_output(fmt::format("result{}", number++), result);
    const ir::Graph prepared = transforms::prepared(without_dead_nodes(forward.graph()), true);

    // The gradient is a graph of its own too, so that known results can take the place of their nodes.
    ir::Builder backward(b, argument);
    ir::Values arguments;
    for (const ir::Value input : prepared.inputs) arguments.push_back(argument(backward, input->type));
    const ir::Values sources = ir::part(arguments, 0, std::ssize(inputs));
    const ir::Values outputs = inlined(backward, prepared, arguments);
    const ir::Values known = region.nodes_of(results);
    check_alike(region.nodes_of(cotangents), outputs, "cotangents");
    if (!known.empty()) check_alike(known, outputs, "results");
    const ir::Values gradients = transforms::pull_back(backward, outputs, region.nodes_of(cotangents), sources);
    for (std::size_t i = 0; i < sources.size(); ++i) {
      backward.declare_output(fmt::format("gradient{}", i),
                              gradients[i] ? gradients[i] : transforms::zeros_like(backward, sources[i]));
    }

    const ir::Values given = joined(joined(region.nodes_of(inputs), forward.captures()), backward.captures());
    const std::string name = b.source();
    return inlined(b, backward.graph(), given, [&](ir::Builder&, const ir::Node& old, const ir::Values&) {
      // An importer gives all that one of its ops makes the same name, which the region's scope would double.
      if (old.source.ends_with(name)) b.set_source(name);
      const auto found = std::ranges::find(outputs, &old);
      return known.empty() || found == outputs.end() ? nullptr : b.local(known[found - outputs.begin()]);
    });
  });
}

}  // namespace ferrule
