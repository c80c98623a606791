#include "runtime/devices/cuda/choices.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/devices/cuda/cost_model.hpp"

namespace ferrule::cuda {
namespace {

using namespace fitted;

// The largest cluster that every GPU with clusters allows.
constexpr int max_split = 8;
constexpr std::array splits{1, 2, 3, 4, 6, max_split};
constexpr Int min_keys_to_split = 64;

// `bench/fit_cost_model.py` has these formulas too.
class Estimate {
 public:
  Estimate(const KernelCode& code, const Choice& choice, std::span<const Int> scalars, int sms)
      : code_(code),
        schedule_(code.schedules[choice.schedule]),
        tiling_(schedule_.tiling),
        split_(choice.split),
        area_(tiling_.rows * tiling_.columns / 16384.0),
        depth_bytes_(static_cast<double>(runtime::evaluate_for(code.depth_bytes, scalars))),
        keys_(static_cast<double>(runtime::evaluate_for(code.keys, scalars))),
        load_(static_cast<double>(runtime::evaluate_for(schedule_.blocks, scalars)) * split_ /
              usable_sms(sms, split_)) {}

  double microseconds() const {
    if (code_.keys != 0) return attention();
    if (tiling_.is_persistent()) return persistent();
    if (tiling_.style == Tiling::Style::few_columns) return few_columns();
    return tiling_.style == Tiling::Style::few_rows ? few_rows() : block_per_tile();
  }

 private:
  /// Of two limits that partly overlap.
  static double soft_max(double a, double b) { return std::cbrt(a * a * a + b * b * b); }
  double steps(int stage_bytes) const { return std::ceil(std::ceil(depth_bytes_ / stage_bytes) / split_); }

  double block_per_tile() const {
    // f32 does not use the tensor cores.
    constexpr double plain_step_per_area = 3.1;
    const double rounds = 0.7 * std::ceil(load_) + 0.3 * std::max(load_, 1.0);
    const double decoding = code_.has_blocks ? tile_decoding : 1;
    const double step = schedule_.uses_tensor_cores ? (tiling_.rows + tiling_.columns) * tile_step_per_line * decoding
                                                    : area_ * plain_step_per_area;
    const double end = area_ * (tile_end_per_area + tile_end_per_cost * code_.epilogue_cost);
    const double merge = split_ > 1 ? area_ * tile_merge_per_area + tile_merge : 0;
    const double start = tile_start + (split_ > 1 ? tile_split_start + tile_start_per_split * split_ : 0);
    const double latency = tile_step_latency + tile_ring_latency / (tiling_.stages - 1) + area_ * tile_latency_per_area;
    return soft_max(rounds * (steps(stage_row_bytes) * step + end + merge),
                    std::ceil(load_ / schedule_.blocks_per_sm) * (start + steps(stage_row_bytes) * latency * decoding));
  }

  double persistent() const {
    // Multicast gains on long products whose operands come from memory, which take too long to be among those fitted.
    constexpr double multicast_gain = 0.99;
    constexpr double multicast_start = 0.4;
    const bool is_multicast = tiling_.multicast > 1;
    const double start = persistent_start + (is_multicast ? multicast_start : 0);
    const double lines = tiling_.rows + tiling_.columns;
    double step = soft_max(area_ * persistent_step_per_area, lines * persistent_step_per_line);
    // When all SMs are busy for long, every byte that moves costs power, and so clock speed.
    step += lines * persistent_crowded_line * std::min(load_, 4.0) / 4;
    if (tiling_.style == Tiling::Style::ping_pong) step *= persistent_turns;
    if (is_multicast) step *= multicast_gain;
    if (schedule_.gathers) step = soft_max(step, persistent_gathering);
    if (code_.has_blocks) step = soft_max(step, persistent_decoding);
    const double products = steps(stage_row_bytes) * step;
    const double end = area_ * (persistent_end_per_area + persistent_end_per_cost * code_.epilogue_cost);
    if (tiling_.style == Tiling::Style::cooperative) return start + std::ceil(load_) * (products + end);
    const double alone = end * persistent_end_alone;
    return start + products + alone + (std::ceil(load_) - 1) * std::max(products, (products + alone) / 2);
  }

  double few_rows() const {
    const double step =
        tiling_.columns * few_step_per_column + tiling_.rows * few_step_per_row + area_ * few_step_per_area;
    const double own_steps = steps(2 * packed_stage_terms);
    return few_start + few_start_per_split * split_ + std::ceil(load_) * (few_block + own_steps * step) +
           std::ceil(load_ / schedule_.blocks_per_sm) * own_steps * few_step_latency;
  }

