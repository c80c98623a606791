#include "ops/movement.hpp"

#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

/// The position inside an axis of `size` that stands for `at`, which may lie outside.
Expr folded_inside(Expr at, Expr size, PadMode mode) {
  if (mode == PadMode::edge) return sym::clamp(at, 0, size - 1);
  if (mode == PadMode::wrap) return sym::mod(at, size);
  // One reflection at each end needs no division.
  if (sym::known_nonnegative(at + size - 1) && sym::known_at_most(at, 2 * size - 2))
    return sym::min(sym::max(at, -at), 2 * size - 2 - at);
  const Expr period = sym::max(2 * size - 2, 1);
  return sym::min(sym::mod(at, period), period - sym::mod(at, period));
}

void check_blocks(Value x, Int block) {
  if (x->rank() != 4) fail("expected [batch, channels, height, width], not {}", to_string(x->type));
  if (block < 1) fail("the block size must be positive, not {}", block);
}

}  // namespace

Value stack(Builder& b, Values pieces, Int axis) {
  for (Value& piece : pieces) piece = unsqueeze(b, piece, axis);
  return concat(b, pieces, axis);
}

Value flip(Builder& b, Value x, Int axis) {
  const Expr extent = x->extent(checked_axis(axis, x->rank()));
  return slice(b, x, axis, extent - 1, extent, -1);
}

Value repeat(Builder& b, Value x, Expr count, Int axis) {
  if (count.range().high < 1) fail("the count must be positive, not {}", count);
  const int repeated = checked_axis(axis, x->rank());
  View how{.shape = with_extent(x->shape(), repeated, x->extent(repeated) * count)};
  how.index = coordinates_of(how.shape);
  how.index[repeated] = sym::floor_div(how.index[repeated], count);
  return view(b, x, how);
}

Value tile(Builder& b, Value x, const Exprs& counts) {
  if (std::ssize(counts) != x->rank()) fail("{} repeats are given for {}", counts.size(), to_string(x->type));
  View how;
  for (int axis = 0; axis < x->rank(); ++axis) {
    b.require(counts[axis], fmt::format("{} cannot be a count", counts[axis]));
    how.shape.push_back(x->extent(axis) * counts[axis]);
    const Expr at = sym::coordinate(axis, how.shape.back());
    const bool is_unchanged = x->extent(axis) == 0 || counts[axis] == 1;
    how.index.push_back(is_unchanged ? at : sym::mod(at, x->extent(axis)));
  }
  return view(b, x, how);
}

Value unfold(Builder& b, Value x, Int axis, Expr size, Int step) {
  if (step < 1) fail("the step must be positive, not {}", step);
  const int unfolded = checked_axis(axis, x->rank());
  const Expr count = sym::floor_div(x->extent(unfolded) - size, step) + 1;
  b.require(sym::min(size, count), fmt::format("axis {} of {} has no windows of {}", axis, to_string(x->type), size));
  View how{.shape = joined(with_extent(x->shape(), unfolded, count), {size})};
  const Exprs at = coordinates_of(how.shape);
  how.index = part(at, 0, x->rank());
  how.index[unfolded] = at[unfolded] * step + at.back();
  return view(b, x, how);
}

Value pad_axis(Builder& b, Value x, Int axis, Expr before, Expr after, double fill) {
  const Exprs none(x->rank(), 0);
  return pad(b, x, with_extent(none, axis, before), with_extent(none, axis, after), fill);
}

Value pad_with(Builder& b, Value x, const Exprs& before, const Exprs& after, Value fill) {
  const Value is_inside = pad(b, full(b, x->shape(), 1, DType::boolean), before, after);
  return where(b, is_inside, pad(b, x, before, after), reshape(b, fill, {}));
}

Value pad_from_inside(Builder& b, Value x, Int axis, Expr before, Expr after, PadMode mode) {
  const int padded = checked_axis(axis, x->rank());
  const Expr length = before + x->extent(padded) + after;
  x = pad_axis(b, x, padded, sym::min(before, 0), sym::min(after, 0));
  before = sym::max(before, 0);
  after = sym::max(after, 0);
  if (before == 0 && after == 0) return x;
  const Expr size = x->extent(padded);
  b.require(sym::max(size - 1, -before - after), "an empty axis can be padded only with a constant");
  View how{.shape = with_extent(x->shape(), padded, length)};
  how.index = coordinates_of(how.shape);
  how.index[padded] = folded_inside(how.index[padded] - before, size, mode);
  return view(b, x, how);
}

Value depth_to_space(Builder& b, Value x, Int block, bool blocks_first) {
  check_blocks(x, block);
  const Expr channels = sym::floor_div(x->extent(1), Expr(block) * block);
  const Shape depth = blocks_first ? Shape{block, block, channels} : Shape{channels, block, block};
  const Value split = reshape(b, x, joined(joined({x->extent(0)}, depth), axes_from(x, 2)));
  const Value moved = transpose(b, split, blocks_first ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3});
  return reshape(b, moved, {x->extent(0), channels, x->extent(2) * block, x->extent(3) * block});
}

Value space_to_depth(Builder& b, Value x, Int block, bool blocks_first) {
  check_blocks(x, block);
  const Expr height = sym::floor_div(x->extent(2), block);
  const Expr width = sym::floor_div(x->extent(3), block);
  const Value split = reshape(b, x, {x->extent(0), x->extent(1), height, block, width, block});
  const Value moved = transpose(b, split, blocks_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4});
  return reshape(b, moved, {x->extent(0), x->extent(1) * block * block, height, width});
}

Value diagonals(Builder& b, Value x) {
  const Shape matrix = axes_from(x, checked_axis(-2, x->rank()));
  return index(b, matrix, coordinates_of(matrix)[1] - coordinates_of(matrix)[0]);
}

Value triu(Builder& b, Value x, Value offset) { return where(b, less_equal(b, offset, diagonals(b, x)), x, 0); }

Value tril(Builder& b, Value x, Value offset) { return where(b, less_equal(b, diagonals(b, x), offset), x, 0); }

Value one_hot(Builder& b, Value indices, Expr depth, Int axis) {
  if (!is_integer(indices->dtype())) fail("indices must be integers, not {}", to_string(indices->type));
  b.require(depth, fmt::format("{} cannot be a size", depth));
  const Value wanted = unsqueeze(b, cast(b, indices, DType::i64), axis);
  return equal(b, wanted, along(b, arange(b, depth), axis, wanted->rank()));
}

}  // namespace ferrule::ir
