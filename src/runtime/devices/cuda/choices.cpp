#include "runtime/devices/cuda/choices.hpp"

#include <algorithm>
#include <cmath>

namespace ferrule::cuda {
namespace {

// The largest cluster that every GPU with clusters allows.
constexpr int max_split = 8;
constexpr Int min_keys_to_split = 64;

/// In microseconds, fitted to the products of transformers and of ResNet-50 on an H100. Where many blocks share an SM,
/// its traffic with the cache decides, and where few do, their latency.
double estimated_time(const Schedule& schedule, Int tiles, Int steps, int split, int sms) {
  const Tiling& tiling = schedule.tiling;
  const double area = tiling.rows * tiling.columns;
  const double own_steps = std::ceil(static_cast<double>(steps) / split);
  // Large clusters cannot use every SM.
  const double load = static_cast<double>(tiles * split) / (sms * (split > 2 ? 0.91 : 1));
  const double rounds = 0.7 * std::ceil(load) + 0.3 * std::max(load, 1.0);
  const double step_time = !schedule.uses_tensor_cores ? area * 1.9e-4 : (tiling.rows + tiling.columns) * 1.9e-3;
  const double busy = rounds * (own_steps * step_time + area * 1.5e-4 + (split > 1 ? area * 8.7e-5 + 0.9 : 0));
  const double step_latency = 0.075 + 0.14 / (tiling.stages - 1) + area * 7.1e-6;
  const double waiting = std::ceil(load / schedule.blocks_per_sm) *
                         (1.7 + (split > 1 ? 0.57 + 0.16 * split : 0) + own_steps * step_latency);
  return std::cbrt(std::pow(busy, 3) + std::pow(waiting, 3));
}

}  // namespace

std::vector<Choice> rank_choices(const KernelCode& code, std::span<const Int> scalars, const Gpu& gpu) {
  const auto blocks_of = [&](int schedule) { return runtime::evaluate_for(code.schedules[schedule].blocks, scalars); };
  if (code.is_hopper_or_later() && code.split_keys != 0) {
    const Int keys = runtime::evaluate_for(code.split_keys, scalars);
    int split = 1;
    while (split < max_split && blocks_of(0) * split * 2 <= gpu.sms && split * min_keys_to_split < keys) split *= 2;
    return {{0, split}};
  }
  if (code.schedules.front().tiling.rows == 0) return {{}};

  const Int steps = (runtime::evaluate_for(code.depth_bytes, scalars) + stage_row_bytes - 1) / stage_row_bytes;
  std::vector<std::pair<double, Choice>> ranked;
  for (int i = 0; i < std::ssize(code.schedules); ++i) {
    if (!code.fits(i, gpu)) continue;
    const Int tiles = blocks_of(i);
    const auto can_split = [&](int split) {
      return code.is_hopper_or_later() && split <= std::min<Int>(max_split, steps) && tiles * split <= 4 * gpu.sms;
    };
    for (int split = 1; split == 1 || can_split(split); split *= 2)
      ranked.emplace_back(estimated_time(code.schedules[i], tiles, steps, split, gpu.sms), Choice{i, split});
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
  std::vector<Choice> choices;
  for (const auto& entry : ranked) choices.push_back(entry.second);
  return choices;
}

}  // namespace ferrule::cuda
