// A short loop of known length becomes straight-line code, which fuses and needs no host.
#include <algorithm>
#include <map>

#include "ops/host.hpp"
#include "ops/training.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// About a minute of compiling.
constexpr Int max_unrolled_nodes = 1'000'000;

bool is_true(Value flag) { return uniform_value(flag).value_or(Number{}).integer != 0; }

std::optional<Int> known_trips(const Node& loop) {
  const Graph& body = *loop.get<Subgraph>("body");
  // Such a size may differ from one iteration to the next.
  const auto has_fresh_size = [](const Node& node) {
    return std::ranges::any_of(symbols_of(node),
                               [](const sym::Atom* symbol) { return symbol->name.starts_with("size#"); });
  };
  if (!is_true(loop.input(1)) || !is_true(body.outputs[0].value) || std::ranges::any_of(body.nodes(), has_fresh_size))
    return std::nullopt;
  const std::optional<Expr> trips = known_integer(loop.input(0));
  return trips ? trips->constant() : std::nullopt;
}

/// Each step drops other elements, even of the same value.
Value draw_afresh(Builder& b, const Node& node, const Values& operands) {
  return node.is(op::dropout_factors) ? dropout_factors(b, operands[0], node.get<double>("ratio")) : nullptr;
}

Values unrolled(Builder& b, const Node& loop, const Values& operands, Int trips) {
  const Graph& body = *loop.get<Subgraph>("body");
  if (trips * std::ssize(body.nodes()) > max_unrolled_nodes) {
    fail("{}: unrolling {} steps would give more than {} nodes. Lower scan_unroll_max_length", loop.source, trips,
         max_unrolled_nodes);
  }
  const Int carried = loop.get<Int>("carried");
  Values arguments = part(operands, 1, std::ssize(operands));
  std::vector<Values> collected(body.outputs.size() - 1 - carried);
  for (Int iteration = 0; iteration < trips; ++iteration) {
    arguments[0] = index(b, {}, iteration);
    const Values step = inlined(b, body, arguments, draw_afresh);
    std::copy_n(step.begin() + 1, carried, arguments.begin() + 1);
    for (std::size_t i = 0; i < collected.size(); ++i) collected[i].push_back(unsqueeze(b, step[1 + carried + i], 0));
  }
  b.set_source(loop.source);
  Values results = part(arguments, 1, 1 + carried);
  for (const Values& pieces : collected) results.push_back(concat(b, pieces, 0));
  return results;
}

}  // namespace

Graph unroll_loops(const Graph& graph, Int max_trips) {
  if (std::ranges::count(graph.nodes(), &op::loop, &Node::op) == 0) return graph;
  std::map<int, Values> results;
  return rewrite(with_subgraphs(graph, [&](const Graph& inner) { return unroll_loops(inner, max_trips); }),
                 [&](Builder& b, const Node& old, const Values& inputs) -> Value {
                   if (old.is(op::result) && results.contains(old.input(0)->id))
                     return results[old.input(0)->id].at(old.get<Int>("position"));
                   const auto trips = old.is(op::loop) ? known_trips(old) : std::nullopt;
                   if (!trips || *trips < 1 || *trips > max_trips) return nullptr;
                   results[old.id] = unrolled(b, old, inputs, *trips);
                   return inputs[0];
                 });
}

}  // namespace ferrule::passes
