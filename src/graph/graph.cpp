#include "graph/graph.hpp"

#include <algorithm>

namespace ferrule::ir {

Values Graph::arguments() const {
  Values values = inputs;
  for (const State& state : states) values.push_back(state.current);
  return values;
}

Values Graph::results() const {
  Values values;
  for (const Output& output : outputs) values.push_back(output.value);
  for (const State& state : states) values.push_back(state.next);
  return values;
}

std::vector<const sym::Atom*> symbols_of(const Node& node) {
  std::vector<const sym::Atom*> symbols;
  const auto note = [&](const Exprs& list) {
    for (const Expr& e : list) {
      for (const sym::Atom* leaf : e.leaves()) {
        if (leaf->kind == sym::Atom::Kind::symbol && std::ranges::count(symbols, leaf) == 0) symbols.push_back(leaf);
      }
    }
  };
  note(node.shape());
  for (const Value input : node.inputs) note(input->shape());
  for (const auto& [name, value] : node.attributes) {
    if (const auto* list = std::get_if<Exprs>(&value)) note(*list);
  }
  return symbols;
}

void for_each_node(const Graph& graph, const std::function<void(const Node&)>& visit) {
  for (const Node& node : graph.nodes()) {
    for (const auto& [name, value] : node.attributes) {
      if (const auto* inner = std::get_if<Subgraph>(&value)) for_each_node(**inner, visit);
    }
    visit(node);
  }
}

std::vector<Values> uses_of(const Graph& graph) {
  std::vector<Values> users = users_of(graph);
  for (const Value result : graph.results()) users[result->id].push_back(result);
  return users;
}

std::vector<Values> users_of(const Graph& graph) {
  std::vector<Values> users(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    for (const Value input : node.inputs) users[input->id].push_back(&node);
  }
  return users;
}

std::vector<Port> ports_of(const Values& inputs) {
  std::vector<Port> ports;
  for (const Value input : inputs) {
    const auto* sizes = input->find<Exprs>("sizes");
    ports.push_back({name_of(input), input->type, sizes ? *sizes : Exprs{}});
  }
  return ports;
}

Exprs coordinates_of(std::span<const Expr> shape, int first) {
  Exprs coordinates;
  for (const Expr& extent : shape) coordinates.push_back(sym::coordinate(first++, extent));
  return coordinates;
}

Expr flatten(std::span<const Expr> position, std::span<const Expr> shape) {
  Expr offset = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) offset = offset * shape[axis] + position[axis];
  return sym::recombine(offset);
}

Exprs unflatten(Expr offset, std::span<const Expr> shape) {
  Exprs position(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    // What is left once only unit axes remain is below this extent already.
    const bool is_leading = sym::product(shape.first(axis)) == 1;
    position[axis] = shape[axis] == 1 ? 0 : is_leading ? offset : sym::mod(offset, shape[axis]);
    offset = is_leading ? 0 : sym::floor_div(offset, shape[axis]);
  }
  return position;
}

}  // namespace ferrule::ir
