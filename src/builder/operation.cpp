#include "builder/operation.hpp"

#include <algorithm>
#include <cmath>

#include "ops/ops.hpp"

namespace ferrule::detail {

Exprs expressions_of(const std::vector<Dim>& dims) {
  Exprs result;
  for (const Dim& dim : dims) result.push_back(Access::expression(dim));
  return result;
}

namespace {

bool owns(const ir::Builder& builder, ir::Value node) {
  const auto& nodes = builder.graph().nodes();
  return node->id < std::ssize(nodes) && &nodes[node->id] == node;
}

}  // namespace

ir::Value Operation::node(const Value& operand) const {
  if (Access::state(operand) != graph_) fail("a value belongs to another graph");
  const ir::Value node = Access::node(operand);
  const bool is_in_body =
      std::ranges::any_of(graph_->bodies, [&](const ir::Builder* body) { return owns(*body, node); });
  return is_in_body ? node : outermost_node(operand);
}

ir::Value Operation::outermost_node(const Value& operand) const {
  if (Access::state(operand) != graph_) fail("a value belongs to another graph");
  if (!owns(graph_->builder, Access::node(operand)))
    fail("a value from the body of a scan is used outside it; carry or collect it");
  return Access::node(operand);
}

Value Operation::build(const std::function<ir::Value(ir::Builder&)>& make, bool is_leaf) const {
  ir::Builder& builder = is_leaf ? graph_->builder : graph_->current();
  builder.set_source(graph_->node_name.empty()
                         ? fmt::format("{}{}_{}", graph_->scope, name_, builder.graph().nodes().size())
                         : graph_->scope + graph_->node_name);
  try {
    return Access::value(graph_, make(builder));
  } catch (const ModelError& error) {
    fail("{}{}: {}", graph_->scope, name_, error.what());
  }
}

void check_exact(double number, DType dtype) {
  // From here on, a double no longer tells neighbouring integers apart.
  constexpr double exact_limit = 0x1p53;
  if (!is_float(dtype) && (!(std::abs(number) < exact_limit) || to_double(number_of(number, dtype), dtype) != number)) {
    fail("the number {} cannot be given exactly as {}; use a cast or a constant", number, name_of(dtype));
  }
}

ir::Value exact_scalar(ir::Builder& b, double number, DType dtype) {
  check_exact(number, dtype);
  return ir::scalar(b, number, dtype);
}

}  // namespace ferrule::detail
