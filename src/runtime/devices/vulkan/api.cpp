#include "runtime/devices/vulkan/api.hpp"

#include <dlfcn.h>

#include "base/check.hpp"

namespace ferrule::vulkan {
namespace {

constexpr const char* advice = "Install the Vulkan driver for your GPU";

Api load_api() {
  void* const library = dlopen("libvulkan.so.1", RTLD_NOW);
  if (!library)
    fail<DeviceError>("device=vulkan needs a Vulkan driver, and none is installed ({}). {}", dlerror(), advice);
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(library, "vkGetInstanceProcAddr"));
  if (!find) fail<DeviceError>("libvulkan.so.1 is no Vulkan loader. {}", advice);

  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Ferrule", .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  Api api{};
  const auto create_instance = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
  const VkResult result = create_instance(&info, nullptr, &api.instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
    fail<DeviceError>("device=vulkan needs a Vulkan driver, and the loader finds none. {}", advice);
  check(result, "starting");
#define FERRULE_LOAD(name) api.name = reinterpret_cast<PFN_vk##name>(find(api.instance, "vk" #name));
  FERRULE_VULKAN_FUNCTIONS(FERRULE_LOAD)
#undef FERRULE_LOAD
  if (!api.WaitSemaphores) fail<DeviceError>("the Vulkan loader, libvulkan.so.1, is older than Vulkan 1.2. Upgrade it");
  return api;
}

}  // namespace

const Api& vk() {
  static const Api loaded = load_api();
  return loaded;
}

void check(VkResult result, const char* action) {
  if (result >= VK_SUCCESS) return;
  if (is_out_of_memory(result)) fail<DeviceError>("the Vulkan device ran out of memory while it was {}", action);
  if (result == VK_ERROR_DEVICE_LOST) {
    fail<DeviceError>(
        "the Vulkan device was lost while it was {}: it was reset or removed, or a kernel outran the system's time "
        "limit. What it held is gone, and only a new process can use it again",
        action);
  }
  fail<DeviceError>("Vulkan failed while it was {} (VkResult {})", action, static_cast<int>(result));
}

}  // namespace ferrule::vulkan
