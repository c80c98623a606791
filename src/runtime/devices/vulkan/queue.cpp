#include "runtime/devices/vulkan/queue.hpp"

#include <chrono>
#include <utility>

namespace ferrule::vulkan {
namespace {

constexpr VkPipelineStageFlags all_work = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags any_access = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT;

void record_barrier(VkCommandBuffer commands, VkPipelineStageFlags later) {
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_MEMORY_WRITE_BIT, any_access};
  vk().CmdPipelineBarrier(commands, all_work, later, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void begin(VkCommandBuffer commands, VkCommandBufferUsageFlags usage) {
  const VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, nullptr, usage};
  check(vk().BeginCommandBuffer(commands, &info), "recording commands");
}

/// Kernels and copies write results to pinned memory, which the host reads once it has waited.
void end(VkCommandBuffer commands) {
  record_barrier(commands, VK_PIPELINE_STAGE_HOST_BIT);
  check(vk().EndCommandBuffer(commands), "recording commands");
}

}  // namespace

// With any wider access than a shader's own, NVIDIA's driver empties more caches, and a small model takes a quarter
// longer.
void record_compute_barrier(VkCommandBuffer commands) {
  constexpr VkPipelineStageFlags shaders = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_SHADER_WRITE_BIT,
                                VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
  vk().CmdPipelineBarrier(commands, shaders, shaders, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

Queue::Queue(VkDevice device, std::uint32_t family, bool polls) : device_(device), family_(family), polls_(polls) {
  vk().GetDeviceQueue(device, family, 0, &handle_);
  const VkSemaphoreTypeCreateInfo timeline{VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO, nullptr,
                                           VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &timeline};
  check(vk().CreateSemaphore(device, &info, nullptr, &finished_), "being opened");
}

CommandBuffer Queue::new_command_buffer() const {
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = family_};
  CommandBuffer made{create(device_, pool, vk().CreateCommandPool, vk().DestroyCommandPool)};
  const VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, made.pool.get(),
                                         VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  check(vk().AllocateCommandBuffers(device_, &info, &made.handle), "recording commands");
  return made;
}

CommandBuffer Queue::record_reusable(const Recording& recording) const {
  CommandBuffer commands = new_command_buffer();
  begin(commands.handle, VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT);
  record_barrier(commands.handle, all_work);
  recording(commands.handle);
  end(commands.handle);
  return commands;
}

void Queue::record(const Recording& recording) {
  const std::scoped_lock lock(mutex_);
  if (!open_.handle) {
    CommandBuffer next;
    if (!spent_.empty() && spent_.front().first <= finished_count()) {
      next = std::move(spent_.front().second);
      spent_.pop_front();
      check(vk().ResetCommandPool(device_, next.pool.get(), 0), "recording commands");
    } else {
      next = new_command_buffer();
    }
    begin(next.handle, VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
    open_ = std::move(next);
  }
  record_barrier(open_.handle, all_work);
  recording(open_.handle);
}

void Queue::flush(VkCommandBuffer last) {
  std::vector<VkCommandBuffer> batch;
  if (open_.handle) {
    batch.push_back(open_.handle);
    spent_.emplace_back(submitted_ + 1, std::exchange(open_, {}));
    end(batch.front());
  }
  if (last) batch.push_back(last);
  if (batch.empty()) return;
  const std::uint64_t number = submitted_ + 1;
  const VkTimelineSemaphoreSubmitInfo signal{.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                             .signalSemaphoreValueCount = 1,
                                             .pSignalSemaphoreValues = &number};
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .pNext = &signal,
                          .commandBufferCount = static_cast<std::uint32_t>(batch.size()),
                          .pCommandBuffers = batch.data(),
                          .signalSemaphoreCount = 1,
                          .pSignalSemaphores = &finished_};
  check(vk().QueueSubmit(handle_, 1, &info, VK_NULL_HANDLE), "running");
  submitted_ = number;
}

void Queue::submit(const CommandBuffer& reusable) {
  {
    const std::scoped_lock lock(mutex_);
    flush(reusable.handle);
  }
  release_finished();
}

void Queue::keep(std::shared_ptr<void> used) {
  const std::scoped_lock lock(mutex_);
  kept_.emplace_back(open_.handle ? submitted_ + 1 : submitted_, std::move(used));
}

void Queue::wait() {
  std::uint64_t last = 0;
  {
    const std::scoped_lock lock(mutex_);
    flush(VK_NULL_HANDLE);
    last = submitted_;
  }
  // A thread that sleeps wakes late, so it first polls.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(polls_ ? 5 : 0);
  while (finished_count() < last && std::chrono::steady_clock::now() < deadline) continue;
  const VkSemaphoreWaitInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &finished_, &last};
  check(vk().WaitSemaphores(device_, &info, UINT64_MAX), "running");
  release_finished();
}

std::uint64_t Queue::finished_count() const {
  std::uint64_t count = 0;
  check(vk().GetSemaphoreCounterValue(device_, finished_, &count), "running");
  return count;
}

void Queue::release_finished() {
  const std::uint64_t finished = finished_count();
  // They die after the lock is released, since their deleters may use the queue.
  std::vector<std::shared_ptr<void>> released;
  const std::scoped_lock lock(mutex_);
  for (; !kept_.empty() && kept_.front().first <= finished; kept_.pop_front())
    released.push_back(std::move(kept_.front().second));
}

}  // namespace ferrule::vulkan
