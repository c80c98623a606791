// Reads block-quantized weights, 32 of one column at a time, by the formula of `base/block_format.hpp`.
#pragma once

#include "base/block_format.hpp"
#include "codegen/vulkan/body.hpp"

namespace ferrule::vulkan {

/// Loads the words of slab `number` of a column, for `Slab` to decode. They are zeros unless it exists.
Values fetch_slab(KernelShader& shader, const BlockLayout& layout, const Value& matrix, Int depth, const Value& column,
                  const Value& number, const Value& exists);

class Slab {
 public:
  Slab(const BlockFormat& format, const Values& words);

  /// Each has a scale and a base.
  int groups() const { return static_cast<int>(scales_.size()); }
  const Value& scale(int group) const { return scales_[group]; }
  /// The weight whose code is 0.
  const Value& base(int group) const { return bases_[group]; }
  /// Four codes, a byte each.
  Value quad(int number) const;
  /// All of them, in f32.
  Values weights() const;

 private:
  const BlockFormat& format_;
  Values planes_;
  Values scales_;
  Values bases_;
};

}  // namespace ferrule::vulkan
