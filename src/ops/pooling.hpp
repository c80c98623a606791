// Pools are reductions over a view of sliding windows. `x` is [batch, channels, positions...].
#pragma once

#include "ops/selection.hpp"

namespace ferrule::ir {

/// How many positions a window covers along axis `i` of the kernel, from its first tap to its last.
inline Expr span_of(const Shape& kernel, const Window& window, std::size_t i) {
  return (kernel[i] - 1) * window.dilations[i] + 1;
}
/// How many positions `count` such windows cover together, padding included.
inline Expr span_of_all(Expr count, const Shape& kernel, const Window& window, std::size_t i) {
  return (count - 1) * window.strides[i] + span_of(kernel, window, i);
}

struct Pooling {
  Shape kernel;
  Window window;
  /// A last window may hang over the end of the padding, if it starts before that padding does.
  bool ceil_mode = false;

  /// Those of the kernel, in the result of `pool_windows`.
  Ints taps() const;
};

/// As `windows`, with those that `ceil_mode` adds.
Value pool_windows(Builder& b, Value x, const Pooling& pool, double fill);

Value max_pool(Builder& b, Value x, const Pooling& pool);
/// An index is a row-major offset among the positions of one channel. It names the first maximum, or the last NaN.
Chosen max_pool_with_indices(Builder& b, Value x, const Pooling& pool);
Value sum_pool(Builder& b, Value x, const Pooling& pool);
/// Padding counts as zeros, or else not at all. What hangs over in `ceil_mode` never counts.
Value average_pool(Builder& b, Value x, const Pooling& pool, bool counts_padding);
/// Gives the last axes these sizes. Window i spans from floor(i * length / size) to ceil((i + 1) * length / size).
Value adaptive_average_pool(Builder& b, Value x, const Shape& sizes);

}  // namespace ferrule::ir
