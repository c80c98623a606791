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

}  // namespace ferrule::ir
