// What each physical device offers, and which of that Ferrule asks for.
#pragma once

#include "runtime/devices/vulkan/api.hpp"
#include "runtime/devices/vulkan/code.hpp"

namespace ferrule::vulkan {

struct Adapter {
  VkPhysicalDevice handle;
  VkPhysicalDeviceProperties properties;
  /// Why Ferrule cannot use it. If this is not empty, nothing below is set.
  std::string obstacle;

  /// The best one.
  Target target;
  std::vector<MatrixShape> matrix_shapes;
  int least_subgroup_size = 0;
  int most_subgroup_size = 0;
  Needs offers;
  /// Whether its kernels can work in memory that the process has mapped itself.
  bool imports_host_memory = false;
  bool has_memory_budget = false;
  /// SMs or compute units. Only some drivers tell, so it may be a guess.
  int cores = 0;
  std::size_t max_allocation_bytes = 0;
  std::uint32_t queue_family = 0;
  bool has_timestamps = false;

  std::string name() const { return properties.deviceName; }
  bool is_software() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; }
  /// What this process could still allocate for tensors.
  std::size_t free_bytes() const;
  /// The first type of memory among `allowed` that has these properties.
  std::optional<std::uint32_t> memory_type(std::uint32_t allowed, VkMemoryPropertyFlags wanted) const;
  /// A logical device with one queue. It is never destroyed.
  VkDevice open() const;
};

/// In the order of `vulkan:N`: discrete GPUs, integrated ones, software, and last those that cannot be used.
const std::vector<Adapter>& adapters();

}  // namespace ferrule::vulkan
