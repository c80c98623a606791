// The functions of the C library on vectors, by the formulas of `codegen/math`.
#pragma once

#include "base/scalar.hpp"
#include "codegen/cpu/function.hpp"

namespace ferrule::cpu {

/// `rem`, `pow`, or one of the functions from `exp` to `atanh`.
Operand float_function(Function& f, Scalar op, const Operand& a, const Operand& b);

}  // namespace ferrule::cpu
