// The layers of object detectors. `x` is [batch, channels, rows, columns]. A region is a row of `boxes` [regions, 4],
// which holds left, top, right and bottom, in the image that the same row of `images` i64[regions] names.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

struct RoiAlignment {
  Shape bins;               ///< The rows and columns of each result.
  double scale = 1;         ///< From the boxes' units to pixels.
  Int samples = 0;          ///< Along each side of a bin. Unless it is positive, there is about one for each pixel.
  bool is_centered = true;  ///< Pixel i is at i + 0.5, and not at i.
  bool is_position_sensitive = false;  ///< Each bin of each result's channel reads a channel of its own.
  Scalar combine = Scalar::add;        ///< `add` takes the mean.
};

/// Gives [regions, channels, bins...]: bilinear samples of each bin, combined.
Value roi_align(Builder& b, Value x, Value boxes, Value images, const RoiAlignment& how);
/// The same with the largest whole pixel of each bin, or 0 if it has none.
Value roi_pool(Builder& b, Value x, Value boxes, Value images, const Ints& bins, double scale);

/// A convolution of any rank whose taps are moved by `offsets` [batch, offset groups * taps * axes, positions...], and
/// weighed by `mask` [batch, offset groups * taps, positions...] unless that is null.
Value deform_conv(Builder& b, Value x, Value weights, Value offsets, Value mask, const Window& window, Expr groups,
                  Expr offset_groups);

}  // namespace ferrule::ir
