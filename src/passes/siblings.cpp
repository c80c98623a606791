// x A + a, x B + b  ->  slices of x [A B] + [a b]
#include <algorithm>
#include <map>

#include "ops/ops.hpp"
#include "passes/layouts.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

struct Sibling {
  Value product;
  Value result;          ///< The product, or the addition of its bias.
  Value bias = nullptr;  ///< Broadcast to the result's shape.
};

bool varies_only_by_column(Value value) {
  const View how = view_of(value);
  const Exprs position = coordinates_of(how.shape);
  return how.guards.empty() && viewed(value)->is_static() && std::ranges::all_of(how.index, [&](Expr e) {
           return std::ranges::all_of(e.leaves(),
                                      [&](const sym::Atom* leaf) { return leaf == position.back().atom(); });
         });
}

std::optional<Sibling> as_sibling(const Node& node, const std::vector<Values>& users) {
  if (!node.is(op::contract) || node.get<Int>("batch_axes") != 0 || !node.input(1)->is_static()) return std::nullopt;
  if (multiplies_codes(node)) return std::nullopt;
  Sibling sibling{&node, &node};
  if (users[node.id].size() == 1 && is_map(users[node.id].front(), Scalar::add)) {
    sibling.result = users[node.id].front();
    sibling.bias = sibling.result->input(sibling.result->input(0) == &node ? 1 : 0);
    if (!varies_only_by_column(sibling.bias)) return std::nullopt;
  }
  // Any other user would rather be the product's epilogue.
  const Values& readers = users[sibling.result->id];
  const bool is_only_viewed =
      !readers.empty() && std::ranges::all_of(readers, [](Value user) { return user->is(op::view); });
  return is_only_viewed ? std::optional(sibling) : std::nullopt;
}

Value merged_product(Builder& b, Value lhs, const std::vector<Sibling>& family) {
  Values weights;
  Values biases;
  for (const auto& [product, result, bias] : family) {
    weights.push_back(b.local(product->input(1)));
    const Shape columns{product->extent(-1)};
    const Exprs last_row = joined(Exprs(product->rank() - 1, 0), coordinates_of(columns));
    // Adding -0 changes nothing.
    biases.push_back(bias ? view(b, bias, {.shape = columns, .index = last_row})
                          : full(b, columns, -0.0, lhs->dtype()));
  }
  const Value all = contract(b, lhs, concat(b, weights, -1), 0, family.front().product->get<Int>("depth"));
  return std::ranges::any_of(family, &Sibling::bias) ? add(b, all, concat(b, biases, 0)) : all;
}

}  // namespace

Graph merge_siblings(const Graph& graph) {
  const std::vector<Values> users = uses_of(graph);
  std::map<std::pair<int, Int>, std::vector<Sibling>> families;
  for (const Node& node : graph.nodes()) {
    if (const auto sibling = as_sibling(node, users))
      families[{node.input(0)->id, node.get<Int>("depth")}].push_back(*sibling);
  }
  std::erase_if(families, [](const auto& entry) { return entry.second.size() < 2; });
  if (families.empty()) return graph;

  struct Place {
    const std::vector<Sibling>* family;
    Expr first_column;
  };
  std::map<Value, Place> places;
  for (const auto& [key, family] : families) {
    Expr column = 0;
    for (const Sibling& sibling : family) {
      places[sibling.product] = places[sibling.result] = {&family, column};
      column += sibling.product->extent(-1);
    }
  }
  std::map<const void*, Value> merged;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!places.contains(&old)) return nullptr;
    const auto& [family, first_column] = places.at(&old);
    if (!merged.contains(family)) merged[family] = merged_product(b, inputs[0], *family);
    return slice(b, merged[family], -1, first_column, old.extent(-1));
  });
}

}  // namespace ferrule::passes
