#include "llm/step_inputs.hpp"

#include <algorithm>

#include "base/memory.hpp"
#include "llm/sampler.hpp"

namespace ferrule::llm {
namespace {

template <class T>
Tensor tensor_of(const std::vector<T>& values, DType dtype, const Ints& shape) {
  const Tensor tensor(dtype, shape);
  std::ranges::copy(values, static_cast<T*>(tensor.data()));
  return tensor;
}

bool shows_logits(const Work& work) { return work.sequence->job->logits || work.sequence->sampling().top_logprobs > 0; }

class StepWriter {
 public:
  StepWriter(const Description& description, const PageCache& cache) : description_(description), cache_(cache) {}

  StepInputs write(std::span<Work> step) {
    std::vector<Work*> in_segments;
    for (Work& work : step) {
      if (goes_in_rows(description_, *work.sequence)) {
        add_rows(work);
      } else {
        in_segments.push_back(&work);
      }
    }
    sizes_.rows = padded(token_count(), 1);
    pad_tokens(sizes_.rows);
    const Int length = segment_length(in_segments);
    for (Work* work : in_segments) add_segments(*work, length);
    sizes_.segments = padded(std::ssize(segments_) / segment_fields, 1);
    while (std::ssize(segments_) < sizes_.segments * segment_fields)
      segments_.insert(segments_.end(), {0, 1, null_slot, trash_slot});
    if (!in_segments.empty() && description_.pads_sizes) pad_tokens(padded(token_count(), page_size));
    sizes_.others = token_count() - sizes_.rows;
    sizes_.segment_units = in_segments.empty() ? 0 : length / segment_unit - 1;

    list_wanted(step);
    if (description_.capacity.speculates && step.size() == 1 && (step.front().checks_draft || !in_segments.empty()) &&
        !step.front().sequence->job->logits)
      sizes_.drafted = step.front().wanted();
    return {tensors({}), std::move(owners_)};
  }

  std::vector<Tensor> tensors(const Ints& copies) {
    std::vector<Tensor> sampler = sampler_tensors();
    std::vector<Tensor> all{i64_tensor(tokens_, {token_count(), token_fields}),
                            i64_tensor(segments_, {sizes_.segments, segment_fields}),
                            i64_tensor(sizes_.all(), {std::ssize(sizes_.all())})};
    for (const Pool pool : page_pools) {
      if (description_.capacity.slots[pool] == 0) continue;
      all.push_back(page_table(rows_, sizes_.rows, pool));
      all.push_back(page_table(pieces_, sizes_.segments, pool));
    }
    constexpr Int pools = page_pools.size();
    all.push_back(i64_tensor(copies, {std::ssize(copies) / pools / 2, pools, 2}));
    all.push_back(i64_tensor(wanted_, {sizes_.wanted}));
    all.insert(all.end(), sampler.begin(), sampler.end());
    return all;
  }

 private:
  /// The positions of a sequence that attend together.
  struct Piece {
    const Sequence* sequence;
    Int start;
    Int end;
  };

  Int padded(Int size, Int unit) const { return description_.padded(size, unit); }
  Int token_count() const { return std::ssize(tokens_) / token_fields; }

  std::span<Int> add_token(const Work& work, Int position, Int piece_start) {
    const Sequence& sequence = *work.sequence;
    const Lease& lease = sequence.lease;
    const auto token_at = [&](Int at) {
      return at < std::ssize(sequence.tokens) ? sequence.tokens[at] : sequence.draft;
    };
    const auto slot_in = [&](Pool pool) {
      return lease.pages[pool].empty() ? 0 : lease.pages[pool][position / page_size] * page_size + position % page_size;
    };
    first_tokens_.try_emplace(&work, token_count());
    tokens_.resize(tokens_.size() + token_fields);
    const std::span fields = std::span(tokens_).last(token_fields);
    fields[token_id] = token_at(position);
    fields[token_position] = position;
    fields[token_slot] = slot_in(full_pool);
    fields[token_window_slot] = slot_in(window_pool);
    fields[token_window_position] = position - cache_.first_page(window_pool, piece_start) * page_size;
    fields[token_is_long] = lease.is_long ? 1 : 0;
    fields[token_following] = token_at(position + 1);
    return fields;
  }

