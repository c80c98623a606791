#pragma once

#include "graph/builder.hpp"

namespace ferrule::ir {

/// Tiles of 4 are evaluated at plus and minus these. The textbook's 1 and 2 would round more than twice as much.
constexpr double winograd_small_point = 0.625;
constexpr double winograd_large_point = 1.5;

namespace op {
/// (tiles[batch, tile rows, tile columns, side, side, channels], transformed kernels[side, side, channels, outputs],
/// plain kernels[3, 3, channels, outputs]) {size}: a 3 x 3 convolution, as [batch, size..., outputs]. A back end that
/// asks for it keeps it whole.
extern const Op winograd;
}  // namespace op

/// The value of a plain 3 x 3 `conv` node with these operands, in tiles of 2 or 4 results a side.
Value winograd_conv(Builder& b, const Node& conv, Value x, Value weights, Int tile);

}  // namespace ferrule::ir
