// The threads that all models share. They are woken once for a run, and then walk its steps together.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace ferrule::runtime {

/// As the option `threads` has it.
constexpr int max_threads = 4096;

/// Runs tasks `begin` to `end` of a kernel.
using KernelFunction = void (*)(const std::int64_t* arguments, std::int64_t begin, std::int64_t end, void* scratch);

struct alignas(64) Counter {
  std::atomic<std::int64_t> value{0};
};

struct Work {
  KernelFunction function;
  const std::int64_t* arguments;
  std::int64_t tasks;
  std::int64_t grain;  ///< How many tasks are claimed at once.
  int ways;            ///< How many threads it is worth.
  Counter* counters;   ///< `ways + 1` of them.
};

/// Runs the steps in order, on the caller and up to `threads - 1` workers. Thread `i` gets the scratch memory at
/// `i * scratch_bytes`. If the workers are busy with another run, the caller does it all.
/// `clock`, if given, gets the nanoseconds at the start and after each step.
void run_steps(std::span<const Work> steps, int threads, std::byte* scratch, std::size_t scratch_bytes,
               std::int64_t* clock = nullptr);

}  // namespace ferrule::runtime
