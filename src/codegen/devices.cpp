// Lists the machine's devices, as each back end sees them.
#include "ferrule/devices.hpp"

#include "codegen/backend.hpp"
#include "runtime/cores.hpp"
#include "runtime/devices/cuda/gpu.hpp"
#include "runtime/devices/vulkan/adapter.hpp"

namespace ferrule {
namespace {

std::vector<DeviceInfo> cuda_devices() {
  int count = 0;
  cuda::api().initialize(0);
  cuda::api().device_count(&count);
  std::vector<DeviceInfo> found;
  for (int index = 0; index < count; ++index) {
    const cuda::Gpu& gpu = cuda::Gpu::at(index);
    const runtime::Driver::Use use(gpu);
    DeviceInfo& info = found.emplace_back(DeviceInfo{runtime::numbered_name_of(gpu.device), gpu.name,
                                                     fmt::format("sm_{}", gpu.capability), gpu.free_bytes()});
    try {
      codegen::make_backend(CompileOptions().device(info.device));
    } catch (const DeviceError& error) {
      info.obstacle = error.what();
    }
  }
  return found;
}

std::vector<DeviceInfo> vulkan_devices() {
  std::vector<DeviceInfo> found;
  for (const vulkan::Adapter& adapter : vulkan::adapters()) {
    DeviceInfo& info =
        found.emplace_back(DeviceInfo{.device = fmt::format("vulkan:{}", found.size()),
                                      .name = adapter.name() + (adapter.is_software() ? ", software" : ""),
                                      .obstacle = adapter.obstacle});
    if (!adapter.obstacle.empty()) continue;
    info.target = adapter.target.name();
    info.free_bytes = adapter.free_bytes();
  }
  return found;
}

}  // namespace

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> all{{"cpu", fmt::format("{} threads", runtime::allowed_threads()),
                               codegen::make_backend(CompileOptions())->target().name, runtime::available_memory()}};
  for (const auto& [kind, list] : {std::pair("cuda", &cuda_devices), {"vulkan", &vulkan_devices}}) {
    try {
      const std::vector<DeviceInfo> found = list();
      all.insert(all.end(), found.begin(), found.end());
      if (found.empty()) all.push_back({.device = kind, .obstacle = "the drivers find no device"});
    } catch (const DeviceError& error) {
      all.push_back({.device = kind, .obstacle = error.what()});
    }
  }
  return all;
}

}  // namespace ferrule
