#include "runtime/devices/vulkan/pipelines.hpp"

#include <algorithm>

namespace ferrule::vulkan {

Owned<VkPipeline> Pipelines::compile(const std::string& spirv, std::string& cached) const {
  const VkDevice device = gpu_.handle;
  const VkShaderModuleCreateInfo code{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                      .codeSize = spirv.size(),
                                      .pCode = reinterpret_cast<const std::uint32_t*>(spirv.data())};
  const auto module = create(device, code, vk().CreateShaderModule, vk().DestroyShaderModule);
  const VkPipelineCacheCreateInfo contents{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                           .initialDataSize = cached.size(),
                                           .pInitialData = cached.data()};
  const auto cache = create(device, contents, vk().CreatePipelineCache, vk().DestroyPipelineCache);

  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr,
      static_cast<std::uint32_t>(subgroup_size_)};
  const bool has_choice = gpu_.adapter.least_subgroup_size < gpu_.adapter.most_subgroup_size;
  const VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                         .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                   .pNext = has_choice ? &size : nullptr,
                                                   .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                                                   .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                   .module = module.get(),
                                                   .pName = "main"},
                                         .layout = gpu_.layout};
  VkPipeline made = VK_NULL_HANDLE;
  check(vk().CreateComputePipelines(device, cache.get(), 1, &info, nullptr, &made), "compiling a kernel");
  Owned<VkPipeline> pipeline = own(device, made, vk().DestroyPipeline);
  if (!cached.empty()) return pipeline;

  std::size_t bytes = 0;
  check(vk().GetPipelineCacheData(device, cache.get(), &bytes, nullptr), "compiling a kernel");
  cached.resize(bytes);
  check(vk().GetPipelineCacheData(device, cache.get(), &bytes, cached.data()), "compiling a kernel");
  cached.resize(bytes);
  return pipeline;
}

std::vector<VkPipeline> Pipelines::of(const std::vector<const Schedule*>& schedules) const {
  const std::scoped_lock lock(mutex_);
  std::vector<const Schedule*> missing;
  std::vector<std::string> sources;
  // The cache's threads each fill in entries of their own.
  std::map<std::string_view, Owned<VkPipeline>> by_source;
  for (const Schedule* schedule : schedules) {
    if (compiled_.contains(schedule)) continue;
    missing.push_back(schedule);
    if (by_source.emplace(schedule->spirv, nullptr).second) sources.push_back(schedule->spirv);
  }

  std::vector<std::string> cached(sources.size());
  if (cache_ && !sources.empty()) {
    const VkPhysicalDeviceProperties& device = gpu_.adapter.properties;
    const std::string recipe =
        fmt::format("Vulkan {} {} {} {}", device.vendorID, device.deviceID, device.pipelineCacheUUID, subgroup_size_);
    cached = cache_(sources, recipe, [&](const std::string& source) {
      std::string contents;
      by_source.at(source) = compile(source, contents);
      return contents;
    });
  }
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (Owned<VkPipeline>& pipeline = by_source.at(sources[i]); !pipeline) pipeline = compile(sources[i], cached[i]);
  }
  for (const Schedule* schedule : missing) compiled_[schedule] = by_source.at(schedule->spirv);

  std::vector<VkPipeline> handles;
  for (const Schedule* schedule : schedules) handles.push_back(compiled_.at(schedule).get());
  return handles;
}

}  // namespace ferrule::vulkan
