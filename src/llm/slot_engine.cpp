// Runs a decoder of version 1, which release 0.1.0 saved. Each sequence has one of its caches, and rows have one
// length.
//
//   in   tokens     i64[batch, length]
//        starts     i64[batch]               the position of each row's first token
//        sizes      i64[5]                   the first cache, 1, the positions to attend to, wanted and shown
//        sampling   f32[0 or 1, batch, 4]    temperature, top-k, top-p and a random number
//        banks      i64[batch]               with recurrent layers: 1 forgets the last token of a step of two
//        following  i64[batch, length]       with a prediction head: the token after each, or -1 for the likeliest
//   out  likeliest  i64[batch, wanted]       after each of the last `wanted` tokens
//        drawn      i64[0 or 1, batch]
//        logits     f32[batch, shown, vocabulary]
//        drafts     i64[batch, wanted]       with a prediction head
#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "base/memory.hpp"
#include "llm/engine.hpp"

namespace ferrule::llm {
namespace {

class SlotEngine : public Engine {
 public:
  using Engine::Engine;

  void check(const Sampling& sampling) const override {
    for (const auto& [name, is_set] : {std::pair("min_p", sampling.min_p != 0),
                                       {"repetition_penalty", sampling.repetition_penalty != 1},
                                       {"presence_penalty", sampling.presence_penalty != 0},
                                       {"frequency_penalty", sampling.frequency_penalty != 0},
                                       {"logit_bias", !sampling.logit_bias.empty()},
                                       {"top_logprobs", sampling.top_logprobs != 0},
                                       {"constraints", sampling.is_constrained}}) {
      if (is_set)
        fail<InputError>(
            "this artifact was saved by Ferrule 0.1.0, which compiled no {} into it. Save it again from the model's "
            "files",
            name);
    }
  }

  Admission admit(Sequence& sequence, std::span<Sequence* const> /*others*/) override {
    const auto reusable = [&](const Cache& cache) -> Int {
      const Int common =
          std::ranges::mismatch(cache.tokens, std::span(sequence.tokens).first(sequence.tokens.size() - 1)).in1 -
          cache.tokens.begin();
      if (cache.is_leased) return -1;
      return sequence.job->logits || (description.is_recurrent && common < std::ssize(cache.tokens)) ? 0 : common;
    };
    const auto best = std::ranges::max_element(caches_, {}, reusable);
    sequence.lease.state = best - caches_.begin();
    sequence.computed = reusable(*best);
    best->tokens.resize(sequence.computed);
    best->is_leased = true;
    return Admission::admitted;
  }

  bool reserve(Work& /*work*/) override { return true; }

  // Single tokens in neighbouring caches make one batch.
  void run(std::span<Work> step) override {
    std::vector<Work*> sorted;
    for (Work& work : step) sorted.push_back(&work);
    std::ranges::sort(sorted, {}, [](const Work* work) { return work->sequence->lease.state; });
    const auto kind_of = [](const Work* work) {
      return std::tuple(work->count, work->wanted(), work->sequence->sampling().temperature > 0);
    };
    const auto stay_apart = [&](const Work* a, const Work* b) {
      return a->count > 1 || kind_of(a) != kind_of(b) || a->sequence->job->logits || b->sequence->job->logits ||
             a->sequence->lease.state + 1 != b->sequence->lease.state;
    };
    logits_.clear();
    for (auto first = sorted.begin(); first != sorted.end();) {
      const auto last = std::min(std::adjacent_find(first, sorted.end(), stay_apart), sorted.end() - 1);
      run_batch({first, last + 1});
      first = last + 1;
    }
  }

  void advance(Sequence& sequence, Int count) override {
    Cache& cache = caches_[sequence.lease.state];
    const auto first = sequence.tokens.begin() + sequence.computed;
    cache.tokens.insert(cache.tokens.end(), first, first + count);
    cache.bank = count < cache.last_length ? 1 : 0;
    sequence.computed += count;
  }

