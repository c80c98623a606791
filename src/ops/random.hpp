// Sources of random numbers.
#pragma once

#include <array>

#include "graph/builder.hpp"

namespace ferrule::ir {

using Words = std::array<Value, 4>;

/// Philox4x32-10 of four u32 tensors, in primitives.
Words philox(Builder& b, Words counter, std::array<std::uint32_t, 2> key);

/// One word for each element. `seed` is u32[2]. The low half of `stream` is the key's first word.
Value random_bits(Builder& b, Value seed, const Shape& shape, Int stream);

struct Draws {
  Value values;
  Value next_state;
};
/// Numbers as ONNX Runtime's CPU kernels draw them, on the host. The state is a u32, at first the seed. `first` and
/// `second` are the mean and deviation or the two ends, as f32 or f64 scalars, and the values have their type.
Draws ort_draws(Builder& b, Value state, const Shape& shape, bool is_normal, Value first, Value second);

}  // namespace ferrule::ir
