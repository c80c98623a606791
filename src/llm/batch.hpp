// The token loop: prompts go through the caches in waves, as many at a time as there are caches.
#pragma once

#include <random>

#include "llm/engine.hpp"

namespace ferrule::llm {

class Batch {
 public:
  /// Throws `InputError` for a bad prompt or setting.
  Batch(std::shared_ptr<Engine> engine, std::vector<Tokens> prompts, const Sampling& sampling);

  std::vector<Token> next();

  Statistics statistics;

 private:
  /// A prompt of the current wave. Its position in the wave is its cache.
  struct Sequence {
    std::size_t prompt;
    std::mt19937_64 random;
    Int generated = 0;
    Int pending = 0;  ///< The last token, which the cache has not seen yet.
    Int draft = 0;
    bool is_done = false;
  };

  void start_wave();
  /// Brings `copies` caches from `slot` on up to `tokens`. Gives what follows if `sequence` is there to take it.
  Answer prefill(Int slot, Int copies, std::span<const Int> tokens, Sequence* sequence);
  void decode_together();
  void decode_alone(Int slot);
  void add_sampling(Request& request, Sequence& sequence) const;
  void take(Int slot, Int token);

  const std::shared_ptr<Engine> engine_;
  const std::vector<Tokens> prompts_;
  const Sampling sampling_;
  const std::uint64_t seed_;
  Int job_ = 0;
  std::size_t started_ = 0;
  std::vector<Sequence> wave_;
  std::vector<Token> fresh_;
};

}  // namespace ferrule::llm
