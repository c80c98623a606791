// Continuous batching: decides, for each step, which sequences run and with how many tokens.
//
// Sequences that generate come first, with a token each, and prompts fill the rest of the step. One that needs a page
// when there is none takes those of the youngest, which waits and is computed again.
//
// There is no thread unless one is asked for. Whoever waits for tokens runs the model for everybody, one at a time.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "llm/engine.hpp"

namespace ferrule::llm {

/// The methods are those of `Generation` and `LanguageModel`. The lock is never held while the model runs.
class Scheduler {
 public:
  explicit Scheduler(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}
  ~Scheduler();
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  const Engine& engine() const { return *engine_; }

  void submit(const std::shared_ptr<Job>& job, std::vector<Tokens> prompts);
  std::vector<Token> next(Job& job);
  std::vector<Token> take(Job& job);
  void allow(Job& job, std::size_t prompt, std::vector<std::uint32_t> mask);
  void cancel(Job& job, std::optional<std::size_t> prompt = std::nullopt);
  /// For reading a job.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  void reset();
  Usage usage();
  void run_in_background();
  std::vector<std::uint64_t> wait_for_news(std::chrono::duration<double> timeout);

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Queue = std::deque<std::unique_ptr<Sequence>>;

  std::vector<Token> take_unread(Job& job);
  /// False if nothing can run now.
  bool step(Lock& lock);
  bool is_stalled(const Sequence& sequence) const;
  void admit_waiting();
  std::vector<Work> plan();
  bool find_room(Work& work, const std::vector<Work>& step);
  void preempt(Sequence& sequence);
  /// For when the caches cannot be trusted.
  void start_again();
  void record(std::span<Work> step, double seconds);
  void record(Work& work);
  void add_token(Sequence& sequence, const Choice& choice);
  void finish(Job& job, std::size_t prompt, FinishReason reason);
  void finish_all(Job& job, const std::exception_ptr& error);
  void remove_finished();
  void announce(const Job& job);

  const std::unique_ptr<Engine> engine_;
  const Capacity& capacity_ = engine_->description.capacity;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable has_news_;
  Queue waiting_;
  Queue running_;  ///< The oldest first.
  bool is_stepping_ = false;
  bool is_stopping_ = false;
  Int resets_waiting_ = 0;
  std::uint64_t jobs_ = 0;
  Int preemptions_ = 0;
  std::set<std::uint64_t> news_;
  std::thread thread_;
};

}  // namespace ferrule::llm
