// A compiled decoder, and a record of what its caches hold.
#pragma once

#include <mutex>

#include "ferrule/llm.hpp"
#include "llm/decoder.hpp"
#include "llm/sampler.hpp"

namespace ferrule::llm {

/// One run of the program. See decoder.hpp.
struct Request {
  std::vector<Tokens> rows;  ///< Of equal length. Each follows what its cache holds.
  Int first = 0;
  Int copies = 1;
  Int wanted = 1;
  bool shows_logits = false;
  std::vector<std::array<float, sampling_fields>> sampling;  ///< Empty, or one for each row.
  Int next_token = -1;                                       ///< After the row's last, if it is known.
};

struct Answer {
  Tokens chosen;  ///< `wanted` for each row.
  Tokens drafts;
  Tensor logits;
};

class Engine {
 public:
  Engine(Model compiled, std::string notes);
  /// For the notes of the graph, so that an artifact has them too.
  static std::string describe(const Checkpoint& checkpoint, const Capacity& capacity, bool is_on_gpu);

  /// Throws `InputError` unless the tokens exist and fit the context.
  void check(const Tokens& tokens) const;
  Answer run(const Request& request);

  const Tokens& held_by(Int slot) const { return caches_[slot].tokens; }
  /// How many of these a cache could start from.
  Int reusable(Int slot, std::span<const Int> tokens) const;
  /// Keeps the first tokens of a cache. With recurrent layers, that must be none, all, or all but a draft.
  void rewind(Int slot, Int count);

  const Model model;
  const std::string description;
  Capacity capacity{};
  Int vocabulary = 0;
  Tokens stop_tokens;
  bool is_recurrent = false;
  Repetition repetition;

  std::mutex mutex;
  /// Counts the jobs, so that a generation knows whether the caches are still its own.
  Int job = 0;

 private:
  /// The input `seen` of the program.
  Tensor seen_tokens(const Request& request, Int span) const;

  struct Cache {
    Tokens tokens;
    Int bank = 0;
  };
  std::vector<Cache> caches_;
  Int span_step_ = 0;
};

}  // namespace ferrule::llm