  double few_columns() const {
    const double own_steps = steps(stage_row_bytes);
    const double end = tiling_.columns * (narrow_end_per_column + narrow_end_per_cost * code_.epilogue_cost);
    const double busy = std::ceil(load_) * (own_steps * (narrow_step + narrow_step_per_column * tiling_.columns) + end);
    const double waiting = std::ceil(load_ / schedule_.blocks_per_sm) * (narrow_pass + own_steps * narrow_step_latency);
    return narrow_start + std::ceil(load_) * own_steps * tiling_.columns * narrow_weights +
           tiling_.rows / 256.0 * soft_max(busy, waiting);
  }

  double attention() const {
    const double padded = std::ceil(keys_ / tiling_.columns) * tiling_.columns;
    // A causal mask hides half.
    const double keys = code_.has_masks ? (padded + tiling_.rows) / 2 : padded;
    const double products = depth_bytes_ * attention_per_byte;
    const double rows = std::ceil(load_) * tiling_.rows / 16384;
    if (!tiling_.is_persistent()) {
      const double score = products * attention_not_persistent_bytes + attention_exponential * attention_not_persistent;
      return attention_start + rows * (keys + attention_block_keys) * score * (load_ <= 1 ? attention_alone : 1);
    }
    const double score = products + attention_exponential * (tiling_.rows > 128 ? attention_three_consumers : 1);
    const double masked = code_.has_masks ? attention_masked_keys * tiling_.rows / 128 : 0;
    return attention_persistent_start + rows * (keys + attention_persistent_keys + masked) * score;
  }

  const KernelCode& code_;
  const Schedule& schedule_;
  const Tiling& tiling_;
  const int split_;
  const double area_;
  const double depth_bytes_;
  const double keys_;
  const double load_;  ///< Blocks for each SM.
};

}  // namespace

double usable_sms(int sms, int cluster) {
  // By the size of the cluster, on an H100. Sizes 5 and 7 are not used.
  constexpr std::array<double, max_split + 1> shares{0, 1, 1, 0.88, 0.91, 0, 0.75, 0, 0.91};
  return sms * shares.at(cluster);
}

std::string name_of(const KernelCode& code, const Choice& choice) {
  const auto& [rows, columns, stages, style, multicast] = code.schedules[choice.schedule].tiling;
  const char letter = std::array{'b', 'f', 'n', 'c', 'p'}.at(static_cast<int>(style));
  const int blocks = style >= Tiling::Style::cooperative ? multicast : code.schedules[choice.schedule].blocks_per_sm;
  return fmt::format("{}x{}x{}{}{}/{}", rows, columns, stages, letter, blocks, choice.split);
}

std::vector<Choice> rank_choices(const KernelCode& code, std::span<const int> schedules, std::span<const Int> scalars,
                                 int sms) {
  const auto blocks_of = [&](int schedule) { return runtime::evaluate_for(code.schedules[schedule].blocks, scalars); };
  if (code.is_hopper_or_later() && code.split_keys != 0) {
    const Int keys = runtime::evaluate_for(code.split_keys, scalars);
    // Small blocks keep the memory busy while others start and end, once the heads are many or their keys few.
    constexpr Int small_blocks_per_sm = 6;
    constexpr Int few_keys = 512;
    if (schedules.back() == 1 && blocks_of(1) >= sms * small_blocks_per_sm * (keys <= few_keys ? 1 : 3) / 2)
      return {{1, 1}};
    int split = 1;
    while (split < max_split && blocks_of(0) * split <= sms && split * min_keys_to_split < keys) split *= 2;
    return {{0, split}};
  }
  if (code.schedules.front().tiling.rows == 0) return {{}};

  const Int depth_bytes = runtime::evaluate_for(code.depth_bytes, scalars);
  std::vector<std::pair<double, Choice>> ranked;
  for (const int i : schedules) {
    const Schedule& schedule = code.schedules[i];
    const bool has_few_rows = schedule.tiling.style == Tiling::Style::few_rows;
    const Int stage_bytes = has_few_rows ? 2 * packed_stage_terms : stage_row_bytes;
    const Int steps = (depth_bytes + stage_bytes - 1) / stage_bytes;
    if (schedule.tiling.is_persistent() && steps == 0) continue;
    const auto can_split = [&](int split) {
      return code.is_hopper_or_later() && code.keys == 0 && schedule.tiling.style <= Tiling::Style::few_rows &&
             split <= steps && blocks_of(i) * split <= (has_few_rows ? 8 : 4) * sms;
    };
    for (const int split : splits) {
      if (split > 1 && (!can_split(split) || (split % 3 == 0 && !schedule.splits_in_thirds))) continue;
      ranked.emplace_back(Estimate(code, {i, split}, scalars, sms).microseconds(), Choice{i, split});
    }
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
  std::vector<Choice> choices;
  for (const auto& entry : ranked) choices.push_back(entry.second);
  return choices;
}

}  // namespace ferrule::cuda
