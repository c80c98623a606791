// The back end for every vendor's GPU: it writes compute shaders in SPIR-V, which the device's driver compiles.
#pragma once

#include "codegen/backend.hpp"

namespace ferrule::vulkan {

std::unique_ptr<codegen::Backend> make_backend(const CompileOptions& options);

/// What the device can do at best: multiply with nothing to wait for, and copy memory.
runtime::Limits limits_of(int device_index, DType lhs);

}  // namespace ferrule::vulkan
