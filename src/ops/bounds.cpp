#include "ops/bounds.hpp"

#include "ops/primitives.hpp"

namespace ferrule::ir {
namespace {

constexpr int max_depth = 10;

/// On which side of a range a value is known not to be.
struct Known {
  bool is_nonnegative = false;
  bool is_at_most_last = false;
};

Known known_of(Expr e, Expr last) {
  return {e == last || sym::known_nonnegative(e), e == 0 || sym::known_at_most(e, last)};
}

Known known_of(Value x, Expr last, int depth) {
  if (depth > max_depth || !is_signed_integer(x->dtype())) return {};
  if (const auto number = uniform_value(x)) return known_of(number->integer, last);
  if (x->is(op::index)) return known_of(x->get<Exprs>("value").front(), last);
  const auto operand = [&](std::size_t position) { return known_of(x->input(position), last, depth + 1); };
  const bool only_moves = x->is(op::view) ? view_of(x).guards.empty() : x->is(op::contiguous);
  if (only_moves || (is_map(x, Scalar::cast) && size_of(x->input(0)->dtype()) <= size_of(x->dtype())))
    return operand(0);
  if (!is_map(x, Scalar::min) && !is_map(x, Scalar::max) && !is_map(x, Scalar::bit_and)) return {};
  const Known a = operand(0);
  const Known b = operand(1);
  if (is_map(x, Scalar::min)) return {a.is_nonnegative && b.is_nonnegative, a.is_at_most_last || b.is_at_most_last};
  return {a.is_nonnegative || b.is_nonnegative, is_map(x, Scalar::max) && a.is_at_most_last && b.is_at_most_last};
}

}  // namespace

bool is_within(Value indices, Expr extent) {
  const Known known = known_of(indices, extent - 1, 0);
  return known.is_nonnegative && known.is_at_most_last;
}

}  // namespace ferrule::ir
