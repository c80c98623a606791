#include "runtime/devices/vulkan/heap.hpp"

#include <sys/mman.h>

#include "base/check.hpp"

namespace ferrule::vulkan {
namespace {

constexpr std::size_t range_alignment = 256;
constexpr VkMemoryPropertyFlags coherent = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr auto host_pointer = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

/// Addresses that nothing else in the process will have. Null if there are none left.
runtime::Memory reserve_addresses(std::size_t bytes) {
  void* const start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  return {start, [bytes](void* reserved) { munmap(reserved, bytes); }};
}

}  // namespace

struct Heap::Chunk {
  Kind kind;
  std::size_t bytes;
  std::byte* start = nullptr;
  VkDeviceAddress address = 0;
  std::shared_ptr<const void> host_range;
  Owned<VkDeviceMemory> memory;
  Owned<VkBuffer> buffer;
  std::map<std::size_t, std::size_t> gaps;  ///< The size of the free range at each offset.

  bool is_empty() const { return !gaps.empty() && gaps.begin()->second == bytes; }

  void give_back(std::size_t offset, std::size_t size) {
    if (const auto after = gaps.find(offset + size); after != gaps.end()) size += gaps.extract(after).mapped();
    const auto next = gaps.upper_bound(offset);
    if (next != gaps.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
      std::prev(next)->second += size;
    } else {
      gaps.emplace(offset, size);
    }
  }
};

std::shared_ptr<Heap::Chunk> Heap::new_chunk(Kind kind, std::size_t bytes, const void* imported) const {
  const auto chunk = std::make_shared<Chunk>(Chunk{kind, bytes});
  const VkExternalMemoryBufferCreateInfo external{VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, nullptr,
                                                  host_pointer};
  const VkBufferCreateInfo buffer{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                  .pNext = imported ? &external : nullptr,
                                  .size = bytes,
                                  .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                           VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                           VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  chunk->buffer = create(device_, buffer, vk().CreateBuffer, vk().DestroyBuffer);
  VkMemoryRequirements needs{};
  vk().GetBufferMemoryRequirements(device_, chunk->buffer.get(), &needs);

  // The host reads results from pinned memory, which is slow unless that is cached.
  const VkMemoryPropertyFlags best =
      kind == Kind::local ? VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT : coherent | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  const std::uint32_t type = adapter_.memory_type(needs.memoryTypeBits, best)
                                 .value_or(adapter_.memory_type(needs.memoryTypeBits, coherent).value());
  const VkImportMemoryHostPointerInfoEXT source{VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT, nullptr,
                                                host_pointer, const_cast<void*>(imported)};
  const VkMemoryAllocateFlagsInfo flags{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, imported ? &source : nullptr,
                                        VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo wanted{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, type};
  VkDeviceMemory memory = VK_NULL_HANDLE;
  const VkResult result = vk().AllocateMemory(device_, &wanted, nullptr, &memory);
  if (is_out_of_memory(result)) return nullptr;
  check(result, "allocating");
  chunk->memory = own(device_, memory, vk().FreeMemory);
  check(vk().BindBufferMemory(device_, chunk->buffer.get(), memory, 0), "allocating");
  const VkBufferDeviceAddressInfo which{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, chunk->buffer.get()};
  chunk->address = vk().GetBufferDeviceAddress(device_, &which);

  void* start = const_cast<void*>(imported);
  if (kind == Kind::pinned) check(vk().MapMemory(device_, memory, 0, bytes, 0, &start), "mapping memory");
  if (kind == Kind::local) start = const_cast<void*>((chunk->host_range = reserve_addresses(bytes)).get());
  chunk->start = static_cast<std::byte*>(start);
  return start ? chunk : nullptr;
}

runtime::Memory Heap::take(Chunk& chunk, std::size_t offset, std::size_t bytes) {
  const std::size_t rest = chunk.gaps.extract(offset).mapped() - bytes;
  if (rest > 0) chunk.gaps.emplace(offset + bytes, rest);
  return {chunk.start + offset, [this, &chunk, offset, bytes](void*) {
            const std::scoped_lock lock(mutex_);
            chunk.give_back(offset, bytes);
          }};
}

runtime::Memory Heap::allocate(Kind kind, std::size_t bytes) {
  bytes = round_up(std::max<std::size_t>(bytes, 1), range_alignment);
  const std::scoped_lock lock(mutex_);
  // Best fit. A small tensor must not keep a large chunk from going back.
  Chunk* best = nullptr;
  std::pair<std::size_t, std::size_t> best_gap{0, SIZE_MAX};
  for (const auto& [start, chunk] : chunks_) {
    if (chunk->kind != kind || chunk->bytes > std::max(2 * bytes, chunk_bytes)) continue;
    for (const auto& gap : chunk->gaps) {
      if (gap.second < bytes || gap.second >= best_gap.second) continue;
      best = chunk.get();
      best_gap = gap;
    }
  }
  if (best) return take(*best, best_gap.first, bytes);

  const std::shared_ptr<Chunk> chunk = new_chunk(kind, std::max(bytes, chunk_bytes));
  if (!chunk) return nullptr;
  chunk->gaps.emplace(0, chunk->bytes);
  chunks_.emplace(chunk->start, chunk);
  return take(*chunk, 0, bytes);
}

runtime::Memory Heap::import(const Bytes& pages) {
  const std::shared_ptr<Chunk> chunk = new_chunk(Kind::imported, pages.span.size(), pages.span.data());
  if (!chunk) check(VK_ERROR_OUT_OF_HOST_MEMORY, "importing host memory");
  chunk->host_range = pages.owner;
  chunk->gaps.emplace(0, chunk->bytes);
  const std::scoped_lock lock(mutex_);
  chunks_.emplace(chunk->start, chunk);
  return take(*chunk, 0, chunk->bytes);
}

std::optional<Heap::Place> Heap::find(const void* pointer) const {
  const auto* const wanted = static_cast<const std::byte*>(pointer);
  const std::scoped_lock lock(mutex_);
  const auto after = chunks_.upper_bound(wanted);
  if (after == chunks_.begin()) return std::nullopt;
  const Chunk& chunk = *std::prev(after)->second;
  const auto offset = static_cast<std::size_t>(wanted - chunk.start);
  if (offset >= chunk.bytes) return std::nullopt;
  return Place{chunk.buffer.get(), offset, chunk.address + offset};
}

std::vector<runtime::Memory> Heap::take_empty_chunks() {
  std::vector<runtime::Memory> taken;
  const std::scoped_lock lock(mutex_);
  std::erase_if(chunks_, [&](const auto& entry) {
    if (entry.second->is_empty()) taken.push_back(entry.second);
    return entry.second->is_empty();
  });
  if (!taken.empty()) ++generation_;
  return taken;
}

std::size_t Heap::spare_bytes(Kind kind) const {
  std::size_t total = 0;
  const std::scoped_lock lock(mutex_);
  for (const auto& [start, chunk] : chunks_) total += chunk->kind == kind && chunk->is_empty() ? chunk->bytes : 0;
  return total;
}

}  // namespace ferrule::vulkan
