// Arithmetic that takes several scalar operations.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

/// Applies a binary op from left to right. In a minimum or a maximum, a tie shares the gradient.
Value fold(Builder& b, Scalar op, const Values& operands);
/// -1 or 1. Zeros and NaN stay as they are.
Value sign(Builder& b, Value x);
/// As Python's `%`: the sign is the divisor's. A zero keeps the dividend's.
Value remainder(Builder& b, Value x, Value divisor);
/// Exact for integers, where it wraps as a product does, and a negative exponent gives the quotient's whole part.
Value power(Builder& b, Value base, Value exponent);
/// A float, rounded towards zero. What the type cannot hold gives its nearest end, and NaN gives 0.
Value saturated_integer(Builder& b, Value x, DType to);

}  // namespace ferrule::ir
