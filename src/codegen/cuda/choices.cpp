#include "codegen/cuda/choices.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/backend.hpp"

namespace ferrule::cuda {
namespace {

// The largest cluster that every GPU with clusters allows.
constexpr int max_split = 8;
constexpr Int min_keys_to_split = 64;
constexpr Int max_blocks = INT32_MAX;

/// In microseconds, fitted to the products of transformers and of ResNet-50 on an H100. Where many blocks share a core,
/// its traffic with the cache decides, and where few do, their latency.
double estimated_time(const runtime::GpuSchedule& schedule, Int tiles, Int steps, int split, int cores) {
  const runtime::Tiling& tiling = schedule.tiling;
  const double area = tiling.rows * tiling.columns;
  const double own_steps = std::ceil(static_cast<double>(steps) / split);
  // Large clusters cannot use every core.
  const double load = static_cast<double>(tiles * split) / (cores * (split > 2 ? 0.91 : 1));
  const double rounds = 0.7 * std::ceil(load) + 0.3 * std::max(load, 1.0);
  const double step_time = !schedule.uses_tensor_cores ? area * 1.9e-4 : (tiling.rows + tiling.columns) * 1.9e-3;
  const double busy = rounds * (own_steps * step_time + area * 1.5e-4 + (split > 1 ? area * 8.7e-5 + 0.9 : 0));
  const double step_latency = 0.075 + 0.14 / (tiling.stages - 1) + area * 7.1e-6;
  const double waiting = std::ceil(load / schedule.blocks_per_core) *
                         (1.7 + (split > 1 ? 0.57 + 0.16 * split : 0) + own_steps * step_latency);
  return std::cbrt(std::pow(busy, 3) + std::pow(waiting, 3));
}

}  // namespace

std::vector<Choice> rank_choices(const LoadedKernel& loaded, std::span<const Int> sizes, int cores) {
  const auto& [kernel, schedules, functions, is_recent] = loaded;
  if (is_recent && splits_keys(kernel)) {
    const Int blocks = runtime::evaluate_for(schedules.front().blocks, sizes);
    const Int keys = runtime::evaluate_for(kernel.extents[3], sizes);
    int split = 1;
    while (split < max_split && blocks * split * 2 <= cores && split * min_keys_to_split < keys) split *= 2;
    return {{0, split}};
  }
  if (schedules.front().tiling.rows == 0) return {{}};
  const Int depth = runtime::evaluate_for(sym::product(std::span(kernel.extents).subspan(3)), sizes);
  const Int depth_bytes = depth * static_cast<Int>(size_of(kernel.buffers[kernel.streams[0].buffer]));
  const Int steps = (depth_bytes + stage_row_bytes - 1) / stage_row_bytes;
  std::vector<std::pair<double, Choice>> ranked;
  for (int i = 0; i < std::ssize(schedules); ++i) {
    if (!functions[i]) continue;
    const Int tiles = runtime::evaluate_for(schedules[i].blocks, sizes);
    for (int split = 1;
         split == 1 || (is_recent && split <= std::min<Int>(max_split, steps) && tiles * split <= 4 * cores);
         split *= 2) {
      ranked.emplace_back(estimated_time(schedules[i], tiles, steps, split, cores), Choice{i, split});
    }
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
  std::vector<Choice> choices;
  for (const auto& entry : ranked) choices.push_back(entry.second);
  return choices;
}

void configure(Launch& launch, const LoadedKernel& kernel, const Choice& choice, std::span<const Int> sizes) {
  const runtime::GpuSchedule& schedule = kernel.schedules[choice.schedule];
  const Int blocks = runtime::evaluate_for(schedule.blocks, sizes) * choice.split;
  if (blocks > max_blocks)
    fail<InputError>("these inputs need {} blocks in one kernel, and CUDA allows {}", blocks, max_blocks);
  launch.function = kernel.functions[choice.schedule];
  launch.shape.grid[0] = blocks;
  launch.shape.block[0] = schedule.threads;
  launch.shape.shared_bytes = schedule.shared_bytes;
  launch.cluster = choice.split;
  launch.overlaps = kernel.is_recent;
}

}  // namespace ferrule::cuda
