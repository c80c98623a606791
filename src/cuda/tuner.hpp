// Chooses among a kernel's schedules, once sizes are known: by estimate, or by timing them on the real buffers.
#pragma once

#include "cuda/gpu.hpp"
#include "cuda/schedules.hpp"
#include "runtime/kernel_cache.hpp"

namespace ferrule::cuda {

struct LoadedKernel {
  std::vector<Schedule> schedules;  ///< Without their sources.
  std::vector<Handle> functions;
  std::string hash;  ///< Of the schedules' binaries.
};

/// Sets everything of a launch but its arguments.
void configure(Launch& launch, const LoadedKernel& kernel, const Choice& choice, std::span<const Int> sizes);

class Tuner {
 public:
  explicit Tuner(const CompileOptions& options);

  bool is_on() const { return candidates_ > 1; }
  /// Whether it is worth compiling the schedules that rarely win.
  bool searches_widely() const { return candidates_ > 4; }

  /// The fastest of the first few `choices`. The launch's inputs must be ready, and `output` is what it writes.
  Choice choose(const Gpu& gpu, const lir::Kernel& product, const LoadedKernel& kernel, std::vector<Choice> choices, std::span<const Int> sizes, Launch launch,
                const Tensor& output, Handle stream) const;
  /// Draws a bar on a terminal.
  void show_progress(std::size_t done, std::size_t total) const;

 private:
  std::size_t candidates_;
  bool checks_results_;
  bool is_verbose_;
  runtime::KernelCache cache_;
  std::shared_ptr<struct Remembered> remembered_;
};

}  // namespace ferrule::cuda
