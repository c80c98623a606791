// The scalar ops of `base/scalar.hpp`, on vectors.
#pragma once

#include "base/scalar.hpp"
#include "codegen/cpu/function.hpp"

namespace ferrule::cpu {

/// Booleans are bytes in memory and bits in registers. Half-precision values are f32 in registers.
Type memory_type(DType dtype);
Type register_type(DType dtype);
Operand from_memory(Function& f, const Operand& stored, DType dtype);
Operand to_memory(Function& f, const Operand& value, DType dtype);
/// For an f32 result that the compiler chose to store in a narrower type, where subnormal numbers may become 0.
Operand narrowed(Function& f, const Operand& value, DType storage);
Operand constant(Number number, DType dtype);

Operand apply(Function& f, Scalar op, DType from, DType to, const Operands& operands);
/// Combines the lanes, in an order that depends only on their number.
Operand across_lanes(Function& f, Scalar op, DType dtype, Operand vector);

// On f32. Each is within 4e-7 of the true value, relatively, and passes NaN on.
/// Results below 1.7e-38 are 0, which avoids the cost of subnormal numbers.
Operand exponential(Function& f, const Operand& x);
Operand logarithm(Function& f, const Operand& x);
Operand hyperbolic_tangent(Function& f, const Operand& x);
Operand error_function(Function& f, const Operand& x);

/// Of a formula that leaves rare arguments, such as huge angles and negative bases, to the C library.
struct Partial {
  Operand value;
  Operand is_missing;
};
Partial sine(Function& f, const Operand& x);
Partial cosine(Function& f, const Operand& x);
Partial power(Function& f, const Operand& x, const Operand& y);

}  // namespace ferrule::cpu
