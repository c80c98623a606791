// Sanitizers cannot see into generated code. So tests rehearse each kernel on copies of its buffers that lie against
// pages which fault: once with each buffer's first byte there, and once with its last.
#pragma once

#include "runtime/device.hpp"

namespace ferrule::runtime {

/// Whether the variable FERRULE_GUARD_PAGES is set.
bool uses_guard_pages();

/// The dispatch's buffers have these addresses and sizes, and are left as they are.
void rehearse(const Driver& driver, CommandList& commands, std::size_t dispatch, const Ints& addresses,
              const Ints& buffer_bytes, Stream stream);

}  // namespace ferrule::runtime
