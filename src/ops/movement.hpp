// Padding, tiling and masking by position. Nearly all of it is views.
#pragma once

#include "ferrule/op_modes.hpp"
#include "ops/ops.hpp"

namespace ferrule::ir {

Value stack(Builder& b, Values pieces, Int axis);
Value flip(Builder& b, Value x, Int axis);
/// Each element `count` times in a row, as `numpy.repeat`.
Value repeat(Builder& b, Value x, Expr count, Int axis);
/// The whole of each axis that many times, as `numpy.tile`.
Value tile(Builder& b, Value x, const Exprs& counts);
/// Windows of `size` elements, `step` apart. `axis` counts the windows, and a new last axis runs along each.
Value unfold(Builder& b, Value x, Int axis, Expr size, Int step);

// As in `pad`, a negative amount crops.
Value pad_axis(Builder& b, Value x, Int axis, Expr before, Expr after, double fill = 0);
/// As `pad`, with a fill that is a tensor of one element.
Value pad_with(Builder& b, Value x, const Exprs& before, const Exprs& after, Value fill);
Value pad_from_inside(Builder& b, Value x, Int axis, Expr before, Expr after, PadMode mode);

/// Channels of [batch, channels, height, width] become squares of pixels, and back. With `blocks_first`, the place in a
/// square is the outer part of a channel's number.
Value depth_to_space(Builder& b, Value x, Int block, bool blocks_first);
Value space_to_depth(Builder& b, Value x, Int block, bool blocks_first);

/// How far above the main diagonal each element of the last two axes lies.
Value diagonals(Builder& b, Value x);
/// Zeroes what lies below, or above, the diagonal `offset`.
Value triu(Builder& b, Value x, Value offset);
Value tril(Builder& b, Value x, Value offset);
/// Booleans along a new axis, which hold where the position is the index.
Value one_hot(Builder& b, Value indices, Expr depth, Int axis);

}  // namespace ferrule::ir
