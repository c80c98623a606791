// Attention for a few queries, as in decoding, which is bound by the latency of reading the keys and values.
//
// A workgroup has one query. Its threads form teams, which each take a few keys at a time straight into registers, and
// keep an online softmax of their own. Those are merged at the end. Many keys are split among several workgroups.
#include <bit>
#include <cmath>
#include <numeric>

#include "base/memory.hpp"
#include "codegen/gpu/lanes.hpp"
#include "codegen/vulkan/attention_parts.hpp"
#include "codegen/vulkan/partials.hpp"
#include "codegen/vulkan/schedules.hpp"

namespace ferrule::vulkan {
namespace {

using lir::Attention, lir::Kernel;
using enum Attention::Axis;

// Of keys, and as many of values, in one thread.
constexpr int pieces_in_flight = 4;

class FewQueries {
 public:
  FewQueries(const Kernel& kernel, const Settings& settings)
      : kernel_(kernel),
        shader_(kernel, settings, max_threads),
        scalar_(lir::vectorize(kernel, std::nullopt, 1)),
        query_count_(convert(Body(shader_, scalar_).narrow_index(kernel.extents[query_axis]), DType::u32)),
        query_(shader_.workgroup % query_count_),
        parts_(shader_, kernel, shader_.workgroup / query_count_),
        keys_(parts_.attention.scores.front().keys),
        values_(parts_.attention.values),
        widest_(std::max(parts_.width_of(keys_), parts_.width_of(values_))),
        piece_(parts_.width_of(keys_) % 8 == 0 && parts_.width_of(values_) % 8 == 0 ? 8 : 4),
        team_size_(std::min<int>(std::bit_ceil<unsigned>((widest_ - 1) / piece_ + 1), settings.target.subgroup_size)),
        teams_(max_threads / team_size_),
        keys_at_once_(std::max(pieces_in_flight / pieces_of(widest_), 1)),
        peak_(shader_.number(-HUGE_VAL, DType::f32)),
        total_(shader_.number(0, DType::f32)),
        results_(variables(pieces_of(parts_.width_of(values_)) * piece_, shader_.number(0, DType::f32))) {}

  Schedule build() {
    const Attention::Operand& queries = parts_.attention.scores.front().queries;
    const Values query = widen(queries, fetch(queries, query_, 1));
    const int step = teams_ * keys_at_once_;
    shader_.loop(shader_.part * step, parts_.keys, shader_.parts * step, [&](const Value& first) {
      const Value last = min(first + step, parts_.keys) - 1;
      shader_.when(parts_.shows_any(query_, query_, first, last), [&] { attend(query, first); });
    });
    const Expr steps = sym::ceil_div(kernel_.extents[key_axis], step);
    merge_teams();
    if (steps.range().high > 1) shader_.when(shader_.parts > 1, [&] { merge_workgroups(); });
    finish();

    const Int key_bytes = bytes_of(parts_.type_of(keys_), parts_.width_of(keys_) + parts_.width_of(values_));
    return shader_.finish({.name = "few queries",
                           .workgroups = kernel_.extents[head_axis] * kernel_.extents[query_axis],
                           .most_parts = sym::min(steps, teams_),
                           .partial_bytes = Int{team_size_} * state_bytes(),
                           .estimate = {.steps = steps,
                                        .step_work = step * key_bytes / loaded_bytes_per_cycle,
                                        .step_latency = 2 * memory_latency_cycles,
                                        .other_work = 400,
                                        .other_latency = 2 * memory_latency_cycles}});
  }

 private:
  int pieces_of(int width) const { return (width - 1) / (piece_ * team_size_) + 1; }
  Value column_of(int piece) const { return (shader_.thread % team_size_ + piece * team_size_) * piece_; }

  /// This thread's pieces of a row.
  std::vector<Values> fetch(const Attention::Operand& operand, const Value& row, const Value& exists) const {
    std::vector<Values> pieces;
    for (int piece = 0; piece < pieces_of(parts_.width_of(operand)); ++piece)
      pieces.push_back(parts_.fetch(operand, row, column_of(piece), piece_, exists));
    return pieces;
  }
  Values widen(const Attention::Operand& operand, const std::vector<Values>& pieces) const {
    Values elements;
    for (const Values& words : pieces) elements = joined(std::move(elements), parts_.widen(operand, words, piece_));
    return elements;
  }

