#include "runtime/devices/cuda/gpu.hpp"

#include <algorithm>
#include <map>
#include <mutex>

namespace ferrule::cuda {
namespace {

// The driver's own numbers.
constexpr int sm_count_attribute = 16;
constexpr int major_attribute = 75;
constexpr int minor_attribute = 76;
constexpr int shared_bytes_attribute = 97;
constexpr int release_threshold_attribute = 4;

}  // namespace

const Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(mutex);
  if (!gpus->contains(index)) gpus->emplace(index, std::unique_ptr<Gpu>(new Gpu(index)));
  return *gpus->at(index);
}

Gpu::Gpu(int index) : Driver({Device::Kind::cuda, index}) {
  // Kernels read 16 bytes at a time.
  alignment = 16;
  // Building a graph takes a millisecond or more, so many are worth keeping.
  kept_bindings = 64;
  api().initialize(0);
  int count = 0;
  api().device_count(&count);
  if (index >= count) fail<DeviceError>("there is no device cuda:{}: the CUDA driver finds {}", index, count);
  const auto attribute = [&](int which) {
    int value = 0;
    api().device_attribute(&value, which, index);
    return value;
  };
  std::array<char, 256> text{};
  api().device_name(text.data(), text.size(), index);
  name = text.data();
  capability = attribute(major_attribute) * 10 + attribute(minor_attribute);
  sms = attribute(sm_count_attribute);
  shared_bytes = attribute(shared_bytes_attribute);
  api().retain_context(&context_, index);
  const Use use(*this);
  const PoolProperties properties{.device = index};
  api().create_pool(&pool_, &properties);
  // Freed outputs stay with the pool until a model goes, or the driver needs them. Mapping the activations of a
  // training step anew would take longer than the step.
  std::uint64_t threshold = UINT64_MAX;
  api().set_pool_attribute(pool_, release_threshold_attribute, &threshold);
}

// Releasing reports nothing: the driver may have shut down before the last tensor dies.
Resource Gpu::own(Handle handle, const Checked<Handle>& release) const {
  return {handle, [context = context_, &release](Handle owned) {
            if (api().push_context.unchecked(context) != 0) return;
            release.unchecked(owned);
            api().pop_context.unchecked(&owned);
          }};
}

void Gpu::leave() const noexcept {
  Handle ignored = nullptr;
  api().pop_context.unchecked(&ignored);
}

void Gpu::wait_for_all() const noexcept {
  if (api().push_context.unchecked(context_) != 0) return;
  api().synchronize_device.unchecked();
  leave();
}

void Gpu::trim() const noexcept {
  wait_for_all();
  api().trim_pool.unchecked(pool_, 0);
}

Bytes Gpu::allocate_between_guards(std::size_t bytes) const {
  constexpr std::size_t page = std::size_t{2} << 20;
  constexpr std::size_t guard = 32 * page;
  const std::size_t usable = (bytes / page + 1) * page;
  void* addresses = nullptr;
  api().reserve_addresses(&addresses, usable + 2 * guard, page, nullptr, 0);
  std::byte* const start = static_cast<std::byte*>(addresses) + guard;
  const Resource owner(addresses, [=](void*) {
    api().unmap.unchecked(start, usable);
    api().free_addresses.unchecked(addresses, usable + 2 * guard);
  });
  const MemoryProperties properties{.device = device.index};
  const MemoryAccess access{.device = device.index};
  Handle pages = nullptr;
  api().create_pages(&pages, usable, &properties, 0);
  // The mapping keeps them alive.
  const Resource until_mapped = own(pages, api().release_pages);
  api().map(start, usable, 0, pages, 0);
  api().set_access(start, usable, &access, 1);
  return {{start, usable}, owner};
}

Resource Gpu::allocate(std::size_t bytes) const {
  void* memory = nullptr;
  const int status = api().allocate.unchecked(&memory, std::max<std::size_t>(bytes, 1));
  if (status == out_of_memory) fail<DeviceError>("the GPU is out of memory: cannot allocate {} bytes", bytes);
  check(status, api().allocate.name);
  return own(memory, api().free);
}

Resource Gpu::allocate_zeros(std::size_t bytes, Handle stream) const {
  Resource memory = allocate(bytes);
  api().fill(memory.get(), 0, bytes, stream);
  // Another stream may be the first to use it.
  wait(stream);
  return memory;
}

std::size_t Gpu::free_bytes() const {
  std::size_t available = 0;
  std::size_t total = 0;
  api().memory_info(&available, &total);
  return available;
}

Resource Gpu::allocate_on(Handle stream, std::size_t bytes) const {
  void* memory = nullptr;
  // Atomic updates touch whole words.
  api().allocate_on_stream(&memory, bytes / 8 * 8 + 8, pool_, stream);
  return {memory, [context = context_, stream](void* owned) {
            if (api().push_context.unchecked(context) != 0) return;
            api().free_on_stream.unchecked(owned, stream);
            api().pop_context.unchecked(&owned);
          }};
}

Resource Gpu::allocate_pinned(std::size_t bytes) const {
  void* memory = nullptr;
  api().allocate_pinned(&memory, std::max<std::size_t>(bytes, 1));
  return own(memory, api().free_pinned);
}

void Gpu::copy(void* to, const void* from, const runtime::Rows& rows, Handle stream) const {
  if (rows.bytes == 0 || rows.count == 0) return;
  if (rows.count == 1 || rows.stride == rows.bytes) return api().copy(to, from, rows.bytes * rows.count, stream);
  const StridedCopy strided{.from = {.address = from, .stride = rows.stride},
                            .to = {.address = to, .stride = rows.bytes},
                            .row_bytes = rows.bytes,
                            .rows = rows.count};
  api().copy_rows(&strided, stream);
}

std::string Gpu::obstacle_to(const runtime::Target& target) const {
  if (capability < target.generation) return fmt::format("the {} is sm_{}", name, capability);
  if (target.is_portable || runs_cubins_for(target.generation)) return "";
  return fmt::format("the {} is sm_{}, and runs that code only once it is saved and loaded", name, capability);
}

Resource Gpu::event(bool is_timed) const {
  constexpr unsigned disable_timing = 2;
  Handle handle = nullptr;
  api().create_event(&handle, is_timed ? 0 : disable_timing);
  return own(handle, api().destroy_event);
}

void Gpu::order(Handle producer, Handle consumer) const {
  const Resource reached = event(false);
  api().record_event(reached.get(), producer);
  api().wait_for_event(consumer, reached.get(), 0);
}

Resource Gpu::load_module(const std::string& code) const {
  // An invalid image or PTX, or one of a later version.
  constexpr std::array code_is_unreadable{200, 209, 218, 222};
  Handle module = nullptr;
  const int status = api().load_module.unchecked(&module, code.c_str());
  if (std::ranges::count(code_is_unreadable, status) > 0) {
    const auto [major, minor] = driver_version().value();
    fail<DeviceError>(
        "the NVIDIA driver, which is for CUDA {0}.{1}, cannot load kernels from a later CUDA (error {2}). "
        "Install a newer driver, or compile the model with the NVRTC of CUDA {0}.{1}",
        major, minor, status);
  }
  check(status, api().load_module.name);
  return own(module, api().unload_module);
}

}  // namespace ferrule::cuda
