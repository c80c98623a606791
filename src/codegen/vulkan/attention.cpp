// Attention, or one of the products of its gradient, in the manner of FlashAttention: scores are never stored.
//
// A workgroup has a block of queries, and walks the blocks of keys that the masks leave it. Both of its products are
// tiles of `tiles.hpp`. Between them, a few threads share each query: they make its logits, keep its online softmax,
// and hold its result.
#include <cmath>
#include <numeric>

#include "base/memory.hpp"
#include "codegen/gpu/lanes.hpp"
#include "codegen/vulkan/attention_parts.hpp"
#include "codegen/vulkan/schedules.hpp"
#include "codegen/vulkan/tiles.hpp"

namespace ferrule::vulkan {
namespace {

using lir::Attention, lir::Kernel;
using enum Attention::Axis;

// Of keys in a block, and of the columns of the values in one product.
constexpr int block_side = 64;
constexpr int threads_per_query = 4;
constexpr int own_columns = block_side / threads_per_query;
// A thread's columns are runs of this length, which alternate with those of its neighbours.
constexpr int run_length = 4;
// So few would leave most of a tile idle.
constexpr Int max_few_queries = 8;
constexpr Int most_queries_worth_spreading = 16;

class BlockAttention {
 public:
  BlockAttention(const Kernel& kernel, const Settings& settings, const Tiling& tiling)
      : kernel_(kernel),
        tiling_(tiling),
        shader_(kernel, settings, tiling.threads),
        scalar_(lir::vectorize(kernel, std::nullopt, 1)),
        blocks_(sym::ceil_div(kernel.extents[query_axis], tiling.rows)),
        block_count_(convert(Body(shader_, scalar_).narrow_index(blocks_), DType::u32)),
        parts_(shader_, kernel, shader_.workgroup / block_count_),
        weighing_(parts_.attention.weighing),
        value_width_(weighing_ == ir::Weighing::statistics ? 0 : parts_.width_of(parts_.attention.values)),
        tile_(shader_, tiling),
        weights_{shader_.allocate_shared(tiling.rows * tiling.pitch_of(block_side), Cell::vector),
                 tiling.pitch_of(block_side)},
        row_(shader_.thread / threads_per_query),
        // Under a causal mask the last queries have the most keys, so they start first.
        first_query_(convert(block_count_ - 1 - shader_.workgroup % block_count_, DType::i32) * tiling.rows),
        last_query_(min(first_query_ + tiling.rows, parts_.queries) - 1),
        peak_(shader_.number(-HUGE_VAL, DType::f32)),
        total_(shader_.number(0, DType::f32)) {
    for (int first = 0; first < value_width_; first += block_side) {
      const int columns = round_up(std::min(value_width_ - first, block_side), run_length * threads_per_query);
      results_.push_back(variables(columns / threads_per_query, shader_.number(0, DType::f32)));
    }
  }

  Schedule build() {
    shader_.loop(0, parts_.keys, block_side, [&](const Value& first_key) {
      const Value last_key = min(first_key + block_side, parts_.keys) - 1;
      shader_.when(parts_.shows_any(first_query_, last_query_, first_key, last_key), [&] { attend(first_key); });
    });
    finish();

    Int steps = std::ssize(results_) * block_side / tiling_.depth;
    for (const auto& pair : parts_.attention.scores) steps += (parts_.width_of(pair.keys) - 1) / tiling_.depth + 1;
    const Expr key_blocks = sym::ceil_div(kernel_.extents[key_axis], block_side);
    return shader_.finish({.name = tiling_.name(),
                           .workgroups = kernel_.extents[head_axis] * blocks_,
                           .estimate = {.steps = key_blocks,
                                        .step_work = steps * tiling_.step_cycles() + Int{tiling_.rows} * 16,
                                        .step_latency = steps * memory_latency_cycles}});
  }

 private:
  Value column_of(int number) const {
    return shader_.thread % threads_per_query * run_length +
           (number / run_length * threads_per_query * run_length + number % run_length);
  }

  /// Keys that no query sees are never read, so they may hold anything.
  TileOperand operand(const Attention::Operand& source, const Value& first_row, std::optional<int> first_column) {
    const DType stored = parts_.type_of(source);
    const int piece = 16 / bytes_of(stored);
    const auto fetch = [=, this, &source](const Value& line, const Value& term) {
      const Value row = first_row + (first_column ? term : line);
      Value exists = row <= last_query_;
      if (source.row_axis == key_axis) {
        const Value key = min(row, parts_.keys - 1);
        exists = both((row < parts_.keys) & (row < first_row + block_side),
                      parts_.shows_any(first_query_, last_query_, key, key));
      }
      return parts_.fetch(source, row, first_column ? line + *first_column : term, piece, exists);
    };
    TileOperand staged = plain_operand(tiling_, stored, first_column.has_value(), fetch);
    if (source.scales) {
      staged.decode = [=, this, &source](const Values& words) {
        return shared_words_of(parts_.widen(source, words, piece), tiling_.element);
      };
    }
    return staged;
  }

