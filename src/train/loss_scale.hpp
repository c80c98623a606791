// Dynamic loss scaling. Small gradients vanish in f16, so the loss is multiplied by the largest power of two that makes
// none overflow, and the optimizer divides by it again.
#pragma once

#include <cstdint>

namespace ferrule::train {

/// A micro-batch that overflows is run again, not skipped. So the scale can start high and rise often.
struct LossScale {
  double value = 0x1p24;
  std::int64_t successes = 0;  ///< Micro-batches since it changed.

  /// False if it is so low already that overflow cannot be the cause.
  bool lower() {
    *this = {value / 4};
    return value >= lowest;
  }

  void note_success() {
    if (++successes >= rises_after && value < highest) *this = {value * 2};
  }

  static constexpr double lowest = 0x1p-14;
  static constexpr double highest = 0x1p40;
  static constexpr std::int64_t rises_after = 200;
};

}  // namespace ferrule::train
