// A compiled decoder, with a record of what its caches hold. The scheduler decides what runs, and an engine how.
#pragma once

#include "llm/sequence.hpp"

namespace ferrule::llm {

/// What the notes of the graph say, so that an artifact has it too.
struct Description {
  explicit Description(std::string notes);
  static std::string notes_for(const Checkpoint& checkpoint, const Capacity& capacity, bool is_on_gpu);
  /// With `pads_sizes`, rounds up to a multiple of `unit`, with so many steps between a size and its double.
  Int padded(Int size, Int unit = 1, Int steps = 8) const;

  std::string text;
  Int version = 0;
  Capacity capacity;
  Int vocabulary = 0;
  Tokens stop_tokens;
  Repetition repetition;
  bool is_recurrent = false;
  bool has_sinks = false;
  /// If positive, a sequence with more tokens has other frequencies.
  Int short_context = 0;
  /// Each new set of sizes binds the program again, which on a GPU builds a graph. There they are rounded up.
  bool pads_sizes = false;
  Int span_step = 0;  ///< Only in version 1.
};

struct Choice {
  Int token;
  std::optional<float> logprob;   ///< Version 1 has none.
  std::span<const float> logits;  ///< If its job wants them. They last until the next step.
};

/// One sequence's part of a step.
struct Work {
  Sequence* sequence;
  Int count;                  ///< Of its pending tokens.
  bool checks_draft = false;  ///< It is then one more token, after those.
  /// After its last token, if that is the sequence's last, and after the draft. For `logits`, after each.
  std::vector<Choice> choices;
  Tokens drafts;  ///< For each choice, if it has the step to itself.

  Int end() const { return sequence->computed + count; }
  Int wanted() const {
    if (sequence->job->logits) return count;
    return count < sequence->pending() ? 0 : checks_draft ? 2 : 1;
  }
};

enum class Admission : std::uint8_t {
  admitted,
  later,  ///< Another sequence is about to compute a prefix of it.
  no_room,
};

/// Only one thread uses it at a time, except that `usage` may be called during `run`.
class Engine {
 public:
  Engine(Model compiled, Description notes) : model(std::move(compiled)), description(std::move(notes)) {}
  virtual ~Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Throws `InputError` for settings that it cannot honour.
  virtual void check(const Sampling& /*sampling*/) const {}
  /// Gives a sequence a lease, with as much computed as the caches have. `others` run, and are not paused.
  virtual Admission admit(Sequence& sequence, std::span<Sequence* const> others) = 0;
  /// Whether what it has computed still holds for a sequence of its length.
  virtual bool is_current(const Sequence& /*sequence*/) const { return true; }
  /// Finds room for the work. It may lessen it, and then leaves at least one token. False means that there is no room.
  virtual bool reserve(Work& work) = 0;
  virtual void run(std::span<Work> step) = 0;
  /// Counts so many more tokens as computed.
  virtual void advance(Sequence& sequence, Int count) = 0;
  /// Ends a lease. What it has computed stays for as long as there is room.
  virtual void release(Sequence& sequence) = 0;
  /// Forgets all that the caches hold. No sequence may have a lease.
  virtual void clear() = 0;
  /// Only its pages.
  virtual Usage usage() const = 0;

  const Model model;
  const Description description;
};

std::unique_ptr<Engine> make_paged_engine(Model model, Description description);
/// For artifacts of release 0.1.0.
std::unique_ptr<Engine> make_slot_engine(Model model, Description description);

}  // namespace ferrule::llm
