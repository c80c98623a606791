// A device's one queue, which behaves as a CUDA stream does: everything waits for all that came before it.
//
// Copies gather in an open command buffer, and are submitted with the next launch or wait. A timeline semaphore counts
// the submissions that have ended.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "runtime/devices/vulkan/api.hpp"

namespace ferrule::vulkan {

using Recording = std::function<void(VkCommandBuffer)>;

/// It has a pool of its own, so that no thread needs a lock to record or to free it.
struct CommandBuffer {
  Owned<VkCommandPool> pool;
  VkCommandBuffer handle = VK_NULL_HANDLE;
};

/// Later dispatches wait for the earlier ones, and see what they wrote.
void record_compute_barrier(VkCommandBuffer commands);

class Queue {
 public:
  /// A software device needs the core that polling would take.
  Queue(VkDevice device, std::uint32_t family, bool polls);

  /// For `submit` to run any number of times.
  CommandBuffer record_reusable(const Recording& recording) const;

  /// Appends commands that run once.
  void record(const Recording& recording);
  void submit(const CommandBuffer& reusable);
  /// Keeps something alive until all that is now queued has ended.
  void keep(std::shared_ptr<void> used);
  void wait();

 private:
  CommandBuffer new_command_buffer() const;
  /// Submits the open command buffer and then `last`, either of which may be missing. The caller holds the lock.
  void flush(VkCommandBuffer last);
  std::uint64_t finished_count() const;
  void release_finished();

  const VkDevice device_;
  const std::uint32_t family_;
  const bool polls_;
  VkQueue handle_ = VK_NULL_HANDLE;
  VkSemaphore finished_ = VK_NULL_HANDLE;

  std::mutex mutex_;
  std::uint64_t submitted_ = 0;
  CommandBuffer open_;
  // Each with the number of the last submission that may use it.
  std::deque<std::pair<std::uint64_t, CommandBuffer>> spent_;
  std::deque<std::pair<std::uint64_t, std::shared_ptr<void>>> kept_;
};

}  // namespace ferrule::vulkan