  void pad_tokens(Int count) {
    std::array<Int, token_fields> fields{};
    fields[token_slot] = fields[token_window_slot] = trash_slot * page_size;
    fields[token_state_to] = trash_slot;
    while (token_count() < count) tokens_.insert(tokens_.end(), fields.begin(), fields.end());
  }

  void add_rows(const Work& work) {
    const Sequence& sequence = *work.sequence;
    for (Int i = 0; i < work.count + (work.checks_draft ? 1 : 0); ++i) {
      const Int position = sequence.computed + i;
      const std::span fields = add_token(work, position, position);
      rows_.push_back({&sequence, position, position + 1});
      if (!description_.is_recurrent) continue;
      fields[token_state_from] = sequence.lease.state;
      fields[token_state_to] = sequence.lease.next_states[i];
    }
  }

  /// Long segments are padded more, and each segment has its keys gathered.
  Int segment_length(const std::vector<Work*>& works) const {
    if (description_.is_recurrent) return page_size;
    const Int gathering = description_.pads_sizes ? 128 : 16;
    std::pair<Int, Int> best{std::numeric_limits<Int>::max(), 0};
    for (Int length = description_.pads_sizes ? page_size : segment_unit; length <= description_.capacity.chunk;
         length += description_.pads_sizes ? length : segment_unit) {
      Int count = 0;
      for (const Work* work : works) count += ceil_div<Int>(work->count, length);
      best = std::min(best, {padded(count, 1) * (length + gathering), length});
    }
    return best.second;
  }

  void add_segments(const Work& work, Int length) {
    const Sequence& sequence = *work.sequence;
    const Lease& lease = sequence.lease;
    for (Int start = sequence.computed; start < work.end(); start += length) {
      const Int end = std::min(start + length, work.end());
      segments_.insert(segments_.end(), {token_count(), end - start, lease.state,
                                         lease.next_states.empty() ? trash_slot : lease.next_states.front()});
      for (Int position = start; position < end; ++position)
        add_token(work, position, start)[token_place] = std::ssize(pieces_) * length + position - start;
      pieces_.push_back({&sequence, start, end});
    }
  }

  Tensor page_table(const std::vector<Piece>& pieces, Int count, Pool pool) const {
    const auto pages_of = [&](const Piece& piece) {
      const auto pages = piece.sequence->lease.pages[pool].begin();
      return std::span(pages + cache_.first_page(pool, piece.start), pages + pages_for(piece.end));
    };
    Int widest = 0;
    for (const Piece& piece : pieces) widest = std::max(widest, std::ssize(pages_of(piece)));
    const Int skipped = description_.has_sinks ? 1 : 0;
    const Int width = std::max<Int>(skipped + description_.padded(widest, &pieces == &rows_ ? 4 : 1, 4), 1);
    Ints table(count * width, null_slot);
    for (std::size_t i = 0; i < pieces.size(); ++i)
      std::ranges::copy(pages_of(pieces[i]), table.begin() + static_cast<Int>(i) * width + skipped);
    return i64_tensor(table, {count, width});
  }

  /// Those whose logits are shown come first.
  void list_wanted(std::span<Work> step) {
    for (const bool is_shown : {true, false}) {
      for (Work& work : step) {
        const Int end = first_tokens_.at(&work) + work.count + (work.checks_draft ? 1 : 0);
        for (Int token = end - work.wanted(); token < end && shows_logits(work) == is_shown; ++token) {
          tokens_[token * token_fields + token_following] = -1 - std::ssize(wanted_);
          wanted_.push_back(token);
          owners_.push_back(&work);
        }
      }
      if (is_shown) sizes_.shown = padded(std::ssize(wanted_), 1);
    }
    sizes_.wanted = padded(std::ssize(wanted_), 1);
    wanted_.resize(sizes_.wanted, 0);
  }

