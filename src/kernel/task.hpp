// A graph or a region on its way to steps: a list of tasks over buffers of its own. The passes on kernels work on this.
#pragma once

#include <map>

#include "kernel/fusion.hpp"
#include "kernel/kernel.hpp"

namespace ferrule::lir {

using runtime::Buffer;

/// Which of a task's buffers the operands and the results of a call, a branch or a loop are.
struct HostStep {
  static constexpr int none = -1;

  ir::Value node;
  std::vector<int> operands;    ///< `none` for one that is an expression, or that its result starts as.
  std::vector<int> results;     ///< `none` for one that nothing uses.
  std::vector<ir::Type> types;  ///< Of the results.
};

/// A launch of a kernel that still uses the model's symbols, or else a step of the host.
struct Task {
  Kernel kernel;
  std::optional<HostStep> host_step;
  std::vector<int> buffers;  ///< Those that its own stand for.
  std::vector<std::string> sources;
  std::vector<std::string> sites;
  /// What it computes: one group, until kernels are merged. The copy of a state has none.
  std::vector<const Group*> groups;
  std::map<std::string, Expr> offsets;  ///< The value of each symbol that `share_offsets` made up.

  bool touches(int buffer) const;
  bool writes(int buffer) const;
  std::vector<int> written() const;
  bool is_state_copy() const { return groups.empty(); }
  /// The position of one of the list's buffers among its own. It is added if it is new.
  int slot_of(int buffer, const std::vector<Buffer>& all);
  /// Takes on the sources of another, whose work comes before its own.
  void add_sources_of(const Task& earlier);
};

struct TaskList {
  std::vector<Buffer> buffers;
  std::vector<Task> tasks;
  std::vector<ir::Port> inputs;
  std::vector<ir::Port> outputs;
  /// For the buffer of each output that is written over a donated input, the buffer of that.
  std::map<int, int> donors;
  /// In a loop's body, the states are the carried values.
  bool is_loop_body = false;
  /// For each such state that is not updated in place, the buffer of its next value.
  std::map<int, int> next_buffers;

  int memory_of(int buffer) const { return donors.contains(buffer) ? donors.at(buffer) : buffer; }
};

}  // namespace ferrule::lir
