// A compiled model as plain data. The compiler makes it, an artifact stores it, and executables run it.
#pragma once

#include <functional>

#include "kernel/program.hpp"
#include "runtime/processor.hpp"
#include "runtime/thread_pool.hpp"

namespace ferrule::runtime {

/// How a kernel runs on a CPU. The expressions are over the kernel's parameters.
struct CpuSchedule {
  std::string llvm_ir;
  Expr tasks;
  Expr cycles_per_task;  ///< A rough guess, for deciding how many threads are worth waking.
  Expr scratch_bytes = 0;
  /// A run of this many tasks shares some work, and is best left to one thread.
  Expr tasks_that_share = 1;
  bool is_serial = false;
  KernelFunction function = nullptr;  ///< Once it is loaded.
  int number = 0;                     ///< Among the functions of an artifact.
};

struct Tiling {
  int rows = 0;
  int columns = 0;
  int stages = 0;
};

/// One way to run a kernel on a GPU.
struct GpuSchedule {
  std::string source;
  Expr blocks;
  int threads = 0;
  int shared_bytes = 0;
  // Of a product.
  Tiling tiling;
  int blocks_per_core = 1;
  bool uses_tensor_cores = false;

  bool is_interpreted = false;  ///< See `cuda/regions.hpp`.
  std::string cubin;
  std::string ptx;  ///< In an artifact, for GPUs newer than its target.
};

struct Constant {
  Tensor value;
  Int offset = 0;  ///< In an artifact's constants file.
};

/// The compiled code between two host ops. Most models are just one.
struct Stretch {
  lir::Program program;
  std::vector<Constant> constants;
  /// For each kernel, on whichever device runs them.
  std::vector<CpuSchedule> on_cpu;
  std::vector<std::vector<GpuSchedule>> on_gpu;
  std::shared_ptr<const void> code_owner;
  /// At most one: host code that computes the last inputs from the params at `prepared_from`, whenever one has changed.
  std::vector<Stretch> preparation;
  Ints prepared_from;
};

/// Compiled code, then one host op. Values live in numbered slots.
struct Stage {
  std::optional<Stretch> code;
  std::vector<int> reads;
  /// Symbols reach compiled code as the shapes of empty tensors, after its other inputs.
  Exprs symbols;
  std::vector<int> writes;

  enum class Op : std::uint8_t { none, branch, loop, call };
  Op op = Op::none;
  std::string source;
  std::vector<int> operands;
  std::string function;  ///< Of a call.
  std::vector<struct Sequence> regions;
  Int carried = 0;
  struct Result {
    Int position;
    int slot;
    ir::Type type;
  };
  std::vector<Result> results;
  std::vector<int> dead_after;
};

/// A graph as stages. It keeps no nodes, so that the source's weights can be freed.
struct Sequence {
  std::vector<ir::Port> ports;
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<ir::Type> output_types;
  std::vector<ir::Requirement> requirements;
  std::vector<Stage> stages;
  /// Whether its one stage is the whole graph, and so takes the inputs and the states as they are.
  bool is_direct = false;
};

struct Param {
  ir::Port port;
  std::optional<Constant> initial;
};

struct Plan {
  Processor processor;
  int gpu_capability = 0;     ///< 90 for sm_90, and 0 for code that runs on the CPU.
  bool approximates = false;  ///< See `cuda/nvrtc.hpp`.

  std::vector<ir::Port> inputs;
  std::vector<ir::Port> outputs;
  std::vector<ir::Port> states;
  std::vector<Param> params;
  bool hoists_params = false;  ///< They then come in the `RunContext`, and not as the last inputs.
  std::vector<std::string> donated_inputs;
  /// The first whose fixed sizes the inputs have is run. The last is the general one.
  std::vector<Sequence> cases;
  std::string notes;
  /// If the constants are mapped: throws `ArtifactError` once their file has changed.
  std::function<void()> check_constants;

  std::string target() const {
    return gpu_capability > 0                   ? fmt::format("sm_{}", gpu_capability)
           : processor.architecture == "x86_64" ? processor.name
                                                : processor.architecture;
  }
};

template <class MaybeConstSequence, class Visit>
void for_each_stretch_in(MaybeConstSequence& sequence, const Visit& visit) {
  for (auto& stage : sequence.stages) {
    if (stage.code) {
      visit(*stage.code);
      for (auto& preparation : stage.code->preparation) visit(preparation);
    }
    for (auto& region : stage.regions) for_each_stretch_in(region, visit);
  }
}

template <class MaybeConstPlan, class Visit>
void for_each_stretch(MaybeConstPlan& plan, const Visit& visit) {
  for (auto& sequence : plan.cases) for_each_stretch_in(sequence, visit);
}

template <class Visit>
void for_each_constant(Plan& plan, const Visit& visit) {
  for_each_stretch(plan, [&](Stretch& stretch) {
    for (Constant& constant : stretch.constants) visit(constant);
  });
  for (Param& param : plan.params) {
    if (param.initial) visit(*param.initial);
  }
}

}  // namespace ferrule::runtime
