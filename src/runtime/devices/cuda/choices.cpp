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

double persistent_time(const KernelCode& code, const Schedule& schedule, Int tiles, Int steps, int sms) {
  const Tiling& tiling = schedule.tiling;
  const double area = tiling.rows * tiling.columns;
  const double rounds = std::ceil(static_cast<double>(tiles) / sms);
  const double step = area * 1.8e-5 + (tiling.rows + tiling.columns / tiling.multicast) * 3e-4;
  const double products = static_cast<double>(steps) * std::max(step, code.has_blocks ? 0.45 : 0);
  const double epilogue = area * (4e-5 + 2e-6 * code.epilogue_cost);
  if (tiling.style == Tiling::Style::cooperative) return 3 + rounds * (products + epilogue);
  return 3 + 1.5 * epilogue + rounds * std::max(products, products / 2 + 0.75 * epilogue);
}

double few_rows_time(const Schedule& schedule, Int tiles, Int steps, int split, int sms) {
  const double load = static_cast<double>(tiles * split) / (sms * (split > 2 ? 0.97 : 1));
  const double own_steps = std::ceil(static_cast<double>(steps) / split);
  return 2.5 + 0.15 * split + std::ceil(load) * (0.5 + own_steps * (0.7 + 0.012 * schedule.tiling.rows));
}

double attention_time(const Schedule& schedule, Int blocks, Int keys, int sms) {
  const Tiling& tiling = schedule.tiling;
  const double rounds = std::ceil(static_cast<double>(blocks) / sms);
  const double padded_keys = std::ceil(static_cast<double>(keys) / tiling.columns) * tiling.columns;
  if (!tiling.is_persistent()) return rounds * tiling.rows * (padded_keys + 64) * 1.5;
  return 8000 + rounds * tiling.rows * (padded_keys + 100) * (tiling.rows > 128 ? 0.92 : 1);
}

}  // namespace

std::string name_of(const KernelCode& code, const Choice& choice) {
  const auto& [rows, columns, stages, style, multicast] = code.schedules[choice.schedule].tiling;
  return fmt::format("{}x{}x{}{}{}/{}", rows, columns, stages, std::array{'b', 'f', 'c', 'p'}.at(static_cast<int>(style)),
                     multicast, choice.split);
}

std::vector<Choice> rank_choices(const KernelCode& code, std::span<const int> schedules, std::span<const Int> scalars, int sms) {
  const auto blocks_of = [&](int schedule) { return runtime::evaluate_for(code.schedules[schedule].blocks, scalars); };
  if (code.is_hopper_or_later() && code.split_keys != 0) {
    const Int keys = runtime::evaluate_for(code.split_keys, scalars);
    int split = 1;
    while (split < max_split && blocks_of(0) * split * 2 <= sms && split * min_keys_to_split < keys) split *= 2;
    return {{0, split}};
  }
  if (code.schedules.front().tiling.rows == 0) return {{}};

  const Int depth_bytes = runtime::evaluate_for(code.depth_bytes, scalars);
  std::vector<std::pair<double, Choice>> ranked;
  for (const int i : schedules) {
    const Schedule& schedule = code.schedules[i];
    const Int tiles = blocks_of(i);
    const bool has_few_rows = schedule.tiling.style == Tiling::Style::few_rows;
    const Int stage_bytes = has_few_rows ? 2 * packed_stage_terms : stage_row_bytes;
    const Int steps = (depth_bytes + stage_bytes - 1) / stage_bytes;
    if (code.keys != 0) {
      ranked.emplace_back(attention_time(schedule, tiles, runtime::evaluate_for(code.keys, scalars), sms), Choice{i});
    } else if (schedule.tiling.is_persistent()) {
      if (steps > 0) ranked.emplace_back(persistent_time(code, schedule, tiles, steps, sms), Choice{i});
    } else {
      const auto can_split = [&](int split) {
        return code.is_hopper_or_later() && split <= std::min<Int>(max_split, steps) && tiles * split <= 4 * sms;
      };
      for (int split = 1; split == 1 || can_split(split); split *= 2) {
        const double time = (has_few_rows ? few_rows_time : estimated_time)(schedule, tiles, steps, split, sms);
        ranked.emplace_back(time * (code.has_blocks && !has_few_rows ? 3 : 1), Choice{i, split});
      }
    }
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
  std::vector<Choice> choices;
  for (const auto& entry : ranked) choices.push_back(entry.second);
  return choices;
}

}  // namespace ferrule::cuda
