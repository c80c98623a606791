// Builds the kernel that does the work of several tasks, which are on the same axes.
#pragma once

#include "kernel/task.hpp"

namespace ferrule::lir {

class Merger {
 public:
  Merger(const TaskList& list, const Kernel& host);

  /// `kernel` is that of `task`, on the merged one's axes.
  void append(const Task& task, const Kernel& kernel);
  /// Nothing if it has grown too large.
  std::optional<Task> result(const FusionRules& rules);

 private:
  int emit(const Instruction& instruction) { return add_once(merged_.kernel.body, instruction); }
  int emit_or_forward(const Instruction& instruction);

  const TaskList& list_;
  Task merged_;
};

/// For a body in which instruction `i` has become `numbers[i]`.
Instruction renumbered(Instruction instruction, const std::vector<int>& numbers);
Store renumbered(Store store, const std::vector<int>& numbers);

/// Whether it is a loop or a row kernel that no option keeps by itself.
bool may_merge(const Task& task, const FusionRules& rules);

}  // namespace ferrule::lir
