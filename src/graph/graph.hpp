// The immutable graph that both HIR (named ops) and MIR (primitives) are written in.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/check.hpp"
#include "base/lists.hpp"
#include "base/scalar.hpp"
#include "sym/sizes.hpp"

namespace ferrule::ir {

using ferrule::joined, ferrule::part;
using sym::fixed_sizes, sym::Port, sym::Requirement, sym::Sizes, sym::to_string, sym::Type;

class Builder;
struct Graph;
struct Node;

/// A node has one result, so the node stands for it.
using Value = const Node*;
using Values = std::vector<Value>;
using Shape = Exprs;

// Deeper than any tensor that people use, with room for the axes that decompositions add.
constexpr int max_rank = 32;

using Subgraph = std::shared_ptr<const Graph>;
using Attribute = std::variant<Int, double, std::string, DType, Scalar, Ints, Exprs, Tensor, Subgraph>;
using Attributes = std::vector<std::pair<std::string, Attribute>>;

/// A kind of node. Each is defined beside its relatives in `src/ops`.
struct Op {
  std::string_view name;
  /// Checks the operands and attributes, and gives the result's type.
  Type (*infer)(const Node&);
  /// Builds the same value from simpler ops. Primitives have none.
  Value (*decompose)(Builder&, const Node&) = nullptr;
  /// Whether the value comes from outside kernels: from the caller, or from a call, a branch or a loop.
  bool is_external = false;
};

struct Node {
  const Op* op = nullptr;
  Values inputs;
  Attributes attributes;
  Type type;
  std::string source;  ///< The user's name for the node that this one came from.
  int id = 0;          ///< Its position in the graph.
  bool uses_inputs = false;
  bool uses_symbols = false;

  /// Whether the value is the same in every run.
  bool is_static() const { return !uses_inputs && !uses_symbols; }

  bool is(const Op& other) const { return op == &other; }
  DType dtype() const { return type.dtype; }
  const Shape& shape() const { return type.shape; }
  int rank() const { return static_cast<int>(type.shape.size()); }
  /// A negative axis counts from the end.
  Expr extent(Int axis) const { return type.shape.at(axis < 0 ? axis + rank() : axis); }
  Expr elements() const { return sym::product(type.shape); }

  Value input(std::size_t position) const {
    if (position >= inputs.size()) fail("{} needs at least {} operands", op->name, position + 1);
    return inputs[position];
  }

  template <class T>
  const T* find(std::string_view name) const {
    for (const auto& [key, value] : attributes) {
      if (key == name) return std::get_if<T>(&value);
    }
    return nullptr;
  }

  template <class T>
  const T& get(std::string_view name) const {
    const T* value = find<T>(name);
    if (!value) fail("{} lacks the attribute '{}', or has it with the wrong type", op->name, name);
    return *value;
  }
};

struct Output {
  std::string name;
  Value value;
};

/// A tensor that lasts between runs: an input node, paired with the value that the next run sees.
struct State {
  Value current;
  Value next;
};

/// Operands come before their users.
struct Graph {
  std::string name;
  /// Set in the graph that computes the constants of another. Nothing in it is static but the constants themselves.
  bool runs_once = false;
  std::shared_ptr<const std::deque<Node>> storage;
  Values inputs;
  std::vector<Output> outputs;
  std::vector<State> states;
  std::vector<Requirement> requirements;

  const std::deque<Node>& nodes() const { return *storage; }
  /// The inputs, then the current value of each state.
  Values arguments() const;
  /// The outputs, then the next value of each state.
  Values results() const;
};

/// The name of an input or a state.
inline const std::string& name_of(Value input) { return input->get<std::string>("name"); }
using ferrule::name_of;

std::vector<Port> ports_of(const Values& inputs);

/// The symbols in a node's shape, attributes and operands' shapes, each once.
std::vector<const sym::Atom*> symbols_of(const Node& node);

/// Visits the nodes of regions too, before the node that they belong to.
void for_each_node(const Graph& graph, const std::function<void(const Node&)>& visit);

/// For each node, its users: once for each operand that it is.
std::vector<Values> users_of(const Graph& graph);
/// The same, with each result also a user of itself. A rewrite that changes a value for its only user needs this.
std::vector<Values> uses_of(const Graph& graph);

/// One coordinate for each axis, numbered from `first`.
Exprs coordinates_of(std::span<const Expr> shape, int first = 0);
/// The row-major offset of a position.
Expr flatten(std::span<const Expr> position, std::span<const Expr> shape);
/// The position at a row-major offset.
Exprs unflatten(Expr offset, std::span<const Expr> shape);

}  // namespace ferrule::ir
