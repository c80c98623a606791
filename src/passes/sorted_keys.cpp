#include "passes/sorted_keys.hpp"

#include <algorithm>
#include <bit>

#include "ops/movement.hpp"
#include "ops/primitives.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// A sorting network keeps one block of a GPU busy. Comparing all pairs of so few keys is more work, but spreads.
constexpr Int most_counted_keys = 4096;

/// A key's place is the number of those that come before it.
Value order_by_counting(Builder& b, Value keys) {
  const Expr count = keys->extent(0);
  const Shape pairs{count, count};
  const Exprs pair = coordinates_of(pairs);
  const Value own = view(b, keys, {pairs, {pair[0]}});
  const Value is_earlier = cast(b, less(b, iota(b, pairs, 1), iota(b, pairs, 0)), DType::i32);
  const Value comes_before = less(b, view(b, keys, {pairs, {pair[1]}}), add(b, own, is_earlier));
  const Value ranks = cast(b, reduce(b, Scalar::add, cast(b, comes_before, DType::i32), {1}), DType::i64);
  return scatter(b, full(b, {count}, 0, DType::i64), arange(b, count), {clamp(b, ranks, 0, number(b, count - 1))},
                 {count}, {sym::variable(0, count)});
}

}  // namespace

SortedKeys sort_keys(Builder& b, Value keys, const RowLimits& limits) {
  const Expr count = keys->extent(0);
  const Value found =
      count.range().high <= most_counted_keys ? order_by_counting(b, keys) : sorted_order(b, keys, limits);
  const Value order = clamp(b, found, 0, number(b, count - 1));
  return {order, pad_axis(b, take(b, keys, order, 0), 0, 0, 1, INT32_MAX)};
}

// A binary search.
Value count_less(Builder& b, const SortedKeys& sorted, Value targets) {
  const Expr count = sorted.order->extent(0);
  Value low = full(b, targets->shape(), 0, DType::i64);
  for (Int step = std::bit_floor<std::uint64_t>(std::min<Int>(count.range().high, INT32_MAX)); step > 0; step /= 2) {
    const Value probe = clamp(b, add(b, low, static_cast<double>(step - 1)), 0, number(b, count));
    low = where(b, less(b, take(b, sorted.keys, probe, 0), targets), add(b, probe, 1), low);
  }
  return low;
}

}  // namespace ferrule::passes
