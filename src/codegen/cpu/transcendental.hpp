// The functions of the C library, on vectors of f32 or f64. Each reduces its argument to a short interval, and takes a
// polynomial there. They are within 4 units in the last place, or in f32 for exp, tanh and erf within 4e-7 relatively.
// Infinities, NaN and signed zeros are as in C.
#pragma once

#include "codegen/cpu/real.hpp"

namespace ferrule::cpu {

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

/// Of a formula that leaves rare arguments to the C library: those that are too many periods long to reduce exactly.
struct Partial {
  Real value;
  Flag is_missing;
};
Partial sine(const Real& x);
Partial cosine(const Real& x);
Partial tangent(const Real& x);
/// `fmod`, which is exact.
Partial truncated_remainder(const Real& x, const Real& y);

}  // namespace ferrule::cpu
