// The one table of elementwise operations, and what each of them means.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "base/number.hpp"

namespace ferrule {

/// Integer `div` and `rem` round towards zero, and give 0 for a zero divisor. `min` and `max` pass NaN on. `round`
/// breaks ties to even. A shift by the width or more leaves only the sign. The bit operations also serve booleans.
enum class Scalar : std::uint8_t {
  // clang-format off
  cast, bitcast, neg, abs, bit_not,
  sqrt, floor, ceil, round, exp, log, tanh, erf, sin, cos, tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh,
  add, sub, mul, div, rem, pow, min, max, bit_and, bit_or, bit_xor, shift_left, shift_right,
  eq, ne, lt, le,
  select,
  // clang-format on
};

enum class Domain : std::uint8_t { any, numbers, floats, integers, bits };

struct ScalarInfo {
  std::string_view name;
  int arity;
  Domain domain;
  int cost;  ///< Roughly, in additions.
};

const ScalarInfo& info_of(Scalar op);
std::optional<Scalar> scalar_named(std::string_view name);
inline bool is_comparison(Scalar op) { return op >= Scalar::eq && op <= Scalar::le; }
bool contains(Domain domain, DType dtype);

/// The reference meaning. `from` is the type of the last operand.
Number evaluate(Scalar op, DType from, DType to, std::span<const Number> operands);
/// Where a reduction by `op` starts.
Number identity_of(Scalar op, DType dtype);

}  // namespace ferrule
