// Measures a device's best rates, for profiles.
#include <mutex>

#include "codegen/vulkan/backend.hpp"
#include "codegen/vulkan/body.hpp"
#include "codegen/vulkan/tiles.hpp"
#include "runtime/devices/vulkan/gpu.hpp"

namespace ferrule::vulkan {
namespace {

/// Of a shader that has one buffer, of so many bytes.
double seconds_for(const Gpu& gpu, Schedule schedule, Int bytes) {
  const auto code = std::make_shared<KernelCode>();
  code->schedules = {std::move(schedule)};
  code->subgroup_size = gpu.adapter.target.subgroup_size;
  const runtime::Program program{.kernels = {{.uses = {{}}, .code = code}}};
  const runtime::Memory memory = gpu.allocate_zeros(bytes, nullptr);
  const runtime::Memory error = gpu.allocate_pinned(sizeof(runtime::IndexError));
  const runtime::Launch launch;
  const runtime::Dispatch dispatch{.launch = &launch, .addresses = {address_of(memory.get())}, .bytes = {bytes}};
  const std::unique_ptr<runtime::Module> module = gpu.load(program, {});
  const auto commands = module->record({&dispatch, 1}, static_cast<runtime::IndexError*>(error.get()));
  return std::min(commands->measure(0, nullptr), commands->measure(0, nullptr));
}

lir::Kernel with_one_buffer() { return {.buffers = {DType::u32}}; }

double flops_per_second(const Gpu& gpu, DType lhs) {
  const int steps = gpu.adapter.is_software() ? 4 : 512;
  const int workgroups = 8 * gpu.adapter.cores;
  const Tiling tiling = tiling_for(gpu.adapter.target, lhs, 64, 64);
  KernelShader shader(with_one_buffer(), {gpu.adapter.target}, tiling.threads);
  const Panel panel{shader.allocate_shared(tiling.panel_words(tiling.rows), Cell::vector),
                    tiling.pitch_of(tiling.depth)};
  shader.loop(shader.thread, tiling.panel_words(tiling.rows), shader.threads,
              [&](const Value& word) { panel.memory.store(word, shader.load(shader.buffers[0], 4)); });
  shader.barrier();
  TileProduct tile(shader, tiling);
  tile.clear();
  shader.loop(0, steps, 1, [&](const Value&) { tile.add_step(panel, 0, panel); });
  // The buffer holds zeros. The compiler cannot know that, and so keeps every sum.
  const Value zero = shader.load(shader.buffers[0], 4).front();
  tile.publish(zero);
  shader.when(tile.sums_at(zero, zero, 1).front() != 0, [&] { shader.store(shader.buffers[0], {zero}, 4); });
  const double flops = 2.0 * workgroups * steps * tiling.rows * tiling.columns * tiling.depth;
  return flops / seconds_for(gpu, shader.finish({.workgroups = workgroups}), 4);
}

double bytes_per_second(const Gpu& gpu) {
  // Far larger than the cache.
  const Int bytes = gpu.adapter.is_software() ? 64 << 20 : 512 << 20;
  constexpr int piece = 16;
  KernelShader shader(with_one_buffer(), {gpu.adapter.target}, max_threads);
  const Value from = shader.buffers[0] + (shader.workgroup * max_threads + shader.thread) * piece;
  shader.store(from + bytes / 2, shader.load(from, piece), piece);
  return static_cast<double>(bytes) /
         seconds_for(gpu, shader.finish({.workgroups = bytes / 2 / piece / max_threads}), bytes);
}

}  // namespace

runtime::Limits limits_of(int device_index, DType lhs) {
  static std::mutex mutex;
  static std::map<std::pair<int, DType>, double> flops;
  static std::map<int, double> bytes;
  const std::scoped_lock lock(mutex);
  double& multiplying = flops[{device_index, lhs}];
  double& copying = bytes[device_index];
  if (multiplying == 0) multiplying = flops_per_second(Gpu::at(device_index), lhs);
  if (copying == 0) copying = bytes_per_second(Gpu::at(device_index));
  return {multiplying, copying};
}

}  // namespace ferrule::vulkan
