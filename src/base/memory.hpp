#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace ferrule {

/// Uninitialised memory, aligned to 64 bytes. Large blocks ask for huge pages, which spare weights their TLB misses.
std::shared_ptr<std::byte> allocate(std::size_t bytes);
/// Whether the process's limits leave room for so many more bytes. It touches no page.
bool has_room_for(std::size_t bytes);

template <class Integer>
constexpr Integer ceil_div(Integer count, std::type_identity_t<Integer> divisor)
  requires std::is_integral_v<Integer>
{
  return (count + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer bytes, std::type_identity_t<Integer> multiple)
  requires std::is_integral_v<Integer>
{
  return ceil_div(bytes, multiple) * multiple;
}
/// As a kernel's argument.
inline std::int64_t address_of(const void* pointer) { return reinterpret_cast<std::int64_t>(pointer); }

/// Read-only bytes, and what keeps them alive.
struct Bytes {
  std::span<const std::byte> span;
  std::shared_ptr<const void> owner;

  std::string_view text() const { return {reinterpret_cast<const char*>(span.data()), span.size()}; }
};

/// What a checkout without Git LFS has in place of a large file.
inline bool is_git_lfs_pointer(std::string_view file) { return file.starts_with("version https://git-lfs"); }

/// What is read from it follows later writes to the file. Copy what must outlast the user's call.
Bytes map_file(const std::filesystem::path& path);
Bytes copy_of(const Bytes& bytes);
/// If the bytes are part of a mapped file, they stop being resident until they are read again.
void release_pages(const Bytes& bytes);

}  // namespace ferrule
