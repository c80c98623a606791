#include "runtime/guard_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "base/check.hpp"

namespace ferrule::runtime {
namespace {

// Wide enough to catch an access that is off by a whole row or image. It takes only addresses.
constexpr std::size_t guard_bytes = std::size_t{64} << 20;

Bytes allocate_between_guards(std::size_t bytes) {
  const std::size_t page = getpagesize();
  const std::size_t usable = (bytes / page + 1) * page;
  const std::size_t total = usable + 2 * guard_bytes;
  void* const pages = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::byte* const start = static_cast<std::byte*>(pages) + guard_bytes;
  if (pages == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE) != 0)
    fail<DeviceError>("out of memory: cannot allocate {} bytes between guard pages", bytes);
  return {{start, usable}, {pages, [total](void* mapped) { munmap(mapped, total); }}};
}

}  // namespace

bool uses_guard_pages() { return std::getenv("FERRULE_GUARD_PAGES") != nullptr; }

void rehearse(const GuardedDevice& device, std::vector<Bytes>& blocks, const Ints& arguments, const Ints& buffer_bytes,
              const std::function<void(const Ints&)>& launch) {
  blocks.resize(std::max(blocks.size(), buffer_bytes.size()));
  for (const bool guards_end : {false, true}) {
    Ints moved = arguments;
    for (std::size_t i = 0; i < buffer_bytes.size(); ++i) {
      const auto bytes = static_cast<std::size_t>(buffer_bytes[i]);
      if (blocks[i].span.size() <= bytes) blocks[i] = device.allocate(bytes);
      const std::size_t spare = (blocks[i].span.size() - bytes) / device.alignment * device.alignment;
      auto* const copy = const_cast<std::byte*>(blocks[i].span.data()) + (guards_end ? spare : 0);
      if (bytes > 0) device.copy(copy, reinterpret_cast<const void*>(arguments[i]), bytes);
      moved[i] = reinterpret_cast<Int>(copy);
    }
    launch(moved);
  }
}

const GuardedDevice& guarded_host() {
  static const GuardedDevice host{allocate_between_guards, std::memcpy, 1};
  return host;
}

}  // namespace ferrule::runtime
