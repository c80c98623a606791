// The functions of the C library, on f32 or f64. Each reduces its argument to a short interval, and takes a
// polynomial there. They are within 4 units in the last place, or in f32 for exp, tanh and erf within 4e-7 relatively.
// Infinities, NaN and signed zeros are as in C.
#pragma once

#include "base/scalar.hpp"
#include "codegen/math/real.hpp"

namespace ferrule::math {

/// In f32, results below 1.7e-38 are 0, which avoids the cost of subnormal numbers.
Real exponential(const Real& x);
Real logarithm(const Real& x);
Real power(const Real& x, const Real& y);
Real error_function(const Real& x);

Real hyperbolic_sine(const Real& x);
Real hyperbolic_cosine(const Real& x);
Real hyperbolic_tangent(const Real& x);
Real inverse_hyperbolic_sine(const Real& x);
Real inverse_hyperbolic_cosine(const Real& x);
Real inverse_hyperbolic_tangent(const Real& x);

Real arcsine(const Real& x);
Real arccosine(const Real& x);
Real arctangent(const Real& x);

/// Any of the above that has one argument.
Real function_of(Scalar op, const Real& x);

/// |x| as a number of quarter turns, of which only the low bits count, and a remainder within pi / 4 of zero.
struct ReducedAngle {
  Real rest;
  Register turns;
};
/// `sin`, `cos` or `tan`.
Real periodic_function_of(Scalar op, const Real& x, const ReducedAngle& angle);

// These two are for a processor with fast f64 and a fused multiply-add.

/// Of a formula that leaves rare arguments to the C library: those that are too many periods long to reduce exactly.
struct Partial {
  Real value;
  Flag is_missing;
};
Partial periodic_function_of(Scalar op, const Real& x);
/// `fmod`, which is exact.
Partial truncated_remainder(const Real& x, const Real& y);

}  // namespace ferrule::math
