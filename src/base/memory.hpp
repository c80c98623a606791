#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace ferrule {

/// Sanitizers cannot see into generated code. In their builds each buffer that a kernel gets ends at a page that
/// faults.
#ifdef FERRULE_GUARD_PAGES
constexpr bool guards_buffers = true;
#else
constexpr bool guards_buffers = false;
#endif

/// Uninitialised memory, aligned to 64 bytes. Large blocks ask for huge pages, which spare weights their TLB misses.
std::shared_ptr<std::byte> allocate(std::size_t bytes);

/// Read-only bytes, and what keeps them alive.
struct Bytes {
  std::span<const std::byte> span;
  std::shared_ptr<const void> owner;

  std::string_view text() const { return {reinterpret_cast<const char*>(span.data()), span.size()}; }
};

/// What a checkout without Git LFS has in place of a large file.
inline bool is_git_lfs_pointer(std::string_view file) { return file.starts_with("version https://git-lfs"); }

Bytes map_file(const std::filesystem::path& path);
/// If the bytes are part of a mapped file, they stop being resident until they are read again.
void release_pages(const Bytes& bytes);

}  // namespace ferrule
