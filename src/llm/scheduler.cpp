// What callers ask of the scheduler, and what a step gives them. `planning.cpp` chooses the steps.
#include "llm/scheduler.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/check.hpp"
#include "base/interrupt.hpp"

namespace ferrule::llm {
namespace {

using namespace std::chrono_literals;

constexpr auto poll_interval = 50ms;

void draw_uniform(Sequence& sequence) {
  sequence.uniform = std::ldexp(static_cast<float>(sequence.random() >> 40), -24);
}

std::vector<std::pair<Int, float>> top_logprobs(const Choice& choice, Int count) {
  if (count == 0) return {};
  const std::span logits = choice.logits;
  Tokens ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  count = std::min(count, std::ssize(ids));
  std::ranges::partial_sort(ids, ids.begin() + count, {}, [&](Int id) { return std::pair(-logits[id], id); });
  std::vector<std::pair<Int, float>> top;
  for (const Int id : std::span(ids).first(count))
    top.emplace_back(id, logits[id] - logits[choice.token] + choice.logprob.value_or(NAN));
  return top;
}

}  // namespace

Scheduler::~Scheduler() {
  if (!thread_.joinable()) return;
  {
    const Lock held(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Scheduler::submit(const std::shared_ptr<Job>& job, std::vector<Tokens> prompts) {
  const Sampling& sampling = job->sampling;
  const std::uint64_t seed = sampling.seed ? *sampling.seed : std::random_device()();
  job->prompts.resize(job->unfinished = prompts.size());
  Queue sequences;
  for (Tokens& prompt : prompts) {
    const std::size_t number = sequences.size();
    Sequence& sequence = *sequences.emplace_back(
        std::make_unique<Sequence>(Sequence{.job = job,
                                            .prompt = number,
                                            .prompt_size = std::ssize(prompt),
                                            .penalties = {sampling, engine_->description.repetition.window, prompt},
                                            .random = std::mt19937_64(seed + number * 0x9e3779b97f4a7c15)}));
    sequence.tokens = std::move(prompt);
    draw_uniform(sequence);
    job->statistics.prompt_tokens += sequence.prompt_size;
  }
  const Lock held(mutex_);
  job->number = ++jobs_;
  for (auto& sequence : sequences) {
    if (sampling.max_tokens == 0) {
      finish(*job, sequence->prompt, FinishReason::length);
    } else {
      waiting_.push_back(std::move(sequence));
    }
  }
  changed_.notify_all();
}

std::vector<Token> Scheduler::take_unread(Job& job) {
  if (job.error && job.unread.empty()) std::rethrow_exception(job.error);
  if (job.is_unread()) changed_.notify_all();
  return std::exchange(job.unread, {});
}

std::vector<Token> Scheduler::take(Job& job) {
  const Lock held(mutex_);
  return take_unread(job);
}

std::vector<Token> Scheduler::next(Job& job) {
  Lock held(mutex_);
  const auto can_go_on = [](const Job::Prompt& prompt) {
    return prompt.finish_reason == FinishReason::none && !prompt.mask.empty();
  };
  while (job.unread.empty() && job.unfinished > 0) {
    if (job.sampling.is_constrained && std::ranges::none_of(job.prompts, can_go_on))
      fail<InputError>("a constrained generation needs a mask before each token");
    if (thread_.joinable() || !step(held)) changed_.wait_for(held, poll_interval);
    held.unlock();
    allow_interrupt();
    held.lock();
  }
  return take_unread(job);
}

void Scheduler::allow(Job& job, std::size_t prompt, std::vector<std::uint32_t> mask) {
  const Lock held(mutex_);
  Job::Prompt& status = job.prompts[prompt];
  if (status.finish_reason != FinishReason::none) return;
  if (!status.mask.empty()) fail<InputError>("the next token has its mask already");
  status.mask = std::move(mask);
  changed_.notify_all();
}

void Scheduler::cancel(Job& job, std::optional<std::size_t> prompt) {
  const Lock held(mutex_);
  if (job.unfinished == 0) return;
  if (!prompt) {
    finish_all(job, nullptr);
  } else if (job.prompts[*prompt].finish_reason == FinishReason::none) {
    finish(job, *prompt, FinishReason::cancelled);
  }
  if (!is_stepping_) remove_finished();
  changed_.notify_all();
}

void Scheduler::reset() {
  Lock held(mutex_);
  ++resets_waiting_;
  changed_.wait(held, [&] { return !is_stepping_; });
  --resets_waiting_;
  while (!running_.empty()) preempt(*running_.back());
  engine_->clear();
  changed_.notify_all();
}

Usage Scheduler::usage() {
  const Lock held(mutex_);
  Usage usage = engine_->usage();
  usage.running = std::ssize(running_);
  usage.waiting = std::ssize(waiting_);
  usage.preemptions = preemptions_;
  return usage;
}

void Scheduler::run_in_background() {
  const Lock outer(mutex_);
  if (thread_.joinable()) return;
  thread_ = std::thread([this] {
    for (Lock held(mutex_); !is_stopping_;) {
      try {
        if (!step(held)) changed_.wait_for(held, waiting_.empty() ? Clock::duration(1h) : poll_interval);
      } catch (const std::exception&) {
        for (const auto& sequence : waiting_) finish_all(*sequence->job, std::current_exception());
        remove_finished();
      }
    }
  });
}

std::vector<std::uint64_t> Scheduler::wait_for_news(std::chrono::duration<double> timeout) {
  Lock held(mutex_);
  has_news_.wait_for(held, timeout, [&] { return !news_.empty(); });
  const auto news = std::exchange(news_, {});
  return {news.begin(), news.end()};
}

void Scheduler::announce(const Job& job) {
  if (!thread_.joinable()) return;
  if (news_.empty()) has_news_.notify_all();
  news_.insert(job.number);
}

void Scheduler::finish(Job& job, std::size_t prompt, FinishReason reason) {
  job.prompts[prompt].finish_reason = reason;
  --job.unfinished;
  announce(job);
}

void Scheduler::finish_all(Job& job, const std::exception_ptr& error) {
  if (job.unfinished > 0) job.error = error;
  for (std::size_t prompt = 0; prompt < job.prompts.size() && job.unfinished > 0; ++prompt) {
    if (job.prompts[prompt].finish_reason == FinishReason::none) finish(job, prompt, FinishReason::cancelled);
  }
}

void Scheduler::remove_finished() {
  for (const auto& sequence : running_) {
    if (sequence->is_finished()) engine_->release(*sequence);
  }
  for (Queue* queue : {&running_, &waiting_})
    std::erase_if(*queue, [](const auto& sequence) { return sequence->is_finished(); });
}

void Scheduler::start_again() {
  while (!running_.empty()) preempt(*running_.back());
  engine_->clear();
  engine_->model.reset();
}

bool Scheduler::step(Lock& lock) {
  if (is_stepping_ || resets_waiting_ > 0) return false;
  const auto start = Clock::now();
  std::vector<Work> works = plan();
  if (works.empty()) return false;

  is_stepping_ = true;
  lock.unlock();
  std::exception_ptr error;
  bool is_interrupted = false;
  try {
    engine_->run(works);
  } catch (const Error&) {
    error = std::current_exception();
  } catch (const std::bad_alloc&) {
    error = std::current_exception();
  } catch (...) {
    error = std::current_exception();
    is_interrupted = true;
  }
  lock.lock();
  is_stepping_ = false;
  changed_.notify_all();

  if (!error) record(works, std::chrono::duration<double>(Clock::now() - start).count());
  for (const Work& work : works) {
    if (error && !is_interrupted) finish_all(*work.sequence->job, error);
  }
  if (error) start_again();
  remove_finished();
  if (is_interrupted) std::rethrow_exception(error);
  return true;
}

void Scheduler::record(std::span<Work> step, double seconds) {
  // Numbers that are not finite would spread to whoever has their pages next. A sequence that meets them twice is the
  // cause.
  bool is_poisoned = false;
  for (const Work& work : step) {
    const auto is_finite = [](const Choice& choice) { return std::isfinite(choice.logprob.value_or(0)); };
    if (std::ranges::all_of(work.choices, is_finite)) continue;
    is_poisoned = true;
    Job& job = *work.sequence->job;
    if (std::exchange(work.sequence->has_failed_once, true))
      finish_all(job, std::make_exception_ptr(ModelError("the model's logits are not finite")));
  }
  if (is_poisoned) return start_again();

  std::map<Job*, bool> has_prompt;
  for (Work& work : step) {
    has_prompt[work.sequence->job.get()] |= work.sequence->is_in_prompt();
    record(work);
  }
  for (const auto& [job, is_prefill] : has_prompt)
    (is_prefill ? job->statistics.prefill_seconds : job->statistics.decode_seconds) += seconds;
}

void Scheduler::record(Work& work) {
  Sequence& sequence = *work.sequence;
  Job& job = *sequence.job;
  if (sequence.is_in_prompt())
    job.statistics.computed_prompt_tokens += std::min(work.end(), sequence.prompt_size) - sequence.computed;
  bool accepts_draft = false;
  if (job.logits) {
    auto next = job.logits->values<float>().begin() + sequence.computed * engine_->description.vocabulary;
    for (const Choice& choice : work.choices) next = std::ranges::copy(choice.logits, next).out;
    if (work.count == sequence.pending() && !sequence.is_finished()) finish(job, 0, FinishReason::length);
  } else if (!work.choices.empty() && !sequence.is_finished()) {
    add_token(sequence, work.choices.front());
    // A draft rides along with the last token. If the model then chooses it, the step has given two tokens.
    const bool is_right = work.checks_draft && work.choices.front().token == sequence.draft;
    job.statistics.drafts += work.checks_draft ? 1 : 0;
    job.statistics.accepted_drafts += is_right ? 1 : 0;
    accepts_draft = is_right && !sequence.is_finished();
    if (accepts_draft) add_token(sequence, work.choices.back());
    if (!work.drafts.empty()) sequence.draft = work.drafts[accepts_draft ? 1 : 0];
  }
  engine_->advance(sequence, work.count + (accepts_draft ? 1 : 0));
}

void Scheduler::add_token(Sequence& sequence, const Choice& choice) {
  Job& job = *sequence.job;
  const Sampling& sampling = job.sampling;
  if (std::ranges::count(*sampling.stop_tokens, choice.token) > 0)
    return finish(job, sequence.prompt, FinishReason::stop);
  job.unread.push_back(
      {sequence.prompt, choice.token, choice.logprob.value_or(NAN), top_logprobs(choice, sampling.top_logprobs)});
  ++job.statistics.generated_tokens;
  announce(job);
  sequence.tokens.push_back(choice.token);
  sequence.penalties.add_generated(choice.token);
  sequence.has_failed_once = false;
  draw_uniform(sequence);
  if (sampling.is_constrained) sequence.status() = {};
  const Int length = std::ssize(sequence.tokens);
  if (length - sequence.prompt_size == sampling.max_tokens || length > capacity_.context)
    finish(job, sequence.prompt, FinishReason::length);
}

}  // namespace ferrule::llm
