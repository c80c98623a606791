// Short names for what compositions do all the time.
#pragma once

#include <algorithm>
#include <limits>

#include "ops/rules.hpp"

namespace ferrule::ir {

constexpr double infinity = std::numeric_limits<double>::infinity();

// Shapes.
inline Shape axes_from(Value x, int first) { return part(x->shape(), std::min(first, x->rank()), x->rank()); }
inline Shape with_extent(Shape shape, Int axis, Expr extent) {
  shape[checked_axis(axis, std::ssize(shape))] = extent;
  return shape;
}
inline Value flattened(Builder& b, Value x) { return reshape(b, x, {x->elements()}); }
/// A vector, shaped to broadcast along `axis` of a tensor with `rank` axes.
inline Value along(Builder& b, Value vector, Int axis, Int rank) {
  return reshape(b, vector, with_extent(Shape(rank, 1), axis, vector->elements()));
}
/// One position along an axis, which disappears.
inline Value pick(Builder& b, Value x, Int axis, Expr position) {
  return squeeze(b, slice(b, x, axis, position, 1), axis);
}

// Leaves.
/// A size as a number with no axes.
inline Value number(Builder& b, Expr size, DType dtype = DType::i64) { return cast(b, index(b, {}, size), dtype); }
/// 0, 1... as a vector.
inline Value arange(Builder& b, Expr length, DType dtype = DType::i64) { return cast(b, iota(b, {length}, 0), dtype); }

// Elementwise.
inline Value abs(Builder& b, Value x) { return map(b, Scalar::abs, {x}); }
inline Value floor(Builder& b, Value x) { return map(b, Scalar::floor, {x}); }
inline Value ceil(Builder& b, Value x) { return map(b, Scalar::ceil, {x}); }
inline Value round(Builder& b, Value x) { return map(b, Scalar::round, {x}); }
inline Value square(Builder& b, Value x) { return mul(b, x, x); }
inline Value differ(Builder& b, Operand x, Operand y) { return map(b, Scalar::ne, {x, y}); }
/// Of two operands, a null one is left out.
inline Value combine_present(Builder& b, Scalar op, Value x, Value y) {
  if (x && y) return map(b, op, {x, y});
  return x ? x : y;
}
inline Value plus(Builder& b, Value x, Value y) { return combine_present(b, Scalar::add, x, y); }
inline Value both(Builder& b, Value x, Value y) { return combine_present(b, Scalar::bit_and, x, y); }
inline Value either(Builder& b, Value x, Value y) { return combine_present(b, Scalar::bit_or, x, y); }
inline Value between(Builder& b, Value x, Operand low, Operand high) {
  return both(b, less_equal(b, low, x), less_equal(b, x, high));
}
/// Half precision becomes f32, so that a formula of several steps rounds once, and its squares and sums have room.
inline Value widened(Builder& b, Value x) { return is_half(x->dtype()) ? cast(b, x, DType::f32) : x; }
/// What a mean sums and counts in: also for integers, a type with room.
inline DType type_of_sums(DType dtype) {
  if (is_half(dtype)) return DType::f32;
  return is_float(dtype) || dtype == DType::u64 ? dtype : DType::i64;
}
inline Value as_terms(Builder& b, Value x) { return cast(b, x, type_of_sums(x->dtype())); }
/// What real arithmetic on this type is done in.
inline DType real_type_for(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

/// For a formula whose fractions an integer type would silently cut off.
inline void expect_floats(Value x) {
  if (!is_float(x->dtype())) fail("expected floats, not {}", to_string(x->type));
}

}  // namespace ferrule::ir
