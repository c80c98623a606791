// What ONNX Runtime calls when the plugin is registered.
#include "provider.hpp"

namespace ferrule::ort {
namespace {

// The provider attaches to the CPU, and its option `device` chooses a GPU: ONNX Runtime finds none inside a container.
void offer_devices(OrtEpFactory* factory, std::span<const OrtHardwareDevice* const> devices,
                   std::span<OrtEpDevice*> offered, std::size_t& count) {
  count = 0;
  for (const OrtHardwareDevice* device : devices) {
    if (count > 0 || offered.empty() || Ort::GetApi().HardwareDevice_Type(device) != OrtHardwareDeviceType_CPU)
      continue;
    Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(factory, device, nullptr, nullptr, &offered[count++]));
  }
}

OrtEpFactory make_factory() {
  OrtEpFactory factory{ORT_API_VERSION};
  factory.GetName = [](const OrtEpFactory*) noexcept { return provider_name; };
  factory.GetVendor = [](const OrtEpFactory*) noexcept { return "Ferrule"; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept { return 0U; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return FERRULE_VERSION; };
  factory.GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                                   std::size_t device_count, OrtEpDevice** offered, std::size_t room,
                                   std::size_t* count) noexcept {
    return status_of([&] { offer_devices(self, {devices, device_count}, {offered, room}, *count); });
  };
  factory.CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, std::size_t,
                        const OrtSessionOptions* session, const OrtLogger*,
                        OrtEp** provider) noexcept { return status_of([&] { *provider = new Provider(*session); }); };
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
  // Tensors are in host memory, so nothing moves and there are no streams.
  factory.CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  return factory;
}

}  // namespace
}  // namespace ferrule::ort

extern "C" FERRULE_API OrtStatus* CreateEpFactories(const char* /*name*/, const OrtApiBase* base,
                                                    const OrtLogger* /*logger*/, OrtEpFactory** factories,
                                                    std::size_t room, std::size_t* count) {
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (!api)
    return base->GetApi(1)->CreateStatus(ORT_FAIL,
                                         "this ONNX Runtime is older than the one that Ferrule's plugin was built for");
  Ort::InitApi(api);
  static OrtEpFactory factory = ferrule::ort::make_factory();
  *count = room > 0 ? 1 : 0;
  if (room > 0) factories[0] = &factory;
  return nullptr;
}

extern "C" FERRULE_API OrtStatus* ReleaseEpFactory(OrtEpFactory* /*factory*/) { return nullptr; }
