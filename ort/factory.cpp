// What ONNX Runtime calls when the plugin is registered.
#include "provider.hpp"

namespace ferrule::ort {
namespace {

// The provider attaches to the CPU, and its option `device` chooses a GPU: ONNX Runtime finds none inside a container.
void offer_devices(abi::Factory* factory, std::span<const OrtHardwareDevice* const> devices,
                   std::span<OrtEpDevice*> offered, std::size_t& count) {
  count = 0;
  for (const OrtHardwareDevice* device : devices) {
    if (count > 0 || offered.empty() || abi::HardwareDevice_Type(device) != abi::DeviceType::cpu) continue;
    check(abi::CreateEpDevice(factory, device, nullptr, nullptr, &offered[count++]));
  }
}

abi::Factory make_factory() {
  abi::Factory factory;
  factory.name = [](const abi::Factory*) noexcept { return provider_name; };
  factory.vendor = [](const abi::Factory*) noexcept { return "Ferrule"; };
  factory.vendor_id = [](const abi::Factory*) noexcept { return 0U; };
  factory.release_name = [](const abi::Factory*) noexcept { return FERRULE_VERSION; };
  factory.offer_devices = [](abi::Factory* self, const OrtHardwareDevice* const* devices, std::size_t device_count,
                             OrtEpDevice** offered, std::size_t room, std::size_t* count) noexcept {
    return status_of([&] { offer_devices(self, {devices, device_count}, {offered, room}, *count); });
  };
  factory.create_provider = [](abi::Factory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*,
                               std::size_t, const OrtSessionOptions* session, const OrtLogger*,
                               abi::Provider** provider) noexcept {
    return status_of([&] { *provider = new Provider(session); });
  };
  factory.release_provider = [](abi::Factory*, abi::Provider* provider) noexcept {
    delete static_cast<Provider*>(provider);
  };
  // Tensors are in host memory, so nothing moves and there are no streams.
  factory.create_transfer = [](abi::Factory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  factory.has_streams = [](const abi::Factory*) noexcept { return false; };
  return factory;
}

}  // namespace

extern "C" FERRULE_API OrtStatus* CreateEpFactories(const char* /*name*/, const abi::Entry* entry,
                                                    const OrtLogger* /*logger*/, abi::Factory** factories,
                                                    std::size_t room, std::size_t* count) {
  const OrtApi* main_table = entry->main_table(abi::version);
  // Every release has the first version, which is enough to make a status.
  abi::table<abi::MainTable> = main_table ? main_table : entry->main_table(1);
  if (!main_table)
    return abi::CreateStatus(abi::ErrorCode::failure, "Ferrule's plugin needs ONNX Runtime 1.24 or newer");
  abi::table<abi::ProviderTable> = abi::GetEpApi();
  abi::table<abi::EditorTable> = abi::GetModelEditorApi();
  static abi::Factory factory = make_factory();
  *count = room > 0 ? 1 : 0;
  if (room > 0) factories[0] = &factory;
  return nullptr;
}

extern "C" FERRULE_API OrtStatus* ReleaseEpFactory(abi::Factory* /*factory*/) { return nullptr; }

}  // namespace ferrule::ort
