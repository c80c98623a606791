// argsort -> sorts of 64-bit words.
//
// A word holds an integer that orders as the element does, above the element's position. So no two words are equal,
// any sorting network is stable, and the result does not depend on how the work is divided.
#include <algorithm>
#include <map>

#include "ops/algorithms.hpp"
#include "ops/host.hpp"
#include "ops/selection.hpp"
#include "ops/shorthand.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

constexpr int position_bits = 31;
constexpr Int most_positions = (Int{1} << position_bits) - 1;
// A piece is worth its own selection only if that drops most of it.
constexpr Int least_shrinkage = 8;
// What the pieces of a row of unknown length may keep together, since one kernel then reads it all.
constexpr Int most_candidates = 8 * sort_tile;

/// How many places of its operand's last axis a view reads, if those are the first.
std::optional<Expr> prefix_read_by(Value user) {
  if (!user->is(op::view) || !view_of(user).guards.empty()) return std::nullopt;
  const Expr place = view_of(user).index.back();
  if (place == 0) return 1;
  const Exprs position = coordinates_of(user->shape());
  const auto axis = std::ranges::find(position, place);
  return axis == position.end() ? std::nullopt : std::optional(user->shape()[axis - position.begin()]);
}

class SortLowering {
 public:
  SortLowering(Builder& b, const RowLimits& limits) : b_(b), limits_(limits) {}

  /// Of [rows, n].
  Value order_of(Value x, bool descending, Expr count) {
    const Expr length = x->extent(1);
    b_.require(most_positions - length, fmt::format("a sort takes at most {} elements in a row", most_positions));
    if (length.range().high <= sort_tile) return order_by(&SortLowering::select_at_once, x, descending, count);
    if (count == length || count.range().low > limits_.most_kept)
      return order_by(&SortLowering::sort_whole, x, descending, count);
    if (count.range().high <= limits_.most_kept) return order_by(&SortLowering::select, x, descending, count);

    // Only the run will tell which way suits the count. One of the two gets all the rows, and the other none.
    const Expr sorted_rows = x->extent(0) * sym::clamp(count - limits_.most_kept, 0, 1);
    const Expr selected_rows = x->extent(0) * sym::clamp(limits_.most_kept + 1 - count, 0, 1);
    const Value sorted = order_by(&SortLowering::sort_whole, slice(b_, x, 0, 0, sorted_rows), descending, count);
    const Value selected = order_by(&SortLowering::select, slice(b_, x, 0, 0, selected_rows), descending,
                                    sym::min(count, limits_.most_kept));
    const Shape as_wide{selected_rows, count};
    const Value joined = concat(b_, {sorted, view(b_, selected, {as_wide, coordinates_of(as_wide)})}, 0);
    return with_shape(b_, joined, {x->extent(0), count});
  }

 private:
  /// Gives the least `count` words of each row, in order.
  using Method = Value (SortLowering::*)(Value words, Expr count);

  Value integer(Int value, DType dtype) { return constant(b_, scalar_tensor(dtype, {.integer = value})); }
  Value with(Scalar op, Value x, Int value) { return map(b_, op, {x, integer(value, x->dtype())}); }

  /// An i32 or an i64. Both zeros are one key, and every NaN is the largest.
  Value key_of(Value x) {
    const bool is_wide = bits_of(x->dtype()) == 64;
    const DType key = is_wide ? DType::i64 : DType::i32;
    const Int highest = highest_of(key).integer;
    if (x->dtype() == DType::u32 || x->dtype() == DType::u64)
      return with(Scalar::bit_xor, bitcast(b_, x, key), lowest_of(key).integer);
    if (!is_float(x->dtype())) return cast(b_, x, key);
    const Value bits = bitcast(b_, is_wide ? x : cast(b_, x, DType::f32), key);
    const Value magnitude = with(Scalar::bit_and, bits, highest);
    const Int infinite = is_wide ? std::bit_cast<Int>(infinity) : std::bit_cast<std::int32_t>(float{infinity});
    return where(b_, less(b_, integer(infinite, key), magnitude), integer(highest, key),
                 where(b_, less(b_, bits, 0), neg(b_, magnitude), magnitude));
  }

  /// The keys have 32 bits.
  Value words_of(Value keys) {
    const Value high = with(Scalar::shift_left, cast(b_, keys, DType::i64), position_bits);
    return map(b_, Scalar::bit_or, {high, iota(b_, keys->shape(), 1)});
  }
  Value positions_in(Value words) { return with(Scalar::bit_and, words, most_positions); }

