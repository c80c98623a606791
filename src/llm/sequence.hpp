// What the scheduler and the engines know about a generation, and about each of its sequences.
#pragma once

#include <exception>
#include <random>
#include <set>

#include "llm/capacity.hpp"
#include "llm/penalties.hpp"

namespace ferrule::llm {

using Clock = std::chrono::steady_clock;

/// One call of `generate` or `logits`.
struct Job {
  struct Prompt {
    FinishReason finish_reason = FinishReason::none;
    std::vector<std::uint32_t> mask;  ///< Empty until its next token has one.
    Clock::time_point asked_for_mask = Clock::now();
  };

  std::uint64_t number = 0;
  Sampling sampling;             ///< With its stop tokens and its repetition penalty filled in.
  std::optional<Tensor> logits;  ///< If they are what it is for.
  std::vector<Prompt> prompts;
  std::size_t unfinished = 0;
  std::vector<Token> unread;
  Statistics statistics;
  std::exception_ptr error;

  /// A reader that has gone, or is slow, should not keep the model busy.
  bool is_unread() const {
    constexpr std::size_t most_for_each_prompt = 64;
    return unread.size() >= most_for_each_prompt * prompts.size();
  }
};

struct Prefix;

/// The part of the caches that a running sequence has.
struct Lease {
  /// By position. Those that have left the window are null.
  std::array<Ints, page_pools.size()> pages;
  /// The pages that its last ones must be copied from, before its first step.
  std::array<Int, page_pools.size()> sources{};
  Int state = null_slot;
  bool shares_state = true;  ///< It may then not be overwritten.
  Ints next_states;          ///< After each row of the step, or after its segment.
  std::set<Int> snapshots;   ///< The positions at which its state is worth keeping.
  Prefix* prefix = nullptr;  ///< Its whole pages that others can find, ...
  Int published = 0;         ///< ...and how many they are.
  bool is_long = false;
};

struct Sequence {
  std::shared_ptr<Job> job;
  std::size_t prompt = 0;
  /// The prompt, and what has been generated.
  Tokens tokens;
  Int prompt_size = 0;
  Int computed = 0;  ///< How many of them the caches hold.
  Penalties penalties;
  /// Each sequence has its own stream, so that its tokens do not depend on its neighbours.
  std::mt19937_64 random;
  float uniform = 0;  ///< For its next token, however often that is computed.
  Int draft = 0;
  bool has_failed_once = false;
  Lease lease;

  Int pending() const { return std::ssize(tokens) - computed; }
  bool is_in_prompt() const { return computed < prompt_size; }
  const Sampling& sampling() const { return job->sampling; }
  Job::Prompt& status() const { return job->prompts[prompt]; }
  bool is_finished() const { return status().finish_reason != FinishReason::none; }
  bool lacks_mask() const { return sampling().is_constrained && status().mask.empty(); }
  bool can_run() const { return !lacks_mask() && !job->is_unread(); }
};

}  // namespace ferrule::llm
