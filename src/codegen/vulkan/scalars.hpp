// The scalar ops of `base/scalar.hpp`, on registers.
#pragma once

#include "base/scalar.hpp"
#include "codegen/vulkan/elements.hpp"

namespace ferrule::vulkan {

/// Where results are stored in half precision, f32 may use the device's quicker exponential, division and root.
enum class Accuracy : std::uint8_t { full, half };

/// `from` is the type of the last operand.
Value operation(Scalar op, DType from, DType to, const Values& operands, Accuracy accuracy = Accuracy::full);

/// Combines two partial results of a reduction.
using Combine = std::function<Value(const Value&, const Value&)>;
Combine combining_by(Scalar op, DType dtype);

/// Kahan summation: gives total + term, and updates what the sum has lost to rounding.
Value add_compensated(const Value& total, const Value& term, const Variable& lost);

}  // namespace ferrule::vulkan
