#pragma once

#include <functional>
#include <set>
#include <unordered_map>

#include "graph/graph.hpp"

namespace ferrule::ir {

/// Appends checked nodes to a graph. Asking twice for the same node gives the same value.
class Builder {
 public:
  explicit Builder(std::string name = "graph", bool runs_once = false);
  /// Builds a subgraph. It may use the values of enclosing builders: `capture` makes the inputs that bring them in.
  Builder(const Builder& enclosing, std::function<Value(Builder&, const Type&)> capture);

  /// Throws `ModelError` if the op's shape rule refuses. The functions in `ops/ops.hpp` are the usual way in.
  Value add(const Op& op, Values inputs, Attributes attributes = {});

  /// The same value in this graph. What needs no input is rebuilt here, so that weights stay constants.
  Value local(Value value);
  /// The enclosing values that the last inputs stand for, in order.
  const Values& captures() const { return captures_; }

  /// A size that a step on the host will decide.
  Expr fresh_symbol();
  /// Those made so far, by this builder and its relatives.
  const Exprs& fresh_symbols() const { return *fresh_symbols_; }

  /// Before copying a graph's nodes: takes on its requirements, and keeps fresh symbols apart from its own.
  void adopt_sizes_of(const Graph& graph);
  /// Fresh symbols from here on differ from the first `count` of any other builder.
  void reserve_fresh_symbols(std::size_t count);

  void declare_input(Value input);
  void declare_output(const std::string& name, Value value);
  /// The state keeps its value until `set_next` is called.
  void declare_state(Value input);
  void set_next(Value state, Value next);

  /// Fails now if `nonnegative` never is, or at bind if it turns out not to be.
  void require(Expr nonnegative, const std::string& message);
  /// Requires two sizes to be equal, and gives the simpler one.
  Expr unify(Expr a, Expr b, const std::string& message);

  /// Names the user's node that the next nodes belong to.
  void set_source(std::string name) { source_ = std::move(name); }
  const std::string& source() const { return source_; }

  /// The graph so far, dead nodes included. It shares the nodes with the builder.
  const Graph& graph() const { return graph_; }

 private:
  std::shared_ptr<std::deque<Node>> nodes_;
  std::unordered_multimap<std::size_t, Value> known_;
  std::set<const void*> required_;
  std::function<Value(Builder&, const Type&)> capture_;
  std::unordered_map<Value, Value> locals_;
  Values captures_;
  std::shared_ptr<Exprs> fresh_symbols_ = std::make_shared<Exprs>();
  std::string source_;
  Graph graph_;
};

/// Declares the same inputs and states in `builder`, and gives them in the order of `Graph::arguments`.
Values declare_arguments_of(Builder& builder, const Graph& graph);

/// Gives what takes the place of `old`, whose operands have become `inputs`. Null keeps the node.
using Rule = std::function<Value(Builder& builder, const Node& old, const Values& inputs)>;

/// Copies a graph's nodes, with `arguments` in place of its own, and gives its results.
Values inlined(Builder& builder, const Graph& graph, const Values& arguments, const Rule& rule = nullptr);
/// Rebuilds a graph node by node, in linear time. The result has no dead nodes, unused inputs aside. An input that the
/// rule replaces by a computed value is an input no more.
Graph rewrite(const Graph& graph, const Rule& rule);
Graph without_dead_nodes(const Graph& graph);
/// Applies `change` to the subgraphs of a graph's own nodes.
Graph with_subgraphs(const Graph& graph, const std::function<Graph(const Graph&)>& change);
/// Keeps the values that no result needs alive, as further outputs whose names start with `unused_prefix`.
Graph with_unused_as_outputs(Graph graph);
constexpr std::string_view unused_prefix = "(unused) ";
/// Gives symbols other values, everywhere.
Graph substitute(const Graph& graph, const sym::Substitution& replacement);

}  // namespace ferrule::ir
