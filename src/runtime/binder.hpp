// Turns a program's expressions into numbers and addresses: once for each set of input sizes, and for a block with late
// sizes once for each set of those. A run that finds its sizes bound only has to patch the addresses that have moved.
#pragma once

#include <list>
#include <unordered_map>

#include "runtime/arena.hpp"
#include "runtime/device.hpp"

namespace ferrule::runtime {

/// Memory that only grows, and loses its contents when it does.
class Area {
 public:
  /// Gives whether it has moved. It first waits for `stream`, whose work may still use it.
  bool reserve(Int bytes, Int alignment, const Driver& driver, Stream stream);
  std::byte* start() const { return start_; }

 private:
  Memory memory_;
  std::byte* start_ = nullptr;
  Int bytes_ = 0;
};

/// Stands for the run's scratch area where a buffer's number is expected.
constexpr int in_scratch = -2;

/// Iterations of a loop's body that are bound as one command list.
struct Unrolling {
  const Loop* loop = nullptr;
  Int iterations = 1;
};

struct BoundBlock {
  /// An argument whose address may change from one launch to the next.
  struct Patch {
    std::size_t dispatch;
    std::size_t argument;
    int buffer;  ///< Or `in_scratch`.
    Int offset;
  };
  /// A value of each unrolled iteration, in the scratch area.
  struct Series {
    Int offset = 0;
    Int stride = 0;
  };

  std::vector<Dispatch> dispatches;
  std::unique_ptr<CommandList> commands;
  std::vector<Patch> patches;
  std::vector<std::pair<int, Int>> late_buffers;  ///< Those that need memory of their own, each with its bytes.
  // The scratch area holds the block's locals, then these, and last the command list's own.
  Series iteration_numbers;
  std::vector<Series> pieces;
  Int commands_offset = 0;
  Int scratch_bytes = 0;
  std::size_t early_checks = 0;  ///< How many of the first dispatches hold all the checks, if they are few of many.
  bool writes_state = false;
  bool has_run = false;
};

/// Everything that follows from one set of input sizes.
struct Binding {
  std::vector<Tensor> inputs;  ///< Their types, and the elements of size inputs.
  Sizes sizes;
  std::vector<std::optional<Ints>> output_shapes;  ///< Nothing for late ones.
  ArenaPlan arena;
  Int needed_bytes = 0;  ///< For the arena, the inputs and the outputs.

  /// By the values of their late symbols and their unrolling, the most recently used first.
  std::unordered_map<const Block*, std::list<std::pair<Ints, BoundBlock>>> blocks;
};

/// The bindings that one run at a time uses, and the memory that they point into.
struct Bindings {
  std::list<Binding> recent;  ///< The most recently used first.
  Area arena;
  Memory error;  ///< An `IndexError`.
};

class Binder {
 public:
  /// The program must outlive it.
  Binder(const Program& program, const Driver& driver, const ModuleSettings& settings);

  struct Found {
    Binding& binding;
    bool has_changed;  ///< Since the last call with these bindings.
  };
  /// Throws `InputError` unless the inputs fit the program.
  Found bind(Bindings& bindings, std::span<const Tensor> inputs, Stream stream) const;
  /// For the most recent binding. `sizes` are its own, and those that the run has found since.
  BoundBlock& bind(Bindings& bindings, const Block& block, const Sizes& sizes, const Unrolling& unrolling = {}) const;

 private:
  class BlockBinder;

  bool fits(const Binding& binding, std::span<const Tensor> inputs) const;
  Binding fresh_binding(std::span<const Tensor> inputs) const;

  const Program& program_;
  const Driver& driver_;
  const std::unique_ptr<Module> module_;
  const Timeline timeline_;
  std::vector<bool> alternates_;  ///< For each buffer: whether a loop swaps its memory with another's.
  std::vector<int> memory_of_;    ///< For each buffer: the input that is donated to it, or else itself.
};

}  // namespace ferrule::runtime
