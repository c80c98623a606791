// Runs a program on a device. It gives each run its memory, its inputs and its outputs, and `Run` walks the steps.
#pragma once

#include "ferrule/report.hpp"
#include "runtime/binder.hpp"
#include "runtime/workspaces.hpp"

namespace ferrule::runtime {

/// Gives the memory for an output, or nothing to leave that to the executor.
using Allocator = std::function<std::optional<Tensor>(std::size_t position, DType, const Ints& shape, Device)>;

/// Copies a result to the memory that an `Allocator` gave for it, unless kernels have written it there.
void deliver(const Tensor& result, const Tensor& to, Stream stream);

struct RunContext {
  Device outputs_on;
  Stream stream = nullptr;
  /// If set, each launch and each call is timed by itself and appended.
  std::vector<KernelProfile>* profile = nullptr;
  /// If set, kernels write there those outputs that stay on their device and whose sizes are known at the start.
  const Allocator* allocate = nullptr;
  /// If set, it becomes true when a run fails after it has written to a state.
  bool* has_torn_state = nullptr;
};

/// A device's best rates.
struct Limits {
  double flops_per_second;
  double bytes_per_second;
};

/// Picks among a dispatch's choices by timing them on the real buffers.
class Tuner {
 public:
  virtual ~Tuner() = default;
  /// The dispatch's inputs must be ready, and `output` is what it writes.
  virtual void tune(CommandList& commands, std::size_t dispatch, const Ints& extents, const Tensor& output,
                    Stream stream) const = 0;
  /// Draws a bar on a terminal.
  virtual void show_progress(std::size_t done, std::size_t total) const = 0;
};

struct LoadSettings {
  int device_index = 0;
  ModuleSettings module;
  std::shared_ptr<const Tuner> tuner;  ///< May be null.
  /// Measures them for products of this type. Only profiles need it.
  std::function<Limits(DType)> limits;
};

struct Workspace;

class Executor {
 public:
  /// The program must outlive it, and have its constants on the device.
  Executor(const Program& loaded, Device device, LoadSettings chosen);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// Inputs may be on the host or on the device. States are on the device, and are updated where they are. Several
  /// threads may call it at once, each with its own states.
  std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<const Tensor> states,
                          const RunContext& context) const;

  const Program& program;
  const Driver& driver;
  const LoadSettings settings;
  const Binder binder;
  const bool rehearses;  ///< See `guard_pages.hpp`.
  /// Whether its only step is a block, as with most models.
  const bool is_straight;

 private:
  std::vector<Tensor> early_outputs(Workspace& workspace, const RunContext& context) const;
  Tensor recycled_output(Workspace& workspace, std::size_t position, const Ints& shape) const;
  void point_at_own_buffers(Workspace& workspace) const;
  void run_steps(Workspace& workspace, std::span<const Tensor> given, std::span<const Tensor> on_device,
                 std::span<const Tensor> states, std::vector<Tensor>& outputs, const RunContext& context) const;
  void run_with_transfers(Workspace& workspace, std::span<const Tensor> inputs, std::span<const Tensor> states,
                          std::vector<Tensor>& outputs, const RunContext& context) const;

  std::vector<int> callers_buffers_;  ///< The inputs, outputs and states.
  std::vector<bool> device_reads_;    ///< For each input. Only the host reads sizes, for one.
  bool may_write_to_host_ = false;    ///< Whether its kernels can write small outputs straight there.
  const std::unique_ptr<Workspaces<Workspace>> workspaces_;
};

}  // namespace ferrule::runtime
