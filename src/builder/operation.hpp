#pragma once

#include <string_view>

#include "builder/access.hpp"

namespace ferrule::detail {

Exprs expressions_of(const std::vector<Dim>& dims);

/// One call of the public builder. It gives its nodes a name for reports, and puts that name on its errors.
class Operation {
 public:
  Operation(std::string_view name, std::shared_ptr<GraphState> graph) : name_(name), graph_(std::move(graph)) {}
  Operation(std::string_view name, const Value& operand) : Operation(name, Access::state(operand)) { node(operand); }

  /// The node behind an operand, which must belong to this graph.
  ir::Value node(const Value& operand) const;
  /// The same for a value that must be from outside every scan.
  ir::Value outermost_node(const Value& operand) const;
  /// A leaf goes into the graph itself, even inside a scan.
  Value build(const std::function<ir::Value(ir::Builder&)>& make, bool is_leaf = false) const;

 private:
  std::string_view name_;
  std::shared_ptr<GraphState> graph_;
};

/// Adds a label to the names of the nodes that are built while it lives.
class Scope {
 public:
  Scope(GraphState& graph, const std::string& label) : graph_(graph), outer_(graph.scope) {
    graph.scope += label + "/";
  }
  ~Scope() { graph_.scope = outer_; }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  GraphState& graph_;
  std::string outer_;
};

/// Refuses a number that `dtype` would silently change, rounding of floats aside.
void check_exact(double number, DType dtype);
ir::Value exact_scalar(ir::Builder& b, double number, DType dtype);

}  // namespace ferrule::detail
