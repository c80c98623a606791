#pragma once

#include <string_view>

#include "api/access.hpp"

namespace ferrule::detail {

Exprs expressions_of(const std::vector<Dim>& dims);

/// One call of the public builder. It gives its nodes a name for reports, and puts that name on its errors.
class Operation {
 public:
  Operation(std::string_view name, std::shared_ptr<GraphState> graph) : name_(name), graph_(std::move(graph)) {}
  Operation(std::string_view name, const Value& operand) : Operation(name, Access::state(operand)) {}

  /// The node behind an operand, which must belong to this graph.
  ir::Value node(const Value& operand) const;
  Value build(const std::function<ir::Value(ir::Builder&)>& make) const;

 private:
  std::string_view name_;
  std::shared_ptr<GraphState> graph_;
};

/// Refuses a number that `dtype` would silently change, rounding of floats aside.
ir::Value exact_scalar(ir::Builder& b, double number, DType dtype);

}  // namespace ferrule::detail
