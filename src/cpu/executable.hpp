#pragma once

#include "runtime/backend.hpp"
#include "runtime/thread_pool.hpp"

namespace ferrule::cpu {

/// A kernel in memory. The expressions are those of its `Schedule`.
struct LoadedKernel {
  runtime::KernelFunction function = nullptr;
  Expr tasks;
  Expr cycles_per_task;
  Expr scratch_bytes;
  Expr tasks_that_share;
  bool is_serial = false;
};

/// `code` keeps the kernels mapped.
std::unique_ptr<runtime::Executable> make_executable(lir::Program program, std::vector<LoadedKernel> kernels,
                                                     std::shared_ptr<const void> code, std::vector<Tensor> constants,
                                                     int threads, runtime::LimitsFor limits);

}  // namespace ferrule::cpu
