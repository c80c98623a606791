#include "base/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "base/check.hpp"

namespace ferrule {
namespace {

struct Unmap {
  std::size_t size;
  void operator()(void* mapped) const { munmap(mapped, size); }
};

}  // namespace

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  const bool is_large = bytes >= 2 * huge_page;
  void* memory = nullptr;
  if (posix_memalign(&memory, is_large ? huge_page : 64, std::max<std::size_t>(bytes, 1)) != 0) {
    fail<DeviceError>("out of memory: cannot allocate {} bytes", bytes);
  }
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), std::free};
}

bool has_room_for(std::size_t bytes) {
  void* const pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return false;
  munmap(pages, bytes);
  return true;
}

Bytes map_file(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) fail("cannot open {}: {}", path.string(), std::strerror(errno));
  struct stat status{};
  const bool is_regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  const auto size = static_cast<std::size_t>(status.st_size);
  void* data = is_regular && size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
  const int error = errno;
  close(file);
  if (!is_regular) {
    fail("cannot read {}: it is {}", path.string(), S_ISDIR(status.st_mode) ? "a directory" : "not a regular file");
  }
  if (data == MAP_FAILED && error == ENOMEM) fail<DeviceError>("out of memory: cannot map {}", path.string());
  if (data == MAP_FAILED) fail("cannot read {}: {}", path.string(), std::strerror(error));
  if (!data) return {};
  return {{static_cast<const std::byte*>(data), size}, {data, Unmap{size}}};
}

Bytes copy_of(const Bytes& bytes) {
  const std::shared_ptr<std::byte> copy = allocate(bytes.span.size());
  // In pieces, so that a large file is never resident beside its copy.
  constexpr std::size_t piece = std::size_t{64} << 20;
  for (std::size_t done = 0; done < bytes.span.size(); done += piece) {
    const std::span part = bytes.span.subspan(done, std::min(piece, bytes.span.size() - done));
    std::memcpy(copy.get() + done, part.data(), part.size());
    release_pages({part, bytes.owner});
  }
  return {{copy.get(), bytes.span.size()}, copy};
}

void release_pages(const Bytes& bytes) {
  if (!std::get_deleter<Unmap>(bytes.owner)) return;
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(bytes.span.data()) % getpagesize();
  madvise(const_cast<std::byte*>(bytes.span.data()) - into_page, into_page + bytes.span.size(), MADV_DONTNEED);
}

}  // namespace ferrule