  std::vector<Tensor> sampler_tensors() {
    const Int vocabulary = description_.vocabulary;
    const Int words = mask_words(vocabulary);
    Ints adjusted;
    std::vector<float> adjustments;
    std::vector<std::uint32_t> masks;
    std::vector<float> settings;
    for (Int row = 0; row < std::ssize(owners_); ++row) {
      const Sequence& sequence = *owners_[row]->sequence;
      const Sampling& sampling = sequence.sampling();
      if (owners_[row]->checks_draft && row == 1) {
        Penalties after_draft = sequence.penalties;
        after_draft.add_generated(sequence.draft);
        after_draft.append_to(adjusted, adjustments, row * vocabulary);
      } else {
        sequence.penalties.append_to(adjusted, adjustments, row * vocabulary);
      }
      if (sampling.is_constrained) {
        masks.resize(sizes_.wanted * words, ~0U);
        std::copy_n(sequence.status().mask.begin(), words, masks.begin() + row * words);
      }
      if (sampling.temperature == 0) continue;
      settings.resize(sizes_.wanted * sampling_fields);
      const Int top_k = sampling.top_k == 0 ? vocabulary : std::min(sampling.top_k, vocabulary);
      const std::array<double, sampling_fields> fields{std::clamp(sampling.temperature, 1e-20, 1e20),
                                                       static_cast<double>(top_k), sampling.top_p, sampling.min_p,
                                                       sequence.uniform};
      std::ranges::transform(fields, settings.begin() + row * sampling_fields,
                             [](double x) { return static_cast<float>(x); });
      if (top_k < vocabulary) sizes_.cuts_top_k = 1;
      if (sampling.top_p < 1) sizes_.cuts_top_p = 1;
    }
    // Writing the same value twice does no harm.
    for (const Int count = description_.padded(std::ssize(adjusted), 1024, 1); std::ssize(adjusted) < count;) {
      adjusted.push_back(adjusted.front());
      adjustments.insert(adjustments.end(), {adjustments[0], adjustments[1]});
    }
    sizes_.steers = adjusted.empty() && masks.empty() && settings.empty() ? 0 : 1;
    return {i64_tensor(adjusted, {std::ssize(adjusted)}), tensor_of(adjustments, DType::f32, {std::ssize(adjusted), 2}),
            tensor_of(masks, DType::i32, {masks.empty() ? 0 : 1, sizes_.wanted, words}),
            tensor_of(settings, DType::f32, {settings.empty() ? 0 : 1, sizes_.wanted, sampling_fields})};
  }

  const Description& description_;
  const PageCache& cache_;
  StepSizes<Int> sizes_{};
  Ints tokens_;
  Ints segments_;
  Ints wanted_;
  std::vector<Work*> owners_;
  std::vector<Piece> rows_;
  std::vector<Piece> pieces_;  ///< Of the segments.
  std::unordered_map<const Work*, Int> first_tokens_;
};

}  // namespace

bool goes_in_rows(const Description& description, const Sequence& sequence) {
  return description.pads_sizes ? sequence.pending() == 1 : !sequence.is_in_prompt();
}

StepInputs inputs_for(const Description& description, const PageCache& cache, std::span<Work> step) {
  return StepWriter(description, cache).write(step);
}

std::vector<Tensor> copies_for(const Description& description, const PageCache& cache, std::span<Work> step) {
  Ints copies;
  for (const Work& work : step) {
    const Lease& lease = work.sequence->lease;
    if (lease.sources[full_pool] == null_slot) continue;
    for (const Pool pool : page_pools)
      copies.insert(copies.end(),
                    {lease.sources[pool], lease.pages[pool].empty() ? trash_slot : lease.pages[pool][lease.published]});
  }
  return copies.empty() ? std::vector<Tensor>() : StepWriter(description, cache).tensors(copies);
}

}  // namespace ferrule::llm
