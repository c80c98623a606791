// A plan, loaded on its device and ready to run. The library and every NATIVE artifact run models through this.
#pragma once

#include <deque>
#include <mutex>

#include "runtime/executor.hpp"
#include "runtime/params.hpp"

namespace ferrule::runtime {

/// The values of a model's declared state. Runs that share one take turns.
struct SessionState {
  std::mutex mutex;
  std::vector<Tensor> tensors;  ///< Empty until the first run.
  bool is_torn = false;         ///< A run failed with its update half made.

  void reset() {
    const std::scoped_lock lock(mutex);
    tensors.clear();
    is_torn = false;
  }
};

/// The position of the first plan that can run on this machine. Throws `DeviceError`, with each one's reason, if none
/// can.
std::size_t choose_plan(std::span<const Plan> plans, int device_index);

class Instance {
 public:
  /// The plan must outlive it, and have its CPU functions loaded. Its constants move to its device.
  Instance(Plan& loaded, const LoadSettings& settings);

  std::vector<Tensor> run(std::span<const Tensor> inputs, SessionState& state, RunContext context) const;

  const Plan& plan;
  const Device device;
  mutable Params params;

 private:
  struct LoadedCase {
    LoadedCase(const Case& source, Device device, const LoadSettings& settings);

    Executor executor;
    std::optional<Executor> preparation;
    // What that last gave, and for which params.
    mutable std::mutex mutex;
    mutable std::shared_ptr<const std::vector<Tensor>> prepared_for;
    mutable std::vector<Tensor> prepared;
  };

  const LoadedCase& case_for(std::span<const Tensor> inputs) const;
  void check_donations(std::span<const Tensor> inputs) const;
  /// The params, or what is prepared from them.
  std::vector<Tensor> last_inputs(const LoadedCase& chosen, Stream stream) const;
  std::vector<Tensor> zeroed_states(Stream stream) const;

  std::deque<LoadedCase> cases_;
};

}  // namespace ferrule::runtime
