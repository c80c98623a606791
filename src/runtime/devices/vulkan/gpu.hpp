// The driver for Vulkan. There is one queue, so streams are ignored.
#pragma once

#include "runtime/devices/vulkan/heap.hpp"
#include "runtime/devices/vulkan/queue.hpp"

namespace ferrule::vulkan {

class Gpu final : public runtime::Driver {
 public:
  using Memory = runtime::Memory;
  using Stream = runtime::Stream;

  /// Throws `DeviceError` if there is no such device, or it cannot be used.
  static const Gpu& at(int index);

  Memory allocate(std::size_t bytes) const override;
  Memory allocate_zeros(std::size_t bytes, Stream) const override;
  std::size_t free_bytes() const override;
  Memory allocate_on(Stream, std::size_t bytes) const override { return allocate_in(Heap::Kind::local, bytes); }
  Memory allocate_pinned(std::size_t bytes) const override;
  Bytes allocate_between_guards(std::size_t bytes) const override;
  void copy(void* to, const void* from, const runtime::Rows& rows, Stream) const override;

  std::string obstacle_to(const runtime::Target& target) const override;
  std::unique_ptr<runtime::Module> load(const runtime::Program& program,
                                        const runtime::ModuleSettings& settings) const override;

  void order(Stream, Stream) const override {}
  void wait(Stream) const override { queue.wait(); }
  void wait_for_all() const noexcept override;
  void trim() const noexcept override;

  /// Runs commands to their end, and gives the time that they took on the device.
  double seconds_of(const Recording& recording) const;

  const Adapter& adapter;
  const VkDevice handle;
  /// Of every pipeline.
  VkPipelineLayout layout = VK_NULL_HANDLE;
  mutable Heap heap;
  mutable Queue queue;

 private:
  Gpu(int index, const Adapter& chosen);

  Memory allocate_in(Heap::Kind kind, std::size_t bytes) const;
  void copy_within(const Heap::Place& to, const Heap::Place& from, const runtime::Rows& rows) const;
  void upload(std::byte* to, const std::byte* from, std::size_t bytes) const;
  void download(std::byte* to, const std::byte* from, const runtime::Rows& rows) const;
};

}  // namespace ferrule::vulkan
