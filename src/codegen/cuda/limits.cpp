// What the GPU can do at best: multiply with nothing to wait for, and copy memory.
#include "codegen/cuda/limits.hpp"

#include <map>
#include <mutex>

#include "codegen/cuda/nvrtc.hpp"
#include "codegen/cuda/schedules.hpp"
#include "runtime/devices/cuda/launches.hpp"

namespace ferrule::cuda {
namespace {

double seconds_for(const Gpu& gpu, const Schedule& schedule, Int blocks, const Ints& arguments) {
  KernelLaunch launch{.arguments = arguments};
  const Resource module = gpu.load_module(compile(schedule.source, {gpu.capability}));
  api().find_function(&launch.function, module.get(), "kernel");
  launch.shape.grid[0] = blocks;
  launch.shape.block[0] = schedule.threads;
  launch.shape.shared_bytes = schedule.shared_bytes;
  return seconds_for(gpu, launch, nullptr);
}

double flops_per_second(const Gpu& gpu, DType lhs) {
  constexpr int steps = 512;
  const Schedule schedule = schedule_multiply_alone(lhs, {gpu.capability}, steps);
  const int blocks = 2 * gpu.sms;
  const double depth = steps * 128.0 / static_cast<double>(size_of(lhs));
  return 2.0 * blocks * schedule.tiling.rows * schedule.tiling.columns * depth /
         seconds_for(gpu, schedule, blocks, {0});
}

double bytes_per_second(const Gpu& gpu) {
  // Far larger than the cache.
  constexpr Int bytes = 512 << 20;
  const Schedule copy{.source = R"(extern "C" __global__ void kernel(uint4* memory) {
                                     const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
                                     memory[gridDim.x * blockDim.x + i] = memory[i];
                                   })",
                      .threads = 256};
  const Resource memory = gpu.allocate(bytes);
  return bytes / seconds_for(gpu, copy, bytes / 2 / 16 / copy.threads, {reinterpret_cast<Int>(memory.get())});
}

}  // namespace

runtime::Limits limits_of(const Gpu& gpu, DType lhs) {
  static std::mutex mutex;
  static std::map<std::pair<int, DType>, double> flops;
  static std::map<int, double> bytes;
  const std::scoped_lock lock(mutex);
  double& multiplying = flops[{gpu.device.index, lhs}];
  double& copying = bytes[gpu.device.index];
  if (multiplying == 0) multiplying = flops_per_second(gpu, lhs);
  if (copying == 0) copying = bytes_per_second(gpu);
  return {multiplying, copying};
}

}  // namespace ferrule::cuda
