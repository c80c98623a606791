#pragma once

#include "codegen/backend.hpp"
#include "codegen/cpu/target.hpp"

namespace ferrule::cpu {

/// Measured once in a process, for products whose left operand has this type.
runtime::Limits limits_of(const Target& target, DType lhs, int threads);

}  // namespace ferrule::cpu
