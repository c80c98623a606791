// Functions of floats that no scalar operation gives. Half precision is computed in f32, and rounded once.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

/// True for -0 too.
Value sign_bit(Builder& b, Value x);
Value copy_sign(Builder& b, Value magnitude, Value sign);
/// An integer that orders as IEEE 754's totalOrder does: -NaN first, and -0 before 0.
Value total_order_key(Builder& b, Value x);
/// The float next to `x` on the way to `target`.
Value next_after(Builder& b, Value x, Value target);
/// Rounds to nearest even in a narrower format, which has infinities and no subnormal numbers. The type stays.
Value reduce_precision(Builder& b, Value x, Int exponent_bits, Int mantissa_bits);
Value round_half_away(Builder& b, Value x);

Value cube_root(Builder& b, Value x);
Value atan2(Builder& b, Value y, Value x);
/// sqrt(x^2 + y^2), with no square that could overflow.
Value hypot(Builder& b, Value x, Value y);
Value erfc(Builder& b, Value x);
/// exp(x^2) erfc(x)
Value scaled_erfc(Builder& b, Value x);
Value inverse_erf(Builder& b, Value x);
Value inverse_normal_cdf(Builder& b, Value p);
/// Of the gamma function's magnitude.
Value log_gamma(Builder& b, Value x);
Value digamma(Builder& b, Value x);

/// The integer type of this many bits.
DType integer_type(int bits, bool is_signed);

}  // namespace ferrule::ir