  Values own_sums(int count) const {
    Values sums;
    for (int i = 0; i < count; i += run_length)
      sums = joined(std::move(sums), tile_.sums_at(row_, column_of(i), run_length));
    return sums;
  }

  Values logits_of(const Value& first_key) {
    std::vector<Values> scores(own_columns);
    for (const auto& [queries, keys] : parts_.attention.scores) {
      tile_.multiply(0, parts_.width_of(keys), operand(queries, first_query_, {}), operand(keys, first_key, {}));
      tile_.publish(0);
      for (int i = 0; const Value& sum : own_sums(own_columns)) scores[i++].push_back(sum);
    }
    const Value query = min(first_query_ + row_, last_query_);
    Values logits;
    for (int i = 0; i < own_columns; ++i) logits.push_back(parts_.logit(query, first_key + column_of(i), scores[i]));
    return logits;
  }

  /// Turns logits into weights, and gives the factor by which earlier ones shrink.
  Value exponentiate(Values& logits) {
    const Value old_peak = peak_.get();
    const Value peak =
        across_row(std::accumulate(logits.begin(), logits.end(), old_peak, larger_of), {threads_per_query}, larger_of);
    const Value kept = weight_of(old_peak, peak);
    for (Value& logit : logits) logit = weight_of(logit, peak);
    peak_.set(peak);
    total_.set(std::accumulate(logits.begin(), logits.end(), total_.get() * kept, sum_of));
    return kept;
  }

  void attend(const Value& first_key) {
    Values weights = logits_of(first_key);
    const Value kept = weighing_ == ir::Weighing::as_given ? 1.0 : exponentiate(weights);
    for (int i = 0; i < own_columns && !results_.empty(); i += run_length) {
      weights_.memory.store(row_ * weights_.pitch + column_of(i) * bytes_of(tiling_.element) / 4,
                            shared_words_of(part(weights, i, i + run_length), tiling_.element));
    }
    for (int first = 0; const Variables& results : results_) {
      tile_.multiply(0, block_side, weights_, operand(parts_.attention.values, first_key, first));
      tile_.publish(0);
      const Values sums = own_sums(static_cast<int>(results.size()));
      for (std::size_t i = 0; i < sums.size(); ++i) results[i].set(multiply_add(results[i].get(), kept, sums[i]));
      first += block_side;
    }
  }

  void finish() {
    const Value total = across_row(total_.get(), {threads_per_query}, sum_of);
    const Value query = first_query_ + row_;
    if (weighing_ == ir::Weighing::statistics) {
      // A query that sees nothing has the total that exp(-inf + inf) would give it.
      const Value peak = peak_.get();
      return shader_.when((query <= last_query_) & (shader_.thread % threads_per_query == 0),
                          [&] { parts_.finish(query, 0, {peak, select(peak == -HUGE_VAL, NAN, total)}); });
    }
    const int lanes = std::min(gpu::lanes_for(kernel_, value_width_axis), run_length);
    for (int first = 0; const Variables& results : results_) {
      for (int i = 0; i < std::ssize(results); i += lanes) {
        const Value column = column_of(i) + first;
        shader_.when((query <= last_query_) & (column < value_width_), [&] {
          Values values = values_of(part(results, i, i + lanes));
          for (Value& value : values) value = parts_.normalized(value, total);
          parts_.finish(query, column, values);
        });
      }
      first += block_side;
    }
  }

  const Kernel& kernel_;
  const Tiling tiling_;
  KernelShader shader_;
  const lir::Vectorized scalar_;
  const Expr blocks_;
  const Value block_count_;
  const AttentionParts parts_;
  const ir::Weighing weighing_;
  const int value_width_;
  TileProduct tile_;
  const Panel weights_;
  const Value row_;
  const Value first_query_;
  const Value last_query_;
  const Variable peak_;
  const Variable total_;  ///< Of this thread's weights.
  std::vector<Variables> results_;
};

}  // namespace

Schedules schedule_attention(const Kernel& kernel, const Settings& settings) {
  const auto& attention = kernel.as<Attention>();
  const sym::Interval queries = kernel.extents[query_axis].range();
  Schedules schedules;
  const bool is_softmax = attention.weighing == ir::Weighing::softmax && attention.scores.size() == 1;
  if (is_softmax && queries.low <= most_queries_worth_spreading)
    schedules.push_back(schedule_few_queries(kernel, settings));
  if (is_softmax && queries.high <= max_few_queries) return schedules;
  const DType stored = kernel.buffers[attention.scores.front().queries.access.buffer];
  Tiling tiling = tiling_for(settings.target, stored, 32, block_side);
  // Shared memory has room for twice as many queries in halves, and a large subgroup needs them.
  if (is_half(tiling.element) && (queries.high > tiling.rows || tiling.threads == max_threads)) tiling.rows *= 2;
  tiling.threads = tiling.rows * threads_per_query;
  schedules.push_back(BlockAttention(kernel, settings, tiling).build());
  return schedules;
}

}  // namespace ferrule::vulkan
