// An elementwise kernel as data, which one prebuilt kernel can interpret. docs/options.md describes the 150 words.
#pragma once

#include "kernel/kernel.hpp"

namespace ferrule::lir {

struct Region {
  static constexpr int max_steps = 32;
  static constexpr int max_inputs = 16;
  static constexpr int max_axes = 6;
  static constexpr int word_count = 150;

  /// Element `p` is at `offset + strides . p`, in f32 elements.
  struct Operand {
    int buffer = -1;  ///< With none, every element is `number`.
    float number = 0;
    std::uint32_t offset = 0;
    Exprs strides;
  };

  Exprs extents;
  std::vector<Operand> inputs;
  std::vector<std::array<std::uint32_t, 4>> steps;  ///< Kind, sub, lhs and rhs. The last one is the result.
  Operand output;
  /// The input that is read at half of the last two coordinates. The extents are then N, C, H and W.
  std::optional<int> resized_input;
};

/// For a kernel whose axes are still those of `shape`. Nothing if the encoding cannot say what it does.
std::optional<Region> region_of(const Kernel& kernel, const Exprs& shape);
Region substituted(Region region, const sym::Substitution& replacement);
Exprs words_of(const Region& region);

}  // namespace ferrule::lir