  void attend(const Values& query, const Value& first) {
    const auto key_at = [&](int number) { return first + shader_.thread / team_size_ + number * teams_; };
    std::vector<std::vector<Values>> keys;
    std::vector<std::vector<Values>> values;
    for (int i = 0; i < keys_at_once_; ++i) {
      // Keys that the query does not see are never read, so they may hold anything.
      const Value key = min(key_at(i), parts_.keys - 1);
      const Value is_seen = both(key_at(i) < parts_.keys, parts_.shows_any(query_, query_, key, key));
      keys.push_back(fetch(keys_, key, is_seen));
      values.push_back(fetch(values_, key, is_seen));
    }
    Values logits;
    for (int i = 0; i < keys_at_once_; ++i) {
      Value score = shader_.number(0, DType::f32);
      for (std::size_t k = 0; const Value& element : widen(keys_, keys[i]))
        score = multiply_add(query[k++], element, score);
      logits.push_back(parts_.logit(query_, key_at(i), {across_row(score, {team_size_}, sum_of)}));
    }
    rescale_to(std::accumulate(logits.begin(), logits.end(), peak_.get(), larger_of));
    for (int i = 0; i < keys_at_once_; ++i) {
      const Value weight = weight_of(logits[i], peak_.get());
      total_.set(total_.get() + weight);
      for (std::size_t k = 0; const Value& element : widen(values_, values[i])) {
        results_[k].set(multiply_add(weight, element, results_[k].get()));
        ++k;
      }
    }
  }

  void rescale_to(const Value& peak) {
    const Value kept = weight_of(peak_.get(), peak);
    peak_.set(peak);
    for (const Variable& sum : sums()) sum.set(sum.get() * kept);
  }

  Variables sums() const { return joined(results_, {total_}); }
  /// Of a thread's sums and its peak.
  int state_bytes() const { return round_up(4 * (static_cast<int>(results_.size()) + 2), 16); }

  void merge_teams() {
    const RowThreads teams{teams_, team_size_};
    rescale_to(across_row(peak_.get(), teams, larger_of));
    set_all(sums(), across_row(values_of(sums()), teams, sum_of));
  }

  /// In the last workgroup, each team takes the place of one.
  void merge_workgroups() {
    const Partials partials(shader_, Int{team_size_} * state_bytes());
    const Variables state = joined(sums(), {peak_});
    const Value offset = shader_.thread % team_size_ * state_bytes();
    Values words = pack(values_of(state), DType::f32);
    words.resize(state_bytes() / 4, words.back());
    shader_.when(shader_.thread < team_size_, [&] { partials.store(offset, words); });
    partials.leave_unless_last();
    const Value team = shader_.thread / team_size_;
    set_all(state, unpack(partials.load(team, offset, state_bytes()), DType::f32, static_cast<int>(state.size())));
    peak_.set(select(team < shader_.parts, peak_.get(), -HUGE_VAL));
    merge_teams();
  }

  void finish() {
    const int lanes = std::min(gpu::lanes_for(kernel_, value_width_axis), piece_);
    for (int i = 0; i < std::ssize(results_); i += lanes) {
      const Value column = column_of(i / piece_) + i % piece_;
      shader_.when((shader_.thread < team_size_) & (column < parts_.width_of(values_)), [&] {
        Values results = values_of(part(results_, i, i + lanes));
        for (Value& result : results) result = parts_.normalized(result, total_.get());
        parts_.finish(query_, column, results);
      });
    }
  }

  const Kernel& kernel_;
  KernelShader shader_;
  const lir::Vectorized scalar_;
  const Value query_count_;
  const Value query_;
  const AttentionParts parts_;
  const Attention::Operand& keys_;
  const Attention::Operand& values_;
  const int widest_;
  const int piece_;
  const int team_size_;
  const int teams_;
  const int keys_at_once_;
  const Variable peak_;
  const Variable total_;
  const Variables results_;
};

}  // namespace

Schedule schedule_few_queries(const Kernel& kernel, const Settings& settings) {
  return FewQueries(kernel, settings).build();
}

}  // namespace ferrule::vulkan
