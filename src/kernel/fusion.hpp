// Decides which values are stored, and so which kernels there are.
//
// A kernel computes one stored value, and pulls into its body every operand that is not stored. Walking the graph from
// its results back, each node learns who reads it and at which positions. It stays unstored if that is one kernel at
// one position, and it would not be computed more often than it has elements.
#pragma once

#include <functional>

#include "graph/graph.hpp"

namespace ferrule::lir {

/// Why a value is stored. With a hint, it need not have been: that is a missed fusion.
struct Boundary {
  std::string_view reason;
  std::string_view hint;
};

struct FusionRules {
  /// A sine or a logarithm is dozens of instructions, and code generators take more than linear time in a kernel's
  /// length.
  static constexpr int max_long_functions = 16;

  /// Compile time grows faster than a kernel's length, and by this size the memory traffic is paid for.
  int max_steps = 192;
  int max_inputs = INT32_MAX;
  /// An op is computed again for each read if all of that takes no more cycles, which a kernel's launch would.
  double max_repeated_work = 0;
  bool counts_numbers = false;  ///< As inputs.
  /// Gives a reason to store a node that its readers could have computed.
  std::function<std::optional<Boundary>(const ir::Node&)> keeps_apart;
};

/// One kernel to be, or else a call, a branch or a loop.
struct Group {
  ir::Value owner = nullptr;  ///< Whose buffer it writes. Null for a copy of a result.
  ir::Value value = nullptr;  ///< What it computes: the owner, or an operand of a concat, a scatter or a loop.
  int part = 0;               ///< Which operand of the owner that is, or which result.
  Expr start;                 ///< Of a piece of a concatenation, along its axis.

  /// What the reductions run over: axes of `value`, or else new ones numbered after those.
  std::optional<Exprs> inner;
  /// The product whose epilogue the rest is, and where each of its elements ends up in `value`.
  ir::Value heavy = nullptr;
  Exprs destination;

  bool is_closed = false;  ///< To reductions and products.
  int size = 0;
  int long_functions = 0;
  Boundary why{"it is a result"};

  bool is_host_step() const { return owner == value && owner->op->is_external; }
  /// What its buffer holds once it is full.
  ir::Value written_value() const { return owner && !owner->op->is_external ? owner : value; }
};

struct Fusion {
  std::vector<bool> is_stored;
  /// In the order that they run.
  std::vector<Group> groups;
  /// For each result, whether its node is computed straight into the result's buffer.
  std::vector<bool> is_written_directly;
};

Fusion fuse(const ir::Graph& graph, const FusionRules& rules);

/// The value whose buffer a call, a branch or a loop reads for one of its operands. Null if it needs none.
ir::Value stored_operand(const ir::Node& host_step, std::size_t position);

/// A reduction's operand's position: the reduction's own, followed by the group's inner coordinates.
Exprs reduced_position(const ir::Node& reduction, Exprs position, const Exprs& inner);

}  // namespace ferrule::lir
