#include "ops/verify.hpp"

#include <algorithm>
#include <set>

#include "ops/primitives.hpp"

namespace ferrule::ir {

namespace {

void verify_within(const Graph& graph, std::set<const sym::Atom*> known) {
  std::set<Value> declared(graph.inputs.begin(), graph.inputs.end());
  for (const State& state : graph.states) declared.insert(state.current);
  for (const Value input : declared) {
    if (!input->is(op::input)) fail("a {} is declared as an input", input->op->name);
    const Port port = ports_of({input}).front();
    for (const Expr& size : joined(port.type.shape, port.sizes)) known.insert(size.atom());
  }
  const auto check_symbols = [&](std::span<const Expr> list, bool allows_positions) {
    for (const Expr& e : list) {
      for (const sym::Atom* leaf : e.leaves()) {
        if (leaf->kind != sym::Atom::Kind::symbol && !allows_positions) fail("the size {} depends on a position", e);
        if (leaf->kind == sym::Atom::Kind::symbol && !known.contains(leaf)) {
          fail("no input has an axis of size '{}', so its value can never be known", leaf->name);
        }
      }
    }
  };
  for (const Node& node : graph.nodes()) {
    if (node.is(op::input) && !declared.contains(&node)) fail("the input '{}' is not declared", name_of(&node));
    if (node.op->is_external) {
      for (const Expr& extent : node.shape()) known.insert(extent.atom());
    }
    check_symbols(node.shape(), false);
    for (const auto& [name, value] : node.attributes) {
      if (const auto* list = std::get_if<Exprs>(&value)) check_symbols(*list, true);
      if (const auto* inner = std::get_if<Subgraph>(&value)) verify_within(**inner, known);
    }
  }
  for (const Requirement& requirement : graph.requirements) check_symbols({&requirement.nonnegative, 1}, false);
}

}  // namespace

void verify(const Graph& graph) {
  if (graph.results().empty()) fail("the graph has no outputs");
  verify_within(graph, {});
}

Graph with_indices_in_range(const Graph& graph) {
  return rewrite(graph, [](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::view) && !old.is(op::gather) && !old.is(op::scatter)) return nullptr;
    const Exprs guards = old.is(op::view) ? old.get<Exprs>("guards") : Exprs{};
    const auto holds = [&](Expr margin) {
      return sym::known_nonnegative(margin) ||
             std::ranges::any_of(guards, [&](Expr guard) { return sym::known_at_most(guard, margin); });
    };
    Exprs index = old.get<Exprs>("index");
    for (int axis = 0; axis < std::ssize(index); ++axis) {
      const Expr last = inputs[0]->extent(axis) - 1;
      if (holds(index[axis]) && holds(last - index[axis])) continue;
      b.require(sym::max(last, -sym::product(old.get<Exprs>("shape"))), "a view reads from an empty tensor");
      index[axis] = sym::clamp(index[axis], 0, last);
    }
    if (index == old.get<Exprs>("index")) return nullptr;
    Attributes attributes = old.attributes;
    std::erase_if(attributes, [](const auto& entry) { return entry.first == "inverse"; });
    std::ranges::find(attributes, "index", &Attributes::value_type::first)->second = index;
    return b.add(*old.op, inputs, attributes);
  });
}

}  // namespace ferrule::ir
