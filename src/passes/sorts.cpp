// The start of an argsort -> an argsort that stops there, which takes one walk over each row.
#include <algorithm>
#include <map>

#include "ops/host.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

bool is_whole_sort(const Node& node) {
  return node.is(op::host_call) && node.get<std::string>("function").starts_with("argsort") && node.inputs.size() == 1;
}

/// How many places of its operand's last axis a view reads, if those are the first.
std::optional<Expr> prefix_read_by(Value user) {
  if (!user->is(op::view) || !view_of(user).guards.empty()) return std::nullopt;
  const Expr place = view_of(user).index.back();
  if (place == 0) return 1;
  const Exprs position = coordinates_of(user->shape());
  const auto axis = std::ranges::find(position, place);
  return axis == position.end() ? std::nullopt : std::optional(user->shape()[axis - position.begin()]);
}

}  // namespace

Graph shorten_sorts(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes(), is_whole_sort)) return graph;
  const std::vector<Values> users = uses_of(graph);
  std::map<Value, Expr> counts;
  for (const Node& node : graph.nodes()) {
    if (!is_whole_sort(node) || users[node.id].empty()) continue;
    const auto count = prefix_read_by(users[node.id].front());
    const auto reads_alike = [&](Value user) { return prefix_read_by(user) == count; };
    if (count && count != node.extent(-1) && std::ranges::all_of(users[node.id], reads_alike)) counts[&node] = *count;
  }
  // The new sort stands where its first reader does, since a count that depends on data may be known no earlier.
  std::map<Value, Value> shortened;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (counts.contains(&old)) return inputs[0];
    if (!old.is(op::view) || !counts.contains(old.input(0))) return nullptr;
    const Value sort = old.input(0);
    if (!shortened.contains(sort)) {
      Shape shape = sort->shape();
      shape.back() = counts.at(sort);
      shortened[sort] =
          b.add(op::host_call, {inputs[0], index(b, {}, shape.back())},
                {{"function", sort->get<std::string>("function")}, {"dtype", DType::i64}, {"shape", shape}});
    }
    return view(b, shortened[sort], {.shape = old.shape(), .index = view_of(&old).index});
  });
}

}  // namespace ferrule::passes
