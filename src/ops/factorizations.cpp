#include "ops/factorizations.hpp"

#include "ops/host.hpp"
#include "ops/movement.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

void expect_matrices(Value a) {
  expect_floats(a);
  if (a->rank() < 2) fail("expected matrices, not {}", to_string(a->type));
}

Expr side_of(Builder& b, Value a) {
  expect_matrices(a);
  return b.unify(a->extent(-1), a->extent(-2), fmt::format("{} is not square", to_string(a->type)));
}

/// Beyond a few steps this is a loop with a condition, which is never unrolled: each step would compile to kernels of
/// its own.
Values for_each_step(Builder& b, Expr count, const Values& initial,
                     const std::function<Values(Builder&, Value step, const Values& carried)>& body) {
  constexpr Int most_unrolled = 4;
  if (const std::optional<Int> steps = count.constant(); steps && *steps <= most_unrolled) {
    Values carried = initial;
    for (Int step = 0; step < *steps; ++step) carried = body(b, number(b, step), carried);
    return carried;
  }
  return loop(b, number(b, count), nullptr, initial, [&](Builder& inner, Value step, const Values& carried) {
    return LoopStep{less(inner, step, number(inner, count - 1)), body(inner, step, carried)};
  });
}

// These keep the axis that they take one position of.
Value row_at(Builder& b, Value a, Value position) { return unsqueeze(b, take(b, a, position, -2), -2); }
Value column_at(Builder& b, Value a, Value position) { return unsqueeze(b, take(b, a, position, -1), -1); }
Value row_numbers(Builder& b, Value a) { return iota(b, {a->extent(-2), 1}, 0); }
Value column_numbers(Builder& b, Value a) { return iota(b, {a->extent(-1)}, 0); }

}  // namespace

// Forward or back substitution.
Value solve_triangular(Builder& b, Value a, Value rhs, bool is_lower, bool has_unit_diagonal) {
  expect_matrices(rhs);
  const Expr side = side_of(b, a);
  const std::string complaint = fmt::format("cannot solve {} for {}", to_string(a->type), to_string(rhs->type));
  if (a->rank() != rhs->rank()) fail("{}", complaint);
  for (int axis = 0; axis + 1 < a->rank(); ++axis) b.unify(a->extent(axis), rhs->extent(axis), complaint);
  a = with_shape(b, a, with_extent(rhs->shape(), -1, rhs->extent(-2)));
  const auto substitute = [&](Builder& inner, Value step, const Values& carried) -> Values {
    const Value x = carried.front();
    const Value i = is_lower ? step : sub(inner, number(inner, side - 1), step);
    const Value weights = move_axis(inner, row_at(inner, a, i), -1, -2);
    const Value is_solved = is_lower ? less(inner, row_numbers(inner, x), i) : less(inner, i, row_numbers(inner, x));
    const Value known = reduce(inner, Scalar::add, where(inner, is_solved, mul(inner, weights, x), 0), {-2}, true);
    Value row = sub(inner, row_at(inner, rhs, i), known);
    if (!has_unit_diagonal) row = div(inner, row, row_at(inner, weights, i));
    return {update_slice(inner, x, row, i, -2)};
  };
  return for_each_step(b, side, {full(b, rhs->shape(), 0, rhs->dtype())}, substitute).front();
}

// The Cholesky-Crout order: column j follows from the columns before it. Those after it are still zeros.
Value cholesky(Builder& b, Value a) {
  const Expr side = side_of(b, a);
  a = with_shape(b, a, with_extent(with_extent(a->shape(), -1, side), -2, side));
  const auto add_column = [&](Builder& inner, Value j, const Values& carried) -> Values {
    const Value factor = carried.front();
    const Value known = reduce(inner, Scalar::add, mul(inner, factor, row_at(inner, factor, j)), {-1}, true);
    const Value rest = sub(inner, column_at(inner, a, j), known);
    const Value column = div(inner, rest, sqrt(inner, row_at(inner, rest, j)));
    return {update_slice(inner, factor, where(inner, less(inner, row_numbers(inner, a), j), 0, column), j, -1)};
  };
  return for_each_step(b, side, {full(b, a->shape(), 0, a->dtype())}, add_column).front();
}

LuFactors lu_factors(Builder& b, Value a, bool has_partial_pivoting) {
  expect_matrices(a);
  const Expr steps = sym::min(a->extent(-2), a->extent(-1));
  const auto eliminate = [&](Builder& inner, Value k, const Values& carried) -> Values {
    const Value rows = row_numbers(inner, a);
    const Value columns = column_numbers(inner, a);
    const Value is_excluded = has_partial_pivoting ? less(inner, rows, k) : differ(inner, rows, k);
    const Value candidates = where(inner, is_excluded, -1, abs(inner, column_at(inner, carried[0], k)));
    const Value chosen = arg_extremum(inner, Scalar::max, candidates, -2, true);
    const Value source = where(inner, equal(inner, rows, k), chosen, where(inner, equal(inner, rows, chosen), k, rows));
    const Value x = take_along(inner, carried[0], broadcast_to(inner, source, a->shape()), -2);

    const Value column = column_at(inner, x, k);
    const Value pivot = row_at(inner, column, k);
    // Below a pivot of 0 there are only zeros.
    const Value multipliers = div(inner, column, where(inner, equal(inner, pivot, 0), 1, pivot));
    const Value reduced = sub(inner, x, mul(inner, multipliers, row_at(inner, x, k)));
    const Value changes = both(inner, less(inner, k, rows), less_equal(inner, k, columns));
    return {where(inner, changes, where(inner, equal(inner, columns, k), multipliers, reduced), x),
            update_slice(inner, carried[1], squeeze(inner, chosen, -1), k, -1)};
  };
  const Value no_pivots = full(b, joined(part(a->shape(), 0, a->rank() - 2), {steps}), 0, DType::i64);
  const Values results = for_each_step(b, steps, {a, no_pivots}, eliminate);
  return {results[0], results[1]};
}

}  // namespace ferrule::ir
