#include "runtime/devices/vulkan/gpu.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/devices/cpu/driver.hpp"

namespace ferrule::vulkan {
namespace {

// Memory that is not pinned passes through pinned memory, in pieces of this size.
constexpr std::size_t staged_bytes = std::size_t{8} << 20;

const Adapter& usable_adapter(int index) {
  const std::vector<Adapter>& all = adapters();
  if (all.empty()) fail<DeviceError>("device=vulkan needs a GPU, and the Vulkan drivers find none");
  if (index >= std::ssize(all))
    fail<DeviceError>("there is no device vulkan:{}: Vulkan finds {}. `ferrule devices` lists them", index, all.size());
  const Adapter& adapter = all[index];
  if (!adapter.obstacle.empty())
    fail<DeviceError>("vulkan:{} ({}) cannot be used: {}", index, adapter.name(), adapter.obstacle);
  if (index == 0 && adapter.is_software()) {
    fmt::print(stderr,
               "ferrule: Vulkan finds no usable GPU, and takes {}, which is software. device=cpu is far faster\n",
               adapter.name());
  }
  return adapter;
}

}  // namespace

const Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(mutex);
  if (!gpus->contains(index)) gpus->emplace(index, std::unique_ptr<Gpu>(new Gpu(index, usable_adapter(index))));
  return *gpus->at(index);
}

Gpu::Gpu(int index, const Adapter& chosen)
    : Driver({Device::Kind::vulkan, index}),
      adapter(chosen),
      handle(adapter.open()),
      heap(adapter, handle),
      queue(handle, adapter.queue_family, !adapter.is_software()) {
  // Kernels read 16 bytes at a time.
  alignment = 16;
  kept_bindings = 64;
  max_allocation_bytes = adapter.max_allocation_bytes;
  const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(VkDeviceAddress)};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &arguments};
  check(vk().CreatePipelineLayout(handle, &info, nullptr, &layout), "being opened");
}

Gpu::Memory Gpu::allocate_in(Heap::Kind kind, std::size_t bytes) const {
  if (bytes > max_allocation_bytes) {
    fail<DeviceError>("the {} is out of memory: it allocates at most {} bytes in one piece, and {} are needed",
                      adapter.name(), max_allocation_bytes, bytes);
  }
  if (Memory memory = heap.allocate(kind, bytes)) return memory;
  trim();
  if (Memory memory = heap.allocate(kind, bytes)) return memory;
  fail<DeviceError>("the {} is out of memory: cannot allocate {} bytes", adapter.name(), bytes);
}

// Weights and arenas go back to the system at once. Outputs stay with the heap, for the next run.
Gpu::Memory Gpu::allocate(std::size_t bytes) const {
  Memory range = allocate_in(Heap::Kind::local, bytes);
  if (bytes < Heap::chunk_bytes) return range;
  void* const start = range.get();
  return {start, [this, range = std::move(range)](void*) mutable {
            range.reset();
            trim();
          }};
}

Gpu::Memory Gpu::allocate_zeros(std::size_t bytes, Stream) const {
  const std::size_t words = bytes / 4 + 1;
  Memory memory = allocate(words * 4);
  const Heap::Place place = heap.find(memory.get()).value();
  queue.record(
      [&](VkCommandBuffer commands) { vk().CmdFillBuffer(commands, place.buffer, place.offset, words * 4, 0); });
  return memory;
}

std::size_t Gpu::free_bytes() const { return adapter.free_bytes() + heap.spare_bytes(Heap::Kind::local); }

// The next owner would write it from the host, and so not in the order of the queue.
Gpu::Memory Gpu::allocate_pinned(std::size_t bytes) const {
  Memory range = allocate_in(Heap::Kind::pinned, bytes);
  void* const start = range.get();
  return {start, [this, range = std::move(range)](void*) mutable { queue.keep(std::move(range)); }};
}

// Only a software device has pages that we can guard.
Bytes Gpu::allocate_between_guards(std::size_t bytes) const {
  if (adapter.imports_host_memory) {
    const Bytes pages = cpu::driver().allocate_between_guards(bytes);
    return {pages.span, heap.import(pages)};
  }
  const Memory memory = allocate_in(Heap::Kind::local, bytes + alignment);
  return {{static_cast<const std::byte*>(memory.get()), bytes + alignment}, memory};
}

