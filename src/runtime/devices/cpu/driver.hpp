// The CPU as a device. A kernel is a function that runs a range of tasks, and the thread pool shares those out.
#pragma once

#include "runtime/plan.hpp"
#include "runtime/thread_pool.hpp"

namespace ferrule::cpu {

/// Its function takes one more word than other kernels do, last: the number of threads. So do its expressions.
struct KernelCode final : runtime::Code {
  Expr tasks;
  Expr cycles_per_task;  ///< A rough guess, for deciding how many threads are worth waking.
  Expr scratch_bytes;
  /// A run of this many tasks shares some work, and is best left to one thread.
  Expr tasks_that_share = 1;
  int number = 0;  ///< Among the functions of an artifact.

  // A package holds none of these.
  std::string llvm_ir;
  runtime::KernelFunction function = nullptr;
  std::shared_ptr<const void> library;  ///< Keeps the function mapped.

  Device::Kind device() const override { return Device::Kind::cpu; }
  void fields(runtime::Archive& archive) override;
};

/// Of a kernel in a program for the CPU.
inline KernelCode& code_of(const runtime::Kernel& kernel) { return static_cast<KernelCode&>(*kernel.code); }

/// Visits all of a plan's host code.
void for_each_function(const runtime::Plan& plan, const std::function<void(KernelCode&)>& visit);

const runtime::Driver& driver();

}  // namespace ferrule::cpu
