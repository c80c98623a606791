// Crosses between the public handles and what they stand for.
#pragma once

#include "ferrule/graph.hpp"
#include "graph/builder.hpp"

namespace ferrule::detail {

struct GraphState {
  ir::Builder builder;
};

struct Access {
  static Expr expression(Dim dim) { return Expr(static_cast<const sym::Sum*>(dim.expression_)); }
  static Dim dim(Expr expression) {
    Dim result;
    result.expression_ = expression.identity();
    return result;
  }
  static std::vector<Dim> dims(const Exprs& shape) {
    std::vector<Dim> result;
    for (const Expr extent : shape) result.push_back(dim(extent));
    return result;
  }

  static ir::Value node(const Value& value) { return static_cast<ir::Value>(value.node_); }
  static const std::shared_ptr<GraphState>& state(const Value& value) { return value.graph_; }
  static const std::shared_ptr<GraphState>& state(const Graph& graph) { return graph.state_; }
  static Value value(std::shared_ptr<GraphState> state, ir::Value node) {
    Value result;
    result.graph_ = std::move(state);
    result.node_ = node;
    return result;
  }
};

}  // namespace ferrule::detail
