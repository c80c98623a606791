// Which sequences the scheduler lets in, puts off and runs next.
#include <algorithm>

#include "llm/scheduler.hpp"

namespace ferrule::llm {
namespace {

// How long a sequence may wait for its mask before others can have its place, if the model has its own thread.
constexpr std::chrono::seconds mask_patience{1};
// The keys of every prompt in a step are gathered, each as far as the longest goes. This many chunks are allowed.
constexpr Int most_gathered_chunks = 16;

}  // namespace

/// Whether it waits for its caller, and others may have its place.
bool Scheduler::is_stalled(const Sequence& sequence) const {
  if (sequence.job->is_unread()) return true;
  return sequence.lacks_mask() &&
         (!thread_.joinable() || Clock::now() - sequence.status().asked_for_mask > mask_patience);
}

void Scheduler::preempt(Sequence& sequence) {
  engine_->release(sequence);
  const auto place = std::ranges::find(running_, &sequence, &std::unique_ptr<Sequence>::get);
  waiting_.push_front(std::move(*place));
  running_.erase(place);
}

// Prompts are let in only as there is time for them, so that they hold no pages while they wait.
void Scheduler::admit_waiting() {
  std::vector<Sequence*> active;
  std::vector<Sequence*> stalled;
  Int backlog = 0;
  for (const auto& sequence : running_) {
    (is_stalled(*sequence) ? stalled : active).push_back(sequence.get());
    if (sequence->can_run() && sequence->pending() > 1)
      backlog += engine_->description.is_recurrent ? page_size : sequence->pending();
  }
  Int passed_over = 0;
  for (std::size_t next = 0;
       next < waiting_.size() && backlog < capacity_.chunk && passed_over < capacity_.sequences;) {
    Sequence& sequence = *waiting_[next];
    if (!sequence.can_run()) {
      ++next;
      continue;
    }
    const Admission admission =
        std::ssize(running_) < capacity_.sequences ? engine_->admit(sequence, active) : Admission::no_room;
    if (admission == Admission::admitted) {
      active.push_back(running_.emplace_back(std::move(waiting_[next])).get());
      waiting_.erase(waiting_.begin() + static_cast<Int>(next));
      backlog += engine_->description.is_recurrent ? std::min(sequence.pending(), page_size) : sequence.pending();
      continue;
    }
    if (admission == Admission::no_room && stalled.empty()) return;
    if (admission == Admission::no_room) {
      preempt(*stalled.back());
      stalled.pop_back();
      ++preemptions_;
    } else {
      ++passed_over;
    }
    ++next;
  }
}

bool Scheduler::find_room(Work& work, const std::vector<Work>& step) {
  const Int count = work.count;
  while (!engine_->reserve(work)) {
    work.count = count;
    if (std::exchange(work.checks_draft, false)) continue;
    auto victim =
        std::find_if(running_.rbegin(), running_.rend(), [&](const auto& other) { return is_stalled(*other); });
    if (victim == running_.rend()) {
      const auto is_idle = [&](const auto& other) {
        return std::ranges::count(step, other.get(), &Work::sequence) == 0;
      };
      victim = std::find_if(running_.rbegin(), running_.rend(), is_idle);
    }
    if (victim->get() == work.sequence) return false;
    preempt(**victim);
    ++preemptions_;
  }
  return true;
}

std::vector<Work> Scheduler::plan() {
  for (Int i = std::ssize(running_) - 1; i >= 0; --i) {
    if (!engine_->is_current(*running_[i])) preempt(*running_[i]);
  }
  admit_waiting();
  std::vector<Sequence*> ready;
  for (const auto& sequence : running_) {
    if (sequence->can_run()) ready.push_back(sequence.get());
  }
  std::ranges::stable_partition(ready, [](const Sequence* sequence) { return sequence->pending() == 1; });

  std::vector<Work> step;
  const Int preemptions = preemptions_;
  Int tokens = 0;
  Int prompts = 0;
  Int longest = 0;
  for (Sequence* sequence : ready) {
    if (preemptions_ != preemptions && std::ranges::count(running_, sequence, &std::unique_ptr<Sequence>::get) == 0)
      continue;
    const bool is_prompt = sequence->pending() > 1;
    if (is_prompt && prompts == 0) tokens = engine_->description.padded(tokens);
    // However many sequences generate, prompts get a share of the step.
    const Int room =
        is_prompt && prompts == 0 ? std::max(capacity_.chunk - tokens, capacity_.chunk / 2) : capacity_.chunk - tokens;
    Work work{.sequence = sequence, .count = is_prompt ? std::min(sequence->pending(), room) : 1};
    if (is_prompt) {
      longest = std::max(longest, work.end());
      // A recurrent layer's sums depend on where its segments start, which must not depend on the other sequences.
      const bool is_cut_short =
          engine_->description.is_recurrent && work.count < std::min(sequence->pending(), page_size);
      if (prompts > 0 && (room < 1 || is_cut_short || (prompts + 1) * longest > most_gathered_chunks * capacity_.chunk))
        break;
    }
    const Sampling& sampling = sequence->sampling();
    work.checks_draft = capacity_.speculates && ready.size() == 1 && !is_prompt && !sequence->is_in_prompt() &&
                        sampling.temperature == 0 && !sampling.is_constrained && work.end() < capacity_.context;
    if (!find_room(work, step)) continue;
    tokens += work.count;
    prompts += is_prompt ? 1 : 0;
    step.push_back(std::move(work));
  }
  return step;
}

}  // namespace ferrule::llm
