// A device's memory. Vulkan allows few allocations, and makes them slowly, so tensors are ranges of large chunks.
//
// The runtime knows memory only by pointers, and copies between any two. A device's own addresses may equal those of
// host memory, so each chunk stands for a range of the host's: where it is mapped, or else one that is only reserved.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "runtime/device.hpp"
#include "runtime/devices/vulkan/adapter.hpp"

namespace ferrule::vulkan {

class Heap {
 public:
  enum class Kind : std::uint8_t {
    local,     ///< The device's fastest memory.
    pinned,    ///< Host memory that the device can reach.
    imported,  ///< See `import`.
  };
  /// What a pointer means to the device.
  struct Place {
    VkBuffer buffer;
    VkDeviceSize offset;
    VkDeviceAddress address;
  };
  /// Anything larger is a chunk by itself.
  static constexpr std::size_t chunk_bytes = std::size_t{32} << 20;

  Heap(const Adapter& adapter, VkDevice device) : adapter_(adapter), device_(device) {}

  /// Null if the device is full. The range can be given out again as soon as it is freed.
  runtime::Memory allocate(Kind kind, std::size_t bytes);
  /// Lets kernels use these whole pages, for as long as the result lives.
  runtime::Memory import(const Bytes& pages);
  /// Nothing for other host memory.
  std::optional<Place> find(const void* pointer) const;

  /// Takes out the chunks that hold nothing. They go back to the system when the result dies.
  std::vector<runtime::Memory> take_empty_chunks();
  /// It changes whenever a chunk goes, since its pointers may then come to mean another.
  Int generation() const { return generation_; }
  std::size_t spare_bytes(Kind kind) const;

 private:
  struct Chunk;
  /// Null if the device is full.
  std::shared_ptr<Chunk> new_chunk(Kind kind, std::size_t bytes, const void* imported = nullptr) const;
  runtime::Memory take(Chunk& chunk, std::size_t offset, std::size_t bytes);

  const Adapter& adapter_;
  const VkDevice device_;
  mutable std::mutex mutex_;
  std::map<const std::byte*, std::shared_ptr<Chunk>> chunks_;
  std::atomic<Int> generation_ = 0;
};

}  // namespace ferrule::vulkan
