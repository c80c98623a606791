// Crosses between the public handles and what they stand for.
#pragma once

#include "ferrule/graph.hpp"
#include "graph/builder.hpp"

namespace ferrule::detail {

struct GraphState {
  ir::Builder builder;
  /// The bodies of the scans that are being built, the innermost last.
  std::vector<ir::Builder*> bodies;
  /// The nodes of finished bodies, which a user's values may still point at.
  std::vector<ir::Graph> finished_bodies;
  /// The labels of the blocks that are being built, each followed by a slash.
  std::string scope;
  /// The name of the nodes that are being built. If it is empty, each gets its op and a number.
  std::string node_name;
  std::vector<ir::Graph> special_cases;
  std::string notes;
  /// How many indices the index-style kernel that is being built has so far.
  std::optional<int> kernel_rank;

  ir::Builder& current() { return bodies.empty() ? builder : *bodies.back(); }
};

struct Access {
  static Expr expression(const Dim& dim) { return Expr(sym::Ref(static_cast<const sym::Sum*>(dim.expression_.get()))); }
  static Dim dim(const Expr& expression) {
    Dim result;
    result.expression_ = {std::make_shared<Expr>(expression), expression.identity()};
    return result;
  }
  static std::vector<Dim> dims(const Exprs& shape) {
    std::vector<Dim> result;
    for (const Expr& extent : shape) result.push_back(dim(extent));
    return result;
  }

  static ir::Value node(const Value& value) { return static_cast<ir::Value>(value.node_); }
  static const std::shared_ptr<GraphState>& state(const Value& value) { return value.graph_; }
  static const std::shared_ptr<GraphState>& state(const Graph& graph) { return graph.state_; }
  static Graph graph(std::shared_ptr<GraphState> state) { return Graph(std::move(state)); }
  static Value value(std::shared_ptr<GraphState> state, ir::Value node) {
    Value result;
    result.graph_ = std::move(state);
    result.node_ = node;
    return result;
  }
};

}  // namespace ferrule::detail
