#pragma once

#include "codegen/kernel_cache.hpp"

namespace ferrule::cuda {

struct Recipe {
  int capability;
  /// f32 division and square roots may be off by two units in the last place, and `exp` by a few more.
  bool approximates = false;
  /// PTX that later GPUs can compile, and not a cubin.
  bool is_portable = false;
};

/// Throws `DeviceError`, which says what to install, if this machine's driver could not load NVRTC's code.
void check_driver_suits_nvrtc();

/// Thread-safe.
std::string compile(const std::string& source, const Recipe& recipe);
std::vector<std::string> compile_all(const std::vector<std::string>& sources, const Recipe& recipe,
                                     const codegen::KernelCache& cache);

}  // namespace ferrule::cuda
