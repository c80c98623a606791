#include "api/operation.hpp"

#include <cmath>

#include "ops/ops.hpp"

namespace ferrule::detail {

Exprs expressions_of(const std::vector<Dim>& dims) {
  Exprs result;
  for (const Dim dim : dims) result.push_back(Access::expression(dim));
  return result;
}

ir::Value Operation::node(const Value& operand) const {
  if (Access::state(operand) != graph_) fail("a value belongs to another graph");
  return Access::node(operand);
}

Value Operation::build(const std::function<ir::Value(ir::Builder&)>& make) const {
  ir::Builder& builder = graph_->builder;
  builder.set_source(fmt::format("{}_{}", name_, builder.graph().nodes().size()));
  try {
    return Access::value(graph_, make(builder));
  } catch (const ModelError& error) {
    fail("{}: {}", name_, error.what());
  }
}

ir::Value exact_scalar(ir::Builder& b, double number, DType dtype) {
  // From here on, a double no longer tells neighbouring integers apart.
  constexpr double exact_limit = 0x1p53;
  if (!is_float(dtype) && (!(std::abs(number) < exact_limit) || to_double(number_of(number, dtype), dtype) != number)) {
    fail("the number {} cannot be given exactly as {}; use a cast or a constant", number, name_of(dtype));
  }
  return ir::scalar(b, number, dtype);
}

}  // namespace ferrule::detail
