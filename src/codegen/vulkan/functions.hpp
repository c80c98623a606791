// Floats as C has them. Vulkan's own functions may be off by 2^-11, are undefined outside short ranges, and do not
// exist for f64, and even its 6 / 3 need not be 2. So shaders get the formulas of `codegen/math`.
#pragma once

#include "base/scalar.hpp"
#include "codegen/vulkan/shader.hpp"

namespace ferrule::vulkan {

/// `round`, `sqrt`, `div`, `rem`, `pow`, or one of the functions from `exp` to `atanh`.
Value float_function(Scalar op, const Value& a, const Value& b);
/// The device's own, which is within 3 + 2 |x| units in the last place.
Value quick_exp(const Value& x);
/// The same, within a few.
Value quick_root(const Value& x);

}  // namespace ferrule::vulkan
