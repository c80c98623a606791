#pragma once

#include <random>
#include <vector>

#include "base/number.hpp"

namespace ferrule {

/// Seeded choices that are the same with every standard library.
class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  /// Both ends count.
  Int between(Int low, Int high) { return low + static_cast<Int>(engine_() % (high - low + 1)); }
  bool one_in(Int count) { return between(1, count) == 1; }
  template <class T>
  T among(const std::vector<T>& choices) {
    return choices[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937 engine_;
};

}  // namespace ferrule
