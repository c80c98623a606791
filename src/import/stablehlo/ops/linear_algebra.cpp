// Triangular solves and the Cholesky and LU factorizations, both as ops and as the LAPACK calls that JAX emits for a
// CPU.
#include "import/stablehlo/ops/families.hpp"
#include "ops/factorizations.hpp"
#include "ops/movement.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

Value transposed_if(Builder& b, bool condition, Value x) { return condition ? move_axis(b, x, -1, -2) : x; }

struct Solve {
  bool is_left;
  bool is_lower;
  bool is_transposed;
  bool has_unit_diagonal;
};

// x a = b is the transpose of a' x' = b'.
Value solved(Call& call, const Solve& how) {
  Builder& b = call.b;
  const bool turns = how.is_transposed == how.is_left;
  const Value x = solve_triangular(b, transposed_if(b, turns, call[0]), transposed_if(b, !how.is_left, call[1]),
                                   how.is_lower != turns, how.has_unit_diagonal);
  return transposed_if(b, !how.is_left, x);
}

Value triangular_solve(Call& call) {
  const bool is_transposed = call.attribute("transpose_a").text != "NO_TRANSPOSE";
  return solved(call, {call.flag("left_side"), call.flag("lower"), is_transposed, call.flag("unit_diagonal")});
}

/// LAPACK's options are letters.
bool has_option(const Call& call, std::string_view name, char letter) { return call.integer(name) == letter; }

Value trsm(Call& call) {
  const Value x = solved(call, {has_option(call, "side", 'L'), has_option(call, "uplo", 'L'),
                                !has_option(call, "trans_x", 'N'), has_option(call, "diag", 'U')});
  // Earlier releases of JAX also pass BLAS's factor, alpha.
  return call.size() > 2 ? mul(call.b, x, conformed(call.b, call[2], {})) : x;
}

Value factor_of(Call& call, bool is_lower) {
  return transposed_if(call.b, !is_lower, cholesky(call.b, transposed_if(call.b, !is_lower, call[0])));
}

/// LAPACK's `info`: 0, or the first bad place on the diagonal, counted from 1.
Value first_on_diagonal(Builder& b, Value is_bad) {
  constexpr double none = 0x1p40;
  const Value places = where(b, both(b, is_bad, equal(b, diagonals(b, is_bad), 0)), iota(b, is_bad->shape(), -1), none);
  const Value first = reduce(b, Scalar::min, places, {-2, -1});
  return cast(b, where(b, less(b, first, none), add(b, first, 1), 0), DType::i32);
}

// The other triangle stays as it was.
Items potrf(Call& call) {
  Builder& b = call.b;
  const bool is_lower = has_option(call, "uplo", 'L');
  const Value factor = conformed(b, factor_of(call, is_lower), call[0]->shape());
  const Value is_other = is_lower ? less(b, 0, diagonals(b, factor)) : less(b, diagonals(b, factor), 0);
  return {where(b, is_other, call[0], factor), first_on_diagonal(b, is_nan(b, factor))};
}

Items getrf(Call& call) {
  Builder& b = call.b;
  const auto [factors, pivots] = lu_factors(b, call[0]);
  return {factors, cast(b, add(b, pivots, 1), DType::i32), first_on_diagonal(b, equal(b, factors, 0))};
}

}  // namespace

Converters linear_algebra_ops() {
  return {
      {"@lapack_dgetrf_ffi", {getrf}},
      {"@lapack_dpotrf_ffi", {potrf}},
      {"@lapack_dtrsm_ffi", {trsm}},
      {"@lapack_sgetrf_ffi", {getrf}},
      {"@lapack_spotrf_ffi", {potrf}},
      {"@lapack_strsm_ffi", {trsm}},
      {"stablehlo.cholesky", {[](Call& call) { return factor_of(call, call.flag("lower")); }}},
      {"stablehlo.triangular_solve", {triangular_solve}},
  };
}

}  // namespace ferrule::stablehlo