  void release(Sequence& sequence) override {
    caches_[sequence.lease.state].is_leased = false;
    sequence.computed = 0;
  }

  void clear() override { std::ranges::fill(caches_, Cache{}); }
  Usage usage() const override {
    return {.pages = std::ssize(caches_), .used_pages = std::ranges::count(caches_, true, &Cache::is_leased)};
  }

 private:
  struct Cache {
    Tokens tokens;
    Int bank = 0;
    Int last_length = 0;
    bool is_leased = false;
  };

  std::vector<Tensor> inputs_for(std::span<Work* const> works) {
    const Work& first = *works.front();
    const Int batch = std::ssize(works);
    const Int length = first.count + (first.checks_draft ? 1 : 0);
    Tokens tokens;
    Tokens following;
    Ints starts;
    Ints banks;
    const bool draws = first.sequence->sampling().temperature > 0 && first.wanted() > 0;
    const Tensor settings(DType::f32, {draws ? 1 : 0, batch, 4});
    for (auto setting = settings.values<float>().begin(); const Work* work : works) {
      const Sequence& sequence = *work->sequence;
      const Sampling& sampling = sequence.sampling();
      const auto token_at = [&](Int at) {
        return at < std::ssize(sequence.tokens) ? sequence.tokens[at] : sequence.draft;
      };
      for (Int i = 0; i < length; ++i) {
        tokens.push_back(token_at(sequence.computed + i));
        following.push_back(i < length - work->wanted() ? token_at(sequence.computed + i + 1) : -1);
      }
      starts.push_back(sequence.computed);
      banks.push_back(caches_[sequence.lease.state].bank);
      caches_[sequence.lease.state].last_length = length;
      const Int top_k = sampling.top_k == 0 ? description.vocabulary : std::min(sampling.top_k, description.vocabulary);
      const std::array<double, 4> fields{std::clamp(sampling.temperature, 1e-20, 1e20), static_cast<double>(top_k),
                                         sampling.top_p, sequence.uniform};
      if (draws) setting = std::ranges::transform(fields, setting, [](double x) { return static_cast<float>(x); }).out;
    }
    const Int step = description.span_step;
    const Int span = std::min(round_up(std::ranges::max(starts) + length, step), description.capacity.context);
    const Ints sizes{first.sequence->lease.state, 1, span, first.wanted(),
                     first.sequence->job->logits ? first.wanted() : 0};
    std::vector<Tensor> inputs{i64_tensor(tokens, {batch, length}), i64_tensor(starts, {batch}),
                               i64_tensor(sizes, {std::ssize(sizes)}), settings};
    if (description.is_recurrent) inputs.push_back(i64_tensor(banks, {batch}));
    if (description.capacity.speculates) inputs.push_back(i64_tensor(following, {batch, length}));
    return inputs;
  }

  void run_batch(std::span<Work* const> works) {
    const std::vector<Tensor> outputs = model.run(inputs_for(works));
    const std::span<const float> logits = logits_.emplace_back(outputs[2]).values<float>();
    const Int vocabulary = description.vocabulary;
    for (Int row = 0; Work * work : works) {
      for (Int i = 0; i < work->wanted(); ++i, ++row) {
        const Int token = outputs[outputs[1].size() > 0 ? 1 : 0].values<Int>()[row];
        if (token >= vocabulary && logits.empty()) fail("the model's logits are not finite");
        work->choices.push_back(
            {token, std::nullopt, logits.empty() ? logits : logits.subspan(row * vocabulary, vocabulary)});
        if (description.capacity.speculates) work->drafts.push_back(outputs[3].values<Int>()[row]);
      }
    }
  }

  std::vector<Cache> caches_{static_cast<std::size_t>(description.capacity.sequences)};
  std::vector<Tensor> logits_;
};

}  // namespace

std::unique_ptr<Engine> make_slot_engine(Model model, Description description) {
  return std::make_unique<SlotEngine>(std::move(model), std::move(description));
}

}  // namespace ferrule::llm
