// Reading an image between its pixels, at positions that come from data.
#pragma once

#include "ops/places.hpp"

namespace ferrule::ir {

/// One pixel along one axis.
struct Tap {
  Value index;
  Value weight;
  Value is_inside;
};
using Taps = std::vector<Tap>;

/// The two pixels around each position, along an axis of `size`.
Taps linear_taps(Builder& b, Value position, Expr size);
/// The weight of a pixel at this distance, in Keys' cubic convolution.
Value cubic_weight(Builder& b, Value distance, double coefficient);
/// `places` choose along the first axes of `x`. Combines the weighted pixel of every choice of one tap for each other.
Value sample(Builder& b, Value x, const Shape& shape, const Places& places, std::span<const Taps> axes,
             Scalar combine = Scalar::add);

/// `x` is [batch, channels, positions...]. `grid` is [batch, new positions..., axes], with the last axis of `x` first,
/// and -1 and 1 at the image's edges: the centres of its outer pixels with `align_corners`, or else their far sides.
Value grid_sample(Builder& b, Value x, Value grid, Interpolation mode, GridPadding padding, bool align_corners);
/// The grid of the matrices `theta` [batch, axes, axes + 1], for a result of `shape`.
Value affine_grid(Builder& b, Value theta, const Shape& shape, bool align_corners);

}  // namespace ferrule::ir
