// A program's shaders, as the device's driver has compiled them. That takes long, so it is done only for the schedules
// that are asked for, and its results are kept on disk.
#pragma once

#include "runtime/devices/vulkan/gpu.hpp"

namespace ferrule::vulkan {

class Pipelines {
 public:
  Pipelines(const Gpu& gpu, int subgroup_size, runtime::CachingCompiler cache)
      : gpu_(gpu), subgroup_size_(subgroup_size), cache_(std::move(cache)) {}

  /// Several threads may ask at once.
  std::vector<VkPipeline> of(const std::vector<const Schedule*>& schedules) const;

 private:
  /// `cached` is what a `VkPipelineCache` held after this shader alone. It is filled in if it is empty.
  Owned<VkPipeline> compile(const std::string& spirv, std::string& cached) const;

  const Gpu& gpu_;
  const int subgroup_size_;
  const runtime::CachingCompiler cache_;
  mutable std::mutex mutex_;
  mutable std::map<const Schedule*, Owned<VkPipeline>> compiled_;
};

}  // namespace ferrule::vulkan
