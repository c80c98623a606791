#pragma once

#include "codegen/cuda/choices.hpp"
#include "runtime/backend.hpp"

namespace ferrule::cuda {

struct Placement {
  const Gpu& gpu;
  int compiled_for;  ///< A capability, which may be below the GPU's.
  bool uses_graphs;
  std::shared_ptr<const Tuner> tuner;  ///< May be null.
  runtime::LimitsFor limits;
};

/// The stretch must outlive the result, and have its constants on the GPU.
std::unique_ptr<runtime::Executable> make_executable(const runtime::Stretch& stretch, Placement placement);

}  // namespace ferrule::cuda
