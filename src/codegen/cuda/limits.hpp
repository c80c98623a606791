#pragma once

#include "codegen/backend.hpp"
#include "runtime/devices/cuda/gpu.hpp"

namespace ferrule::cuda {

/// Measured once in a process, for products whose left operand has this type. The GPU must be in use.
runtime::Limits limits_of(const Gpu& gpu, DType lhs);

}  // namespace ferrule::cuda
