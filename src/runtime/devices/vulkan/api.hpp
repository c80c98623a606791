// The Vulkan loader, which is opened at run time, so that one build serves machines with and without it.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <memory>
#include <vector>

namespace ferrule::vulkan {

// These two extensions are newer than the headers of some supported systems.
constexpr const char* matrix_extension = "VK_KHR_cooperative_matrix";
constexpr const char* bfloat16_extension = "VK_KHR_shader_bfloat16";
struct Bfloat16Features {
  VkStructureType sType = static_cast<VkStructureType>(1000141000);
  void* pNext = nullptr;
  VkBool32 type = VK_FALSE;
  VkBool32 dotProduct = VK_FALSE;
  VkBool32 cooperativeMatrix = VK_FALSE;
};
struct MatrixFeatures {
  VkStructureType sType = static_cast<VkStructureType>(1000506000);
  void* pNext = nullptr;
  VkBool32 cooperativeMatrix = VK_FALSE;
  VkBool32 robustBufferAccess = VK_FALSE;
};
struct MatrixProperties {
  static constexpr std::uint32_t f16 = 0, f32 = 1, bf16 = 1000141000, subgroup_scope = 3;

  VkStructureType sType = static_cast<VkStructureType>(1000506001);
  void* pNext = nullptr;
  std::uint32_t rows, columns, depth;
  std::uint32_t lhs_type, rhs_type, sum_type, result_type;
  VkBool32 saturates;
  std::uint32_t scope;
};
using PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR = VkResult (*)(VkPhysicalDevice, std::uint32_t*,
                                                                           MatrixProperties*);

// clang-format off
#define FERRULE_VULKAN_FUNCTIONS(F) \
  F(AllocateCommandBuffers) F(AllocateMemory) F(BeginCommandBuffer) F(BindBufferMemory) F(CmdBindPipeline) \
  F(CmdCopyBuffer) F(CmdDispatch) F(CmdFillBuffer) F(CmdPipelineBarrier) F(CmdPushConstants) F(CmdResetQueryPool) \
  F(CmdWriteTimestamp) F(CreateBuffer) F(CreateCommandPool) F(CreateComputePipelines) F(CreateDevice) \
  F(CreatePipelineCache) F(CreatePipelineLayout) F(CreateQueryPool) F(CreateSemaphore) F(CreateShaderModule) \
  F(DestroyBuffer) F(DestroyCommandPool) F(DestroyPipeline) F(DestroyPipelineCache) F(DestroyQueryPool) \
  F(DestroyShaderModule) F(EndCommandBuffer) F(EnumerateDeviceExtensionProperties) F(EnumeratePhysicalDevices) \
  F(FreeMemory) F(GetBufferDeviceAddress) F(GetBufferMemoryRequirements) F(GetDeviceQueue) \
  F(GetPhysicalDeviceCooperativeMatrixPropertiesKHR) F(GetPhysicalDeviceFeatures2) \
  F(GetPhysicalDeviceMemoryProperties2) F(GetPhysicalDeviceProperties2) F(GetPhysicalDeviceQueueFamilyProperties) \
  F(GetPipelineCacheData) F(GetQueryPoolResults) F(GetSemaphoreCounterValue) F(MapMemory) F(QueueSubmit) \
  F(ResetCommandPool) F(WaitSemaphores)
// clang-format on

struct Api {
  VkInstance instance;
#define FERRULE_MEMBER(name) PFN_vk##name name;
  FERRULE_VULKAN_FUNCTIONS(FERRULE_MEMBER)
#undef FERRULE_MEMBER
};

/// Throws `DeviceError` if there is no loader, or it finds no driver.
const Api& vk();

inline bool is_out_of_memory(VkResult result) {
  return result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY;
}
/// Throws `DeviceError` for a failure. `action` reads as in "while it was allocating".
void check(VkResult result, const char* action);

/// Vulkan gives a list in two calls: first its length, and then its items.
template <class Item, class Query>
std::vector<Item> listed(const Query& query) {
  std::uint32_t count = 0;
  query(&count, static_cast<Item*>(nullptr));
  std::vector<Item> items(count);
  query(&count, items.data());
  items.resize(count);
  return items;
}

/// The last copy destroys the object.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <class Handle>
Owned<Handle> own(VkDevice device, Handle handle, void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*)) {
  return {handle, [=](Handle owned) { destroy(device, owned, nullptr); }};
}

template <class Info, class Handle>
Owned<Handle> create(VkDevice device, const Info& info,
                     VkResult (*make)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                     void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*)) {
  Handle handle = VK_NULL_HANDLE;
  check(make(device, &info, nullptr, &handle), "creating an object");
  return own(device, handle, destroy);
}

}  // namespace ferrule::vulkan
