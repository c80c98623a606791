#include "runtime/guard_pages.hpp"

#include <cstdlib>
#include <map>

namespace ferrule::runtime {

bool uses_guard_pages() { return std::getenv("FERRULE_GUARD_PAGES") != nullptr; }

void rehearse(const Driver& driver, CommandList& commands, std::size_t dispatch, const Ints& addresses,
              const Ints& buffer_bytes, Stream stream) {
  // Mapping pages takes far longer than most kernels, so they are kept.
  thread_local std::map<std::pair<const Driver*, std::size_t>, Bytes> blocks;
  for (const bool guards_end : {false, true}) {
    const auto guarded = [&](std::size_t number, std::size_t bytes) {
      Bytes& block = blocks[{&driver, number}];
      if (block.span.size() <= bytes) block = driver.allocate_between_guards(bytes);
      const std::size_t spare = (block.span.size() - bytes) / driver.alignment * driver.alignment;
      return const_cast<std::byte*>(block.span.data()) + (guards_end ? spare : 0);
    };
    Ints moved;
    for (std::size_t i = 0; i < addresses.size(); ++i) {
      const auto bytes = static_cast<std::size_t>(buffer_bytes[i]);
      std::byte* const copy = guarded(i, bytes);
      driver.copy(copy, reinterpret_cast<const void*>(addresses[i]), {bytes}, stream);
      moved.push_back(address_of(copy));
    }
    commands.rehearse(dispatch, moved, stream, guarded(addresses.size(), commands.rehearsal_bytes(dispatch)));
  }
}

}  // namespace ferrule::runtime
