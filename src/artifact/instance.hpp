// A plan, loaded on its device and ready to run. The library and every NATIVE artifact run models through this.
#pragma once

#include <mutex>

#include "artifact/params.hpp"
#include "codegen/cuda/choices.hpp"
#include "runtime/backend.hpp"

namespace ferrule::artifact {

struct LoadSettings {
  int threads = 0;  ///< 0 for all that are allowed.
  int gpu = 0;
  bool uses_graphs = true;
  std::shared_ptr<const cuda::Tuner> tuner;
  runtime::LimitsFor limits;  ///< Needed only for profiles.
};

/// The values of a model's declared state. Runs that share one take turns.
struct SessionState {
  std::mutex mutex;
  std::vector<Tensor> tensors;  ///< Empty until the first run.

  void reset() {
    const std::scoped_lock lock(mutex);
    tensors.clear();
  }
};

/// The position of the first plan that can run on this machine. Throws `DeviceError`, with each one's reason, if none
/// can.
std::size_t choose_plan(std::span<const runtime::Plan> plans, int gpu);

class Instance {
 public:
  /// The plan must outlive it, and have its CPU functions loaded. Constants for a GPU move there.
  Instance(runtime::Plan& plan, const LoadSettings& settings);

  std::vector<Tensor> run(std::span<const Tensor> inputs, SessionState& state, runtime::RunContext context) const;

  const runtime::Plan& plan;
  const Device device;
  const runtime::Transfer transfer;
  mutable Params params;

 private:
  std::vector<Tensor> with_params(std::span<const Tensor> inputs, runtime::RunContext& context) const;

  std::vector<Tensor> zeroed_states(void* stream) const;
  const runtime::Executable& executable_for(std::span<const Tensor> inputs) const;

  std::vector<std::unique_ptr<runtime::Executable>> executables_;  ///< For each case.
};

}  // namespace ferrule::artifact
