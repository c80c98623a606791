// One run of a program, as it walks the steps.
#pragma once

#include <array>

#include "runtime/executor.hpp"
#include "runtime/transfers.hpp"

namespace ferrule::runtime {

/// Where a buffer is now.
struct Slot {
  void* data = nullptr;
  // Of a late one.
  std::shared_ptr<const void> owner;
  Int bytes = 0;
};

/// All that one run at a time needs, kept for the next.
struct Workspace {
  Bindings bindings;
  std::vector<Slot> slots;  ///< For each buffer.
  Sizes sizes;              ///< Those of the binding, and the late ones.
  Area scratch;
  Int needed_scratch_bytes = 0;
  bool has_written_state = false;  ///< In this run.
  /// Whether checks of indices are all that this run still has to wait for. They may end long before it does.
  bool awaits_only_checks = false;
  std::vector<std::array<Tensor, 2>> recent_outputs;
  Transfers transfers;
  std::optional<Stream> busy_on;  ///< The stream of a run that may not have finished.
  Memory trim_on_release;         ///< Destroyed first: it waits for that run, and gives spare memory back.

  Binding& binding() { return bindings.recent.front(); }
  IndexError& index_error() const { return *static_cast<IndexError*>(bindings.error.get()); }
};

/// Throws `InputError` if a kernel has recorded one.
void raise_index_error(const Program& program, const IndexError& error);

class Run {
 public:
  /// The workspace is bound to these inputs, which are as the caller gave them.
  Run(const Executor& executor, Workspace& workspace, std::span<const Tensor> inputs, const RunContext& context);

  void execute(const Steps& steps);
  Tensor take_late_output(int buffer);

 private:
  class LoopRun;

  void run_block(const Block& block);
  void run_copy(const Copy& copy, bool is_last_use);
  void run_call(const Call& call);
  void run_loop(const Loop& loop);

  /// Gives the block its scratch area and its late buffers, and patches its addresses.
  void prepare(BoundBlock& bound);
  void launch(BoundBlock& bound);
  void launch_for_first_time(BoundBlock& bound);
  void tune(BoundBlock& bound, std::size_t dispatch);

  void note_write_to(int buffer);
  /// Makes sure that a late buffer has so many bytes. It loses its contents if it had fewer.
  void provide(int buffer, Int bytes);
  /// Gives the symbols that `to` defines their values, and checks its other extents. Gives its bytes.
  Int settle(const Operand& to, const Ints& shape);
  /// Gives `to` a value whose memory nothing else needs. A late buffer takes that over, and any other a copy.
  void hand_over(const Operand& to, const Ints& shape, Slot value);
  /// It may be read only after `wait`, if `must_wait` has been set.
  Tensor on_host(const Operand& operand, bool& must_wait);
  Int read(const ScalarOperand& scalar);
  void wait();
  void copy(void* to, const void* from, Int bytes) const;

  const Executor& executor_;
  const Program& program_;
  const Driver& driver_;
  Workspace& workspace_;
  std::vector<Slot>& slots_;
  Sizes& sizes_;
  const std::span<const Tensor> inputs_;
  const RunContext& context_;
};

}  // namespace ferrule::runtime
