#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace ferrule {

/// Uninitialised memory, aligned to 64 bytes. Large blocks ask for huge pages, which spare weights their TLB misses.
std::shared_ptr<std::byte> allocate(std::size_t bytes);

/// Read-only bytes, and what keeps them alive.
struct Bytes {
  std::span<const std::byte> span;
  std::shared_ptr<const void> owner;

  std::string_view text() const { return {reinterpret_cast<const char*>(span.data()), span.size()}; }
};

Bytes map_file(const std::filesystem::path& path);
/// If the bytes are part of a mapped file, they stop being resident until they are read again.
void release_pages(const Bytes& bytes);

}  // namespace ferrule
