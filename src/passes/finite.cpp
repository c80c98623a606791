// Identities that are wrong only for NaN or infinity.
#include <algorithm>
#include <cmath>

#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

bool holds_non_finite(const Tensor& tensor) {
  for (Int i = 0, size = is_float(tensor.dtype()) ? tensor.size() : 0; i < size; ++i) {
    if (!std::isfinite(element(tensor, i).real)) return true;
  }
  return false;
}

/// Marks what a mask's infinity may reach, and the logits and weights of every softmax, whose mask may be an input.
std::vector<bool> near_masks(const Graph& graph) {
  const std::vector<Values> users = users_of(graph);
  const auto is_product = [](Value node) { return node->is(op::contract) || node->is(op::attend); };
  const auto compares = [](Value node) { return node->dtype() == DType::boolean; };
  std::vector<bool> is_near(users.size());
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const auto passes_back = [&](Value user) { return is_near[user->id] && !is_product(user); };
    is_near[node->id] = node->is(op::softmax) || std::ranges::any_of(users[node->id], passes_back);
  }
  std::vector<bool> is_reached(users.size());
  for (const Node& node : graph.nodes()) {
    const auto* fill = node.find<double>("fill");
    const bool is_mask = node.is(op::constant) && std::ranges::none_of(users[node.id], is_product) &&
                         holds_non_finite(node.get<Tensor>("value"));
    const bool inherits = std::ranges::any_of(node.inputs, [&](Value input) { return is_reached[input->id]; });
    const bool is_logits = std::ranges::any_of(users[node.id], [](Value user) { return user->is(op::softmax); });
    is_reached[node.id] =
        is_mask || is_logits || (fill && std::isinf(*fill)) || (inherits && !is_product(&node) && !compares(&node));
    if (is_reached[node.id]) is_near[node.id] = true;
  }
  return is_near;
}

double number_in(Value value) { return uniform_value(value).value_or(Number{.real = NAN}).real; }

// Where these would be wrong, the original gives NaN: for x - x, that covers an infinite x too.
Value without_nan(Builder& b, const Node& node, Value x, Value y) {
  const auto all = [&](double number) { return full(b, node.shape(), number, node.dtype()); };
  switch (node.get<Scalar>("op")) {
    case Scalar::mul: return number_in(y) == 0 ? all(0) : nullptr;
    case Scalar::sub:
    case Scalar::ne:
    case Scalar::lt: return x == y ? all(0) : nullptr;
    case Scalar::div:
    case Scalar::eq:
    case Scalar::le: return x == y ? all(1) : nullptr;
    default: return nullptr;
  }
}

Value without_infinity(Builder& b, const Node& node, Value x, double bound) {
  if (!std::isinf(bound)) return nullptr;
  switch (node.get<Scalar>("op")) {
    case Scalar::eq: return full(b, node.shape(), 0, DType::boolean);
    case Scalar::ne: return full(b, node.shape(), 1, DType::boolean);
    case Scalar::min: return bound > 0 ? x : nullptr;
    case Scalar::max: return bound < 0 ? x : nullptr;
    default: return nullptr;
  }
}

}  // namespace

Graph assume_no_nan(const Graph& graph, bool nor_infinity) {
  const std::vector<bool> is_exempt = near_masks(graph);
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::map) || inputs.size() != 2 || !is_float(inputs[0]->dtype())) return nullptr;
    // Every rule holds with its operands in either order.
    const int first = uniform_value(inputs[0]) ? 1 : 0;
    if (is_exempt[old.input(first)->id]) return nullptr;
    const Value x = inputs[first];
    const Value y = inputs[1 - first];
    const Value simpler = without_nan(b, old, x, y);
    return simpler || !nor_infinity ? simpler : without_infinity(b, old, x, number_in(y));
  });
}

}  // namespace ferrule::passes
