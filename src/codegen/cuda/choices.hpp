// Chooses among a kernel's schedules, once sizes are known.
#pragma once

#include "codegen/cuda/gpu.hpp"
#include "runtime/plan.hpp"

namespace ferrule::cuda {

/// The depth that one stage of a product holds, as `contract.cuh` has it.
constexpr int stage_row_bytes = 128;

/// A cubin runs on later GPUs of its own generation, unless it has Hopper's instructions. Others need its PTX.
inline bool runs_cubins_for(const Gpu& gpu, int capability) {
  return gpu.capability == capability || (gpu.capability / 10 == capability / 10 && capability != 90);
}

/// Whether attention has so few queries that the blocks of a cluster share its keys.
inline bool splits_keys(const lir::Kernel& kernel) {
  return kernel.kind == lir::Kernel::Kind::attention && kernel.weighing == ir::Weighing::softmax &&
         kernel.extents[1].constant().value_or(0) > 0 && kernel.extents[1].range().high <= 8 &&
         kernel.extents[2] == kernel.extents[4];
}

struct LoadedKernel {
  const lir::Kernel& kernel;
  std::span<const runtime::GpuSchedule> schedules;
  std::vector<Handle> functions;  ///< Null where a schedule needs more shared memory than this GPU has.
  /// Whether it was compiled for Hopper or later, and so has clusters and may start before the kernel before it ends.
  bool is_recent;
};

/// A schedule, and how many blocks share the depth of each tile.
struct Choice {
  int schedule = 0;
  int split = 1;
};
/// Every legal choice for these sizes, the most promising first.
std::vector<Choice> rank_choices(const LoadedKernel& loaded, std::span<const Int> sizes, int cores);

/// Sets everything of a launch but its arguments.
void configure(Launch& launch, const LoadedKernel& kernel, const Choice& choice, std::span<const Int> sizes);

/// Times choices on the real buffers.
class Tuner {
 public:
  virtual ~Tuner() = default;
  /// The fastest of the first few `choices`. The launch's inputs must be ready, and `output` is what it writes.
  virtual Choice choose(const Gpu& gpu, const LoadedKernel& kernel, std::vector<Choice> choices,
                        std::span<const Int> sizes, Launch launch, const Tensor& output, Handle stream) const = 0;
  /// Draws a bar on a terminal.
  virtual void show_progress(std::size_t done, std::size_t total) const = 0;
};

}  // namespace ferrule::cuda
