// What a sequence's own tokens, and its caller's bias, do to its next logits.
#pragma once

#include <unordered_map>

#include "base/number.hpp"
#include "ferrule/llm.hpp"

namespace ferrule::llm {

class Penalties {
 public:
  Penalties() = default;
  /// If `window` is positive, the repetition penalty is for only so many of the latest tokens.
  Penalties(const Sampling& sampling, Int window, const Tokens& prompt);

  void add_generated(Int token) { add(token, 1); }
  /// Appends to the inputs `adjusted` and `adjustments` of sampler.hpp. `start` is that of the row.
  void append_to(Ints& adjusted, std::vector<float>& adjustments, Int start) const;

 private:
  void add(Int token, Int generated);

  struct Entry {
    Int latest = -1;
    Int generated = 0;
    double bias = 0;
  };
  double repetition_ = 1;
  double presence_ = 0;
  double frequency_ = 0;
  Int window_ = 0;
  Int length_ = 0;
  std::unordered_map<Int, Entry> entries_;
};

}  // namespace ferrule::llm
