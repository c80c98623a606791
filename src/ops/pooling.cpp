#include "ops/pooling.hpp"

#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

/// An offset past that of any element.
constexpr double nowhere = 0x1p62;

Value windows_for_maximum(Builder& b, Value x, const Pooling& pool) {
  return pool_windows(b, x, pool, to_double(lowest_of(x->dtype()), x->dtype()));
}

/// Whether overlapping windows are so large that going along one axis at a time saves more than its extra kernels cost.
bool is_worth_separating(const Pooling& pool) {
  const auto& [strides, dilations, before, after] = pool.window;
  const std::size_t rank = pool.kernel.size();
  if (strides != Ints(rank, 1) || dilations.size() != rank || before.size() != rank || after.size() != rank)
    return false;
  double at_once = 1;
  double in_turn = 0;
  for (const Expr& extent : pool.kernel) {
    const auto taps = static_cast<double>(extent.constant().value_or(1));
    at_once *= taps;
    in_turn += taps;
  }
  return at_once >= 2.5 * in_turn && in_turn > 0;
}

/// The last axis goes first, so that the first of equal maxima is still the first in row-major order.
Value separately(Builder& b, Value x, const Pooling& pool, Value (*along_one)(Builder&, Value, const Pooling&)) {
  const std::size_t rank = pool.kernel.size();
  for (std::size_t i = rank; i-- > 0;) {
    Pooling line{Shape(rank, 1), {Ints(rank, 1), Ints(rank, 1), Exprs(rank, 0), Exprs(rank, 0)}, pool.ceil_mode};
    line.kernel[i] = pool.kernel[i];
    line.window.dilations[i] = pool.window.dilations[i];
    line.window.before[i] = pool.window.before[i];
    line.window.after[i] = pool.window.after[i];
    x = along_one(b, x, line);
  }
  return x;
}

/// How many taps an average divides by, for the window at `position` along axis `i` of the kernel.
Expr counted_taps(const Pooling& pool, std::size_t i, Expr position, Expr length, bool counts_padding) {
  const Window& window = pool.window;
  const bool is_padded = window.before[i] != 0 || window.after[i] != 0;
  if (!pool.ceil_mode && (counts_padding || !is_padded)) return pool.kernel[i];
  const Expr start = position * window.strides[i] - window.before[i];
  const auto taps_before = [&](Expr limit) {
    return sym::clamp(sym::ceil_div(limit - start, window.dilations[i]), 0, pool.kernel[i]);
  };
  if (counts_padding) return taps_before(length + window.after[i]);
  return taps_before(length) - taps_before(0);
}

}  // namespace

Ints Pooling::taps() const { return axes_between(-std::ssize(kernel), 0); }

Value pool_windows(Builder& b, Value x, const Pooling& pool, double fill) {
  if (x->shape().size() != pool.kernel.size() + 2)
    fail("a kernel of {} cannot slide over {}", pool.kernel, to_string(x->type));
  Window window = pool.window;
  for (std::size_t i = 0; pool.ceil_mode && i < pool.kernel.size(); ++i) {
    const Int stride = window.strides[i];
    const Expr span = span_of(pool.kernel, window, i);
    const Expr start_of_padding = x->shape()[2 + i] + window.before[i];
    const Expr last = sym::min(sym::ceil_div(start_of_padding + window.after[i] - span, stride),
                               sym::floor_div(start_of_padding - 1, stride));
    window.after[i] = last * stride + span - start_of_padding;
  }
  return windows(b, x, pool.kernel, window, fill);
}

Value max_pool(Builder& b, Value x, const Pooling& pool) {
  if (is_worth_separating(pool)) return separately(b, x, pool, max_pool);
  return first_extremum(b, Scalar::max, windows_for_maximum(b, x, pool), pool.taps());
}

Chosen max_pool_with_indices(Builder& b, Value x, const Pooling& pool) {
  const Value largest = max_pool(b, x, pool);
  const Value patches = windows_for_maximum(b, x, pool);
  const Shape plane = joined({1, 1}, axes_from(x, 2));
  const Value offsets = pool_windows(b, index(b, plane, flatten(coordinates_of(plane), plane)), pool, nowhere);
  const Value is_best = equal(b, patches, reshape(b, largest, joined(largest->shape(), Shape(pool.kernel.size(), 1))));
  // One minimum finds either: the offset of a NaN is complemented, which puts the last one first.
  const auto complement = [&](Value offset) { return sub(b, -1, offset); };
  const Value ranks = where(b, is_nan(b, patches), complement(offsets), where(b, is_best, offsets, nowhere));
  const Value best = reduce(b, Scalar::min, ranks, pool.taps());
  return {largest, maximum(b, best, complement(best))};
}

Value sum_pool(Builder& b, Value x, const Pooling& pool) {
  if (is_worth_separating(pool)) return cast(b, separately(b, widened(b, x), pool, sum_pool), x->dtype());
  return cast(b, reduce(b, Scalar::add, pool_windows(b, widened(b, x), pool, 0), pool.taps()), x->dtype());
}

Value average_pool(Builder& b, Value x, const Pooling& pool, bool counts_padding) {
  const Value sums = sum_pool(b, as_terms(b, x), pool);
  const Exprs position = coordinates_of(sums->shape());
  Expr count = 1;
  for (std::size_t i = 0; i < pool.kernel.size(); ++i)
    count *= counted_taps(pool, i, position[2 + i], x->shape()[2 + i], counts_padding);
  return cast(b, div(b, sums, cast(b, index(b, sums->shape(), count), sums->dtype())), x->dtype());
}

Value adaptive_average_pool(Builder& b, Value x, const Shape& sizes) {
  const int rank = static_cast<int>(sizes.size());
  const int first = x->rank() - rank;
  if (first < 0) fail("{} cannot be pooled to {}", to_string(x->type), sizes);
  const Shape shape = joined(part(x->shape(), 0, first), sizes);
  View how{.shape = shape, .index = part(coordinates_of(shape), 0, first)};
  Expr count = 1;
  for (int axis = first; axis < x->rank(); ++axis) {
    b.require(shape[axis], fmt::format("{} cannot be a size", shape[axis]));
    const Expr length = x->extent(axis);
    const Expr size = sym::max(shape[axis], 1);
    const Expr window = sym::coordinate(axis, shape[axis]);
    const Expr even_share = sym::floor_div(length, size);
    const bool is_even = even_share * size == length;
    how.shape.push_back(is_even ? even_share : sym::ceil_div(length, size) + 1);
    const Expr tap = sym::coordinate(axis + rank, how.shape.back());
    if (is_even) {
      how.index.push_back(window * even_share + tap);
      count *= even_share;
      continue;
    }
    const Expr start = sym::floor_div(window * length, size);
    const Expr end = sym::ceil_div((window + 1) * length, size);
    how.index.push_back(start + tap);
    how.guards.push_back(end - 1 - (start + tap));
    count *= end - start;
  }
  const Value sums = reduce(b, Scalar::add, view(b, as_terms(b, x), how), axes_between(-rank, 0));
  return cast(b, div(b, sums, cast(b, index(b, shape, count), sums->dtype())), x->dtype());
}

}  // namespace ferrule::ir