void Gpu::copy(void* to, const void* from, const runtime::Rows& rows, Stream) const {
  if (rows.bytes == 0 || rows.count == 0 || to == from) return;
  auto* const target = static_cast<std::byte*>(to);
  const auto* const source = static_cast<const std::byte*>(from);
  const std::optional<Heap::Place> to_place = heap.find(to);
  const std::optional<Heap::Place> from_place = heap.find(from);
  if (to_place && from_place) return copy_within(*to_place, *from_place, rows);
  if (from_place) return download(target, source, rows);
  if (!to_place) return cpu::driver().copy(to, from, rows, nullptr);
  for (std::size_t row = 0; row < rows.count; ++row)
    upload(target + row * rows.bytes, source + row * rows.stride, rows.bytes);
}

void Gpu::copy_within(const Heap::Place& to, const Heap::Place& from, const runtime::Rows& rows) const {
  const runtime::Rows runs = rows.stride == rows.bytes ? runtime::Rows{rows.bytes * rows.count} : rows;
  std::vector<VkBufferCopy> regions;
  for (std::size_t run = 0; run < runs.count; ++run)
    regions.push_back({from.offset + run * runs.stride, to.offset + run * runs.bytes, runs.bytes});
  queue.record([&](VkCommandBuffer commands) {
    vk().CmdCopyBuffer(commands, from.buffer, to.buffer, static_cast<std::uint32_t>(regions.size()), regions.data());
  });
}

void Gpu::upload(std::byte* to, const std::byte* from, std::size_t bytes) const {
  // Staged pieces pile up until the queue is waited for.
  static thread_local std::size_t piled_bytes = 0;
  for (std::size_t done = 0; done < bytes; done += staged_bytes) {
    const std::size_t piece = std::min(bytes - done, staged_bytes);
    piled_bytes += piece;
    if (piled_bytes > Heap::chunk_bytes) {
      queue.wait();
      piled_bytes = piece;
    }
    const Memory staging = allocate_pinned(piece);
    std::memcpy(staging.get(), from + done, piece);
    copy(to + done, staging.get(), {piece}, nullptr);
  }
}

void Gpu::download(std::byte* to, const std::byte* from, const runtime::Rows& rows) const {
  const Memory staging = allocate_pinned(std::min(rows.bytes, staged_bytes));
  for (std::size_t row = 0; row < rows.count; ++row) {
    for (std::size_t done = 0; done < rows.bytes; done += staged_bytes) {
      const std::size_t piece = std::min(rows.bytes - done, staged_bytes);
      copy(staging.get(), from + row * rows.stride + done, {piece}, nullptr);
      queue.wait();
      std::memcpy(to + row * rows.bytes + done, staging.get(), piece);
    }
  }
}

std::string Gpu::obstacle_to(const runtime::Target& target) const {
  const std::optional<Target> wanted = Target::named(target.name);
  const bool fits =
      wanted && wanted->subgroup_size >= adapter.least_subgroup_size &&
      wanted->subgroup_size <= adapter.most_subgroup_size &&
      (!wanted->matrices || std::ranges::count(adapter.matrix_shapes, *wanted->matrices) > 0) &&
      (!wanted->multiplies_bf16 || (adapter.target.multiplies_bf16 && wanted->matrices == adapter.target.matrices));
  return fits ? "" : fmt::format("the {} is {}", adapter.name(), adapter.target.name());
}

void Gpu::wait_for_all() const noexcept {
  try {
    queue.wait();
  } catch (const DeviceError&) {
    // A lost device runs nothing more, and the next run reports it.
  }
}

void Gpu::trim() const noexcept {
  wait_for_all();
  // Another thread may have queued work on them since.
  if (const auto chunks = heap.take_empty_chunks(); !chunks.empty()) wait_for_all();
}

double Gpu::seconds_of(const Recording& recording) const {
  if (!adapter.has_timestamps) fail<DeviceError>("the {} has no timestamps, so it cannot time kernels", adapter.name());
  const VkQueryPoolCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = 2};
  const Owned<VkQueryPool> pool = create(handle, info, vk().CreateQueryPool, vk().DestroyQueryPool);
  queue.record([&](VkCommandBuffer commands) {
    vk().CmdResetQueryPool(commands, pool.get(), 0, 2);
    vk().CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool.get(), 0);
    recording(commands);
    vk().CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool.get(), 1);
  });
  queue.wait();
  std::array<std::uint64_t, 2> ticks{};
  check(vk().GetQueryPoolResults(handle, pool.get(), 0, 2, sizeof ticks, ticks.data(), sizeof ticks[0],
                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
        "timing a kernel");
  return static_cast<double>(ticks[1] - ticks[0]) * adapter.properties.limits.timestampPeriod * 1e-9;
}

}  // namespace ferrule::vulkan
