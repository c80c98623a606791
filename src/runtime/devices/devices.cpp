// The list of devices. Nothing else in the runtime knows one from another.
#include "runtime/devices/cpu/driver.hpp"
#include "runtime/devices/cuda/code.hpp"
#include "runtime/devices/cuda/gpu.hpp"
#include "runtime/devices/vulkan/gpu.hpp"

namespace ferrule::runtime {

const Driver& driver_for(Device device) {
  if (device.kind == Device::Kind::cuda) return cuda::Gpu::at(device.index);
  if (device.kind == Device::Kind::vulkan) return vulkan::Gpu::at(device.index);
  return cpu::driver();
}

std::shared_ptr<Code> empty_code(Device::Kind kind) {
  if (kind == Device::Kind::cuda) return std::make_shared<cuda::KernelCode>();
  if (kind == Device::Kind::vulkan) return std::make_shared<vulkan::KernelCode>();
  if (kind == Device::Kind::cpu) return std::make_shared<cpu::KernelCode>();
  fail<ArtifactError>("it is for a kind of device that this Ferrule lacks. Upgrade Ferrule");
}

std::vector<std::string> device_kind_names() { return {"cpu", "cuda", "vulkan"}; }

Device gpu_numbered(int index) { return {Device::Kind::cuda, index}; }

}  // namespace ferrule::runtime
