#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ferrule/model.hpp"

namespace ferrule::runtime {

/// Gives the memory for an output, or nothing to leave that to the executable.
using Allocator =
    std::function<std::optional<Tensor>(std::size_t position, DType, const std::vector<std::int64_t>& shape, Device)>;

struct RunContext {
  Device outputs_on;
  void* stream = nullptr;
  /// If set, each kernel is timed by itself and appended.
  std::vector<KernelProfile>* profile = nullptr;
  /// If set, code that runs on the CPU from start to end writes its outputs where this says.
  const Allocator* allocate = nullptr;
  /// For work that is hoisted out of runs: the params, on the host. A changed value comes as a new list.
  std::shared_ptr<const std::vector<Tensor>> params;
};

/// Something that runs. Several threads may call it at once, each with its own states.
class Executable {
 public:
  virtual ~Executable() = default;
  /// Inputs may be on the host or on the back end's device. States are on that device, and are updated or replaced.
  virtual std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<Tensor> states,
                                  const RunContext& context) const = 0;
};

/// Gives a tensor that is on `device`, copying only if it is not there already.
using Transfer = std::function<Tensor(const Tensor&, Device device, void* stream)>;

}  // namespace ferrule::runtime
