#include "llm/batch.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/check.hpp"

namespace ferrule::llm {

Batch::Batch(std::shared_ptr<Engine> engine, std::vector<Tokens> prompts, const Sampling& sampling)
    : engine_(std::move(engine)),
      prompts_(std::move(prompts)),
      sampling_(sampling),
      seed_(sampling.seed ? *sampling.seed : std::random_device()()) {
  if (sampling.max_tokens < 0) fail<InputError>("max_tokens is {}, and cannot be negative", sampling.max_tokens);
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0)
    fail<InputError>("temperature is {}, and must be 0 or more", sampling.temperature);
  if (sampling.top_k < 0) fail<InputError>("top_k is {}, and cannot be negative", sampling.top_k);
  if (!(sampling.top_p > 0 && sampling.top_p <= 1))
    fail<InputError>("top_p is {}, and must be above 0 and at most 1", sampling.top_p);
  for (const Tokens& prompt : prompts_) engine_->check(prompt);
  if (sampling.max_tokens == 0) started_ = prompts_.size();
  const std::scoped_lock lock(engine_->mutex);
  job_ = ++engine_->job;
}

std::vector<Token> Batch::next() {
  const std::scoped_lock lock(engine_->mutex);
  while (fresh_.empty()) {
    const Int active = std::ranges::count(wave_, false, &Sequence::is_done);
    if (active == 0 && started_ == prompts_.size()) break;
    if (job_ != engine_->job) fail<InputError>("this generation is over, since its model has been given other work");
    const auto start = std::chrono::steady_clock::now();
    if (active == 0) {
      start_wave();
    } else if (active == 1) {
      decode_alone(std::ranges::find(wave_, false, &Sequence::is_done) - wave_.begin());
    } else {
      decode_together();
    }
    double& seconds = active == 0 ? statistics.prefill_seconds : statistics.decode_seconds;
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return std::exchange(fresh_, {});
}

void Batch::start_wave() {
  const Int count = std::min<Int>(engine_->capacity.sequences, static_cast<Int>(prompts_.size() - started_));
  const std::span prompts = std::span(prompts_).subspan(started_, count);
  // A prompt's last token is always run, since its logits are not kept.
  const auto but_last = [](const Tokens& prompt) { return std::span(prompt).first(prompt.size() - 1); };
  std::span shared = but_last(prompts.front());
  for (const Tokens& prompt : prompts) shared = {shared.begin(), std::ranges::mismatch(shared, but_last(prompt)).in1};

  Ints kept;
  for (Int slot = 0; slot < count; ++slot) kept.push_back(engine_->reusable(slot, but_last(prompts[slot])));
  const auto [least, most] = std::ranges::minmax(kept);
  const bool shares_prefix = count > 1 && least < std::ssize(shared);
  // A recurrent state cannot be cut short, so caches that hold different amounts all start again.
  const Int reusable_by_all = engine_->is_recurrent && least != most ? 0 : least;
  for (Int slot = 0; slot < count; ++slot) engine_->rewind(slot, shares_prefix ? reusable_by_all : kept[slot]);
  if (shares_prefix) prefill(0, count, shared, nullptr);

  wave_.clear();
  for (Int slot = 0; slot < count; ++slot) {
    // Each prompt has its own stream, so that its tokens do not depend on its neighbours.
    Sequence& sequence = wave_.emplace_back(Sequence{started_, std::mt19937_64(seed_ + started_ * 0x9e3779b97f4a7c15)});
    ++started_;
    statistics.prompt_tokens += std::ssize(prompts[slot]);
    const Answer answer = prefill(slot, 1, prompts[slot], &sequence);
    if (!answer.drafts.empty()) sequence.draft = answer.drafts.front();
    take(slot, answer.chosen.front());
  }
}

Answer Batch::prefill(Int slot, Int copies, std::span<const Int> tokens, Sequence* sequence) {
  for (tokens = tokens.subspan(engine_->held_by(slot).size());;) {
    const std::span chunk = tokens.first(std::min<Int>(std::ssize(tokens), engine_->capacity.chunk));
    tokens = tokens.subspan(chunk.size());
    statistics.computed_prompt_tokens += std::ssize(chunk);
    const bool chooses = tokens.empty() && sequence != nullptr;
    Request request{.rows = {Tokens(chunk.begin(), chunk.end())},
                    .first = slot,
                    .copies = copies,
                    .wanted = chooses ? 1 : 0,
                    .next_token = tokens.empty() ? -1 : tokens.front()};
    if (chooses) add_sampling(request, *sequence);
    Answer answer = engine_->run(request);
    if (tokens.empty()) return answer;
  }
}

// Every cache gets a row, so that one compiled case serves. What the idle ones are given is taken back.
void Batch::decode_together() {
  const auto is_idle = [&](Int slot) { return slot >= std::ssize(wave_) || wave_[slot].is_done; };
  const auto forget_last = [&](Int slot) {
    engine_->rewind(slot, engine_->is_recurrent ? 0 : std::ssize(engine_->held_by(slot)) - 1);
  };
  Request request;
  for (Int slot = 0; slot < engine_->capacity.sequences; ++slot) {
    if (std::ssize(engine_->held_by(slot)) == engine_->capacity.context) forget_last(slot);
    Sequence none{};
    Sequence& sequence = is_idle(slot) ? none : wave_[slot];
    request.rows.push_back({sequence.pending});
    add_sampling(request, sequence);
  }
  const Answer answer = engine_->run(request);
  for (Int slot = 0; slot < engine_->capacity.sequences; ++slot)
    is_idle(slot) ? forget_last(slot) : take(slot, answer.chosen[slot]);
}

// A draft rides along with the last token. If the model then chooses it, the step has given two tokens.
void Batch::decode_alone(Int slot) {
  Sequence& sequence = wave_[slot];
  const Int held = std::ssize(engine_->held_by(slot));
  Request request{.rows = {{sequence.pending}}, .first = slot};
  add_sampling(request, sequence);
  if (!engine_->capacity.speculates || sampling_.temperature > 0 || held + 2 > engine_->capacity.context)
    return take(slot, engine_->run(request).chosen.front());

  request.rows.front().push_back(sequence.draft);
  request.wanted = 2;
  const Answer answer = engine_->run(request);
  const bool is_accepted = answer.chosen[0] == sequence.draft;
  ++statistics.drafts;
  statistics.accepted_drafts += is_accepted ? 1 : 0;
  sequence.draft = answer.drafts[is_accepted ? 1 : 0];
  take(slot, answer.chosen[0]);
  if (is_accepted && !sequence.is_done) {
    take(slot, answer.chosen[1]);
  } else {
    engine_->rewind(slot, held + 1);
  }
}

void Batch::add_sampling(Request& request, Sequence& sequence) const {
  if (sampling_.temperature == 0) return;
  const Int top_k = sampling_.top_k == 0 ? engine_->vocabulary : std::min(sampling_.top_k, engine_->vocabulary);
  const float uniform = std::ldexp(static_cast<float>(sequence.random() >> 40), -24);
  request.sampling.push_back({static_cast<float>(std::clamp(sampling_.temperature, 1e-20, 1e20)),
                              static_cast<float>(top_k), static_cast<float>(sampling_.top_p), uniform});
}

void Batch::take(Int slot, Int token) {
  Sequence& sequence = wave_[slot];
  sequence.is_done =
      std::ranges::count(sampling_.stop_tokens ? *sampling_.stop_tokens : engine_->stop_tokens, token) > 0;
  if (sequence.is_done) return;
  fresh_.push_back({sequence.prompt, token});
  ++statistics.generated_tokens;
  sequence.pending = token;
  sequence.is_done = ++sequence.generated == sampling_.max_tokens ||
                     std::ssize(prompts_[sequence.prompt]) + sequence.generated > engine_->capacity.context;
}

}  // namespace ferrule::llm
