// Moves transposes and reshapes through elementwise ops, towards another view that they cancel or merge with.
#include <algorithm>
#include <map>

#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// Real chains are short, and each view is tried against all of its chain.
constexpr int max_chain = 24;

class Propagator {
 public:
  Propagator(const Graph& graph, Direction transposes, Direction reshapes)
      : users_(uses_of(graph)), transposes_(transposes), reshapes_(reshapes) {}

  Value visit(Builder& b, const Node& old, const Values& inputs) {
    Value value = old.is(op::view) ? view(b, inputs[0], view_of(&old)) : b.add(*old.op, inputs, old.attributes);
    if (value->is(op::map) && value->uses_inputs) value = moved_down(b, value);
    if (direction_of(value) == Direction::up) value = moved_up(b, value);
    readers_[value].insert(users_[old.id].begin(), users_[old.id].end());
    return value;
  }

 private:
  Direction direction_of(Value value) const {
    if (!value->is(op::view) || !value->find<Exprs>("inverse")) return Direction::none;
    const View how = view_of(value);
    if (flatten(how.index, value->input(0)->shape()) == flatten(coordinates_of(how.shape), how.shape)) return reshapes_;
    const auto is_axis = [](Expr e) { return e == 0 || (e.atom() && e.atom()->is_leaf()); };
    return std::ranges::all_of(how.index, is_axis) || transposes_ == reshapes_ ? transposes_ : Direction::none;
  }

  // f(view(x), view(y)) -> view(f(x, y))
  Value moved_down(Builder& b, Value value) const {
    const auto found =
        std::ranges::find(value->inputs, Direction::down, [&](Value input) { return direction_of(input); });
    if (found == value->inputs.end()) return value;
    const View how = view_of(*found);
    const Shape& shape = viewed(*found)->shape();
    Values sources;
    for (const Value input : value->inputs) {
      const bool is_alike = input->is(op::view) && viewed(input)->shape() == shape &&
                            view_of(input).index == how.index && view_of(input).guards.empty();
      if (!is_alike && !uniform_value(input)) return value;
      sources.push_back(is_alike ? viewed(input) : broadcast_to(b, reshape(b, viewed(input), {}), shape));
    }
    return view(b, b.add(op::map, sources, value->attributes), how);
  }

  // view(f(view(x), view(y))) -> f(x, view(y)), where some view cancels and no index gets harder.
  Value moved_up(Builder& b, Value value) {
    const View how = view_of(value);
    std::map<Value, Value> moved;
    bool cancels = false;
    const auto complexity = [](Value node) { return sym::complexity(view_of(node).index); };
    const std::function<Value(Value)> move = [&](Value node) -> Value {
      if (moved.contains(node)) return moved[node];
      if (moved.size() >= max_chain) return nullptr;
      moved[node] = nullptr;
      if (node->is(op::view)) {
        const Value composed = view(b, node, how);
        cancels |= composed == node->input(0) && composed->uses_inputs;
        return complexity(composed) <= complexity(node) ? moved[node] = composed : nullptr;
      }
      if (!node->is(op::map) || readers_[node].size() > 1) return nullptr;
      Values inputs;
      for (const Value input : node->inputs) {
        if (!inputs.emplace_back(move(input))) return nullptr;
      }
      b.set_source(node->source);
      return moved[node] = b.add(op::map, inputs, node->attributes);
    };
    const Value result = move(value->input(0));
    return result && cancels ? result : value;
  }

  std::vector<Values> users_;
  std::map<Value, std::set<Value>> readers_;
  Direction transposes_;
  Direction reshapes_;
};

}  // namespace

Graph propagate_views(const Graph& graph, Direction transposes, Direction reshapes) {
  Propagator propagator(graph, transposes, reshapes);
  return rewrite(graph,
                 [&](Builder& b, const Node& old, const Values& inputs) { return propagator.visit(b, old, inputs); });
}

}  // namespace ferrule::passes
