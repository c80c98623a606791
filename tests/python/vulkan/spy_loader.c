// Stands in for Vulkan's loader, and passes each call on to the real one. It counts some, and the variable FAULT makes
// the device lack something or fail.
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

int reusable_recordings, compute_barriers, pipelines, cached_pipelines;

static PFN_vkGetInstanceProcAddr find;
static VkInstance instance;

#define REAL(name) ((PFN_##name)find(instance, #name))

static int has_fault(const char* name) { return getenv("FAULT") && strcmp(getenv("FAULT"), name) == 0; }

static VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* batches, VkFence fence) {
  return has_fault("lost") ? VK_ERROR_DEVICE_LOST : REAL(vkQueueSubmit)(queue, count, batches, fence);
}

static VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks* callbacks,
                         VkDeviceMemory* memory) {
  if (has_fault("full") && info->allocationSize > 100 << 20) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  return REAL(vkAllocateMemory)(device, info, callbacks, memory);
}

static void get_features(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* features) {
  REAL(vkGetPhysicalDeviceFeatures2)(device, features);
  if (has_fault("no f64")) features->features.shaderFloat64 = VK_FALSE;
  if (has_fault("no i64")) features->features.shaderInt64 = VK_FALSE;
}

static void get_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties2* properties) {
  REAL(vkGetPhysicalDeviceProperties2)(device, properties);
  VkPhysicalDeviceVulkan11Properties* more = properties->pNext;
  if (has_fault("small pieces") && more && more->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES)
    more->maxMemoryAllocationSize = 48 << 20;
}

static VkResult begin(VkCommandBuffer commands, const VkCommandBufferBeginInfo* info) {
  reusable_recordings += (info->flags & VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT) == 0;
  return REAL(vkBeginCommandBuffer)(commands, info);
}

static void barrier(VkCommandBuffer commands, VkPipelineStageFlags earlier, VkPipelineStageFlags later,
                    VkDependencyFlags flags, uint32_t count, const VkMemoryBarrier* barriers, uint32_t buffer_count,
                    const VkBufferMemoryBarrier* buffers, uint32_t image_count, const VkImageMemoryBarrier* images) {
  compute_barriers += earlier == VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
  const PFN_vkCmdPipelineBarrier real = REAL(vkCmdPipelineBarrier);
  real(commands, earlier, later, flags, count, barriers, buffer_count, buffers, image_count, images);
}

static VkResult create_cache(VkDevice device, const VkPipelineCacheCreateInfo* info,
                             const VkAllocationCallbacks* callbacks, VkPipelineCache* cache) {
  __atomic_add_fetch(&pipelines, 1, __ATOMIC_RELAXED);
  __atomic_add_fetch(&cached_pipelines, info->initialDataSize > 0, __ATOMIC_RELAXED);
  return REAL(vkCreatePipelineCache)(device, info, callbacks, cache);
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance given, const char* name) {
  static const struct {
    const char* name;
    PFN_vkVoidFunction function;
  } spies[] = {{"vkQueueSubmit", (PFN_vkVoidFunction)submit},
               {"vkAllocateMemory", (PFN_vkVoidFunction)allocate},
               {"vkGetPhysicalDeviceFeatures2", (PFN_vkVoidFunction)get_features},
               {"vkGetPhysicalDeviceProperties2", (PFN_vkVoidFunction)get_properties},
               {"vkBeginCommandBuffer", (PFN_vkVoidFunction)begin},
               {"vkCmdPipelineBarrier", (PFN_vkVoidFunction)barrier},
               {"vkCreatePipelineCache", (PFN_vkVoidFunction)create_cache}};
  find = (PFN_vkGetInstanceProcAddr)dlsym(dlopen(REAL_LOADER, RTLD_NOW), "vkGetInstanceProcAddr");
  if (given) instance = given;
  for (size_t i = 0; i < sizeof spies / sizeof *spies; ++i) {
    if (strcmp(name, spies[i].name) == 0) return spies[i].function;
  }
  return find(given, name);
}
