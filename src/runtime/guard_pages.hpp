// Sanitizers cannot see into generated code. So tests rehearse each kernel on copies of its buffers that lie against
// pages which fault: once with each buffer's first byte there, and once with its last.
#pragma once

#include <functional>

#include "base/memory.hpp"
#include "base/number.hpp"

namespace ferrule::runtime {

/// Whether the variable FERRULE_GUARD_PAGES is set.
bool uses_guard_pages();

struct GuardedDevice {
  /// At least so many bytes, with unmapped pages on both sides.
  std::function<Bytes(std::size_t bytes)> allocate;
  std::function<void(void* to, const void* from, std::size_t bytes)> copy;
  std::size_t alignment;  ///< What kernels may assume of a buffer.
};

/// The first arguments are the addresses of buffers, which have these sizes. Those are left as they are.
/// `blocks` keeps the memory for the next call.
void rehearse(const GuardedDevice& device, std::vector<Bytes>& blocks, const Ints& arguments, const Ints& buffer_bytes,
              const std::function<void(const Ints&)>& launch);

/// For host memory.
const GuardedDevice& guarded_host();

}  // namespace ferrule::runtime
