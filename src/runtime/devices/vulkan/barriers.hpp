// Vulkan lets dispatches overlap unless a barrier stands between them, and a barrier drains the device. So one stands
// only where a dispatch depends on another since the last.
#pragma once

#include "runtime/device.hpp"

namespace ferrule::vulkan {

/// For each dispatch, whether it needs a barrier before it: it reads bytes that an earlier one writes, or writes bytes
/// that one reads or writes. All that use scratch memory write the same.
std::vector<bool> barriers_before(std::span<const runtime::Dispatch> dispatches,
                                  std::span<const runtime::Kernel> kernels, const std::vector<bool>& uses_scratch);

}  // namespace ferrule::vulkan
