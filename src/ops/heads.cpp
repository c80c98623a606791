#include "ops/heads.hpp"

#include "ops/movement.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {

Value split_heads(Builder& b, Value x, Expr heads) {
  if (x->rank() != 3) fail("expected [batch, positions, channels], not {}", to_string(x->type));
  if (heads.range().high < 1) fail("there must be at least one head, not {}", heads);
  return move_axis(b, reshape(b, x, {x->extent(0), x->extent(1), heads, sym::floor_div(x->extent(2), heads)}), 2, 1);
}

Value merge_heads(Builder& b, Value x) {
  if (x->rank() != 4) fail("expected [batch, heads, positions, width], not {}", to_string(x->type));
  return reshape(b, move_axis(b, x, 1, 2), {x->extent(0), x->extent(2), x->extent(1) * x->extent(3)});
}

// A channel's partner is a view, so the rotation is one elementwise op. Halves get an axis of their own. Neighbours
// do not, since a last axis of two elements would leave most lanes of a vector empty.
Value rotate_pairs(Builder& b, Value x, Value cosines, Value sines, bool is_interleaved) {
  expect_floats(x);
  const Expr pairs = cosines->extent(checked_axis(-1, cosines->rank()));
  const Value head = slice(b, x, -1, 0, 2 * pairs);
  const int side_axis = is_interleaved ? -1 : -2;
  const Shape by_side = joined(part(x->shape(), 0, x->rank() - 1), is_interleaved ? Shape{pairs, 2} : Shape{2, pairs});
  const auto as_walked = [&](Value value) {
    return reshape(b, broadcast_to(b, value, by_side), is_interleaved ? head->shape() : by_side);
  };
  const Value sides = reshape(b, head, by_side);
  const Value own = widened(b, as_walked(sides));
  const Value partners = widened(b, as_walked(flip(b, sides, side_axis)));
  const Value is_first = equal(b, as_walked(iota(b, is_interleaved ? Shape{2} : Shape{2, 1}, 0)), 0);
  const auto spread = [&](Value table) { return as_walked(cast(b, unsqueeze(b, table, side_axis), own->dtype())); };
  const Value kept = mul(b, own, spread(cosines));
  const Value crossed = mul(b, where(b, is_first, neg(b, partners), partners), spread(sines));
  const Value turned = reshape(b, cast(b, add(b, kept, crossed), x->dtype()), head->shape());
  return concat(b, {turned, slice(b, x, -1, 2 * pairs, x->extent(-1) - 2 * pairs)}, -1);
}

}  // namespace ferrule::ir