  Value order_by(Method least, Value x, bool descending, Expr count) {
    const Value keys = descending ? map(b_, Scalar::bit_not, {key_of(x)}) : key_of(x);
    if (keys->dtype() == DType::i32) return positions_in((this->*least)(words_of(keys), count));

    // Wide keys take two stable sorts: by the low half, and then by the high half.
    const auto high_half = [&](Value wide) { return with(Scalar::shift_right, wide, 32); };
    Value by_low = words_of(with(Scalar::bit_and, keys, UINT32_MAX));
    if (count != x->extent(1)) {
      // The last high half that is wanted decides: all below it are chosen, and none above.
      const Value high = high_half(keys);
      const Value last = reduce(b_, Scalar::max, (this->*least)(words_of(high), count), {1}, true);
      const Value bound = with(Scalar::shift_right, last, position_bits);
      by_low = where(b_, less(b_, high, bound), with(Scalar::bit_or, by_low, INT64_MIN),
                     where(b_, equal(b_, high, bound), by_low, integer(INT64_MAX, DType::i64)));
    }
    const Value chosen = positions_in((this->*least)(by_low, count));
    const Value by_high = sort_whole(words_of(high_half(take_along(b_, keys, chosen, 1))), count);
    return take_along(b_, chosen, positions_in(by_high), 1);
  }

  Value sort_runs(Value words, Expr run, Expr kept, Expr length) {
    return b_.add(
        op::sort_runs, {words},
        {{"run", Exprs{sym::round_up(run, run_alignment)}}, {"kept", Exprs{kept}}, {"length", Exprs{length}}});
  }

  Value select_at_once(Value words, Expr count) { return sort_runs(words, words->extent(1), count, count); }

  /// Where rows are few and long, each piece of a row offers its own least words first.
  Value select(Value words, Expr count) {
    const Expr length = words->extent(1);
    const Expr fitting = sym::floor_div(length, sym::max(count * least_shrinkage, limits_.least_piece));
    Expr pieces = sym::min(sym::floor_div(limits_.wanted_pieces, sym::max(words->extent(0), 1)), fitting);
    if (pieces.range().high <= 1) return select_at_once(words, count);
    const bool is_fixed = pieces.constant().has_value();
    if (!is_fixed) pieces = sym::max(sym::min(pieces, sym::floor_div(most_candidates, sym::max(count, 1))), 1);
    const Value candidates = sort_runs(words, sym::ceil_div(length, pieces), count, pieces * count);
    return is_fixed ? select(candidates, count) : select_at_once(candidates, count);
  }

  /// Merge sort. An unknown length takes a loop, whose count is known when it starts.
  Value sort_whole(Value words, Expr count) {
    const Expr length = words->extent(1);
    if (length.range().high <= sort_tile) return select_at_once(words, count);
    const auto merge = [](Builder& b, Value runs, Value level) {
      return b.add(op::merge_runs, {runs, broadcast_to(b, level, runs->shape())});
    };
    Expr levels = 0;
    for (Int run = sort_tile, level = 1; run <= most_positions; run *= 2, ++level)
      levels = sym::max(levels, sym::clamp(length - run, 0, 1) * level);
    words = sort_runs(words, sort_tile, sort_tile, length);
    if (const auto known = levels.constant()) {
      for (Int level = 0; level < *known; ++level) words = merge(b_, words, index(b_, {}, level));
    } else {
      words = loop(b_, index(b_, {}, levels), nullptr, {words}, [&](Builder& inner, Value level, const Values& runs) {
                return LoopStep{.carried = {merge(inner, runs.front(), level)}};
              }).front();
    }
    return slice(b_, words, 1, 0, count);
  }

  Builder& b_;
  const RowLimits& limits_;
};

}  // namespace

Graph shorten_sorts(const Graph& graph) {
  if (std::ranges::count(graph.nodes(), &op::argsort, &Node::op) == 0) return graph;
  const std::vector<Values> users = uses_of(graph);
  std::map<Value, Expr> counts;
  for (const Node& node : graph.nodes()) {
    if (!node.is(op::argsort) || users[node.id].empty()) continue;
    const auto count = prefix_read_by(users[node.id].front());
    const auto reads_alike = [&](Value user) { return prefix_read_by(user) == count; };
    if (count && count != node.extent(-1) && std::ranges::all_of(users[node.id], reads_alike)) counts[&node] = *count;
  }
  // The new sort stands where its first reader does, since a count that depends on data may be known no earlier.
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (counts.contains(&old)) return inputs[0];
    if (!old.is(op::view) || !counts.contains(old.input(0))) return nullptr;
    const Value sort = old.input(0);
    const Value shortened = argsort(b, inputs[0], sort->get<Int>("descending") != 0, counts.at(sort));
    return view(b, shortened, {.shape = old.shape(), .index = view_of(&old).index});
  });
}

Value sorted_order(Builder& b, Value x, const RowLimits& limits) {
  const Expr length = x->extent(0);
  return reshape(b, SortLowering(b, limits).order_of(reshape(b, x, {1, length}), false, length), {length});
}

Graph lower_sorts(const Graph& graph, const RowLimits& limits) {
  if (std::ranges::count(graph.nodes(), &op::argsort, &Node::op) == 0) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::argsort)) return nullptr;
    if (old.elements() == 0) return full(b, old.shape(), 0, DType::i64);
    const Expr length = inputs[0]->extent(-1);
    const Expr count = old.extent(-1);
    b.require(length - count, fmt::format("{} of {} elements cannot be chosen", count, length));
    const Value rows = reshape(b, inputs[0], {sym::product(part(old.shape(), 0, old.rank() - 1)), length});
    return reshape(b, SortLowering(b, limits).order_of(rows, old.get<Int>("descending") != 0, count), old.shape());
  });
}

}  // namespace ferrule::passes
