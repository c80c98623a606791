// What surrounds attention: its heads, and their rotary positions.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

/// [batch, positions, heads * width] to [batch, heads, positions, width], and back.
Value split_heads(Builder& b, Value x, Expr heads);
Value merge_heads(Builder& b, Value x);
/// Turns pairs of the first channels of `x`, by angles that broadcast to [..., pairs]. Channel 2i is paired with
/// 2i + 1 if they are interleaved, and otherwise i with i + pairs.
Value rotate_pairs(Builder& b, Value x, Value cosines, Value sines, bool is_interleaved);

}  // namespace ferrule::ir
