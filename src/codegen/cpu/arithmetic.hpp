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

/// The op `exp`, for schedules that have a softmax of their own.
Operand exponential(Function& f, const Operand& x);

}  // namespace ferrule::cpu
