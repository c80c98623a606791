#include "codegen/cuda/gpu.hpp"

#include <algorithm>
#include <map>
#include <mutex>

namespace ferrule::cuda {
namespace {

// The driver's own numbers.
constexpr int out_of_memory = 2;
constexpr int no_device = 100;
constexpr int core_count_attribute = 16;
constexpr int major_attribute = 75;
constexpr int minor_attribute = 76;
constexpr int shared_bytes_attribute = 97;
constexpr int release_threshold_attribute = 4;
constexpr Edge programmatic_edge{.from_port = 1, .type = 1};

// Freed outputs up to this size stay with the pool, so that a run does not wait for the system's allocator.
constexpr std::uint64_t kept_pool_bytes = std::uint64_t{4} << 30;

constexpr std::array code_is_unreadable{200, 209, 218, 222};  // An invalid image or PTX, or one of a later version.

// Graphs with programmatic edges begin here.
constexpr Version oldest_driver{12, 3};
constexpr const char* driver_file = "libcuda.so.1";

void* open_driver() {
  void* library = dlopen(driver_file, RTLD_NOW);
  if (!library)
    fail<DeviceError>("device=cuda needs an NVIDIA GPU and its driver, but no CUDA driver is installed ({})",
                      dlerror());
  if (const Version version = driver_version().value(); version < oldest_driver) {
    fail<DeviceError>(
        "the NVIDIA driver is for CUDA {}.{}, and Ferrule needs {}.{} or newer. Install driver 545 or later",
        version.major, version.minor, oldest_driver.major, oldest_driver.minor);
  }
  return library;
}

LaunchAttribute cluster_of(const Launch& launch) {
  return {LaunchAttribute::cluster_dimension, {static_cast<std::uint32_t>(launch.cluster), 1, 1}};
}

}  // namespace

std::optional<Version> driver_version() {
  void* const library = dlopen(driver_file, RTLD_NOW);
  if (!library) return std::nullopt;
  int number = 0;
  Imported<int(int*)>(library, "cuDriverGetVersion")(&number);
  return Version{number / 1000, number % 1000 / 10};
}

const Driver& driver() {
  static const Driver loaded{open_driver()};
  return loaded;
}

void check(int status, const char* function) {
  if (status == 0) return;
  if (status == no_device) fail<DeviceError>("device=cuda needs an NVIDIA GPU, but the CUDA driver finds none");
  if (status == out_of_memory) fail<DeviceError>("the GPU is out of memory (in {})", function);
  const char* text = "unknown error";
  driver().error_text.unchecked(status, &text);
  fail<DeviceError>("CUDA failed in {}: {} ({})", function, text ? text : "unknown error", status);
}

const Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, Gpu>;
  const std::scoped_lock lock(mutex);
  if (!gpus->contains(index)) gpus->emplace(index, Gpu(index));
  return gpus->at(index);
}

Gpu::Gpu(int number) : index(number) {
  driver().initialize(0);
  int count = 0;
  driver().device_count(&count);
  if (index >= count) fail<DeviceError>("there is no device cuda:{}: the CUDA driver finds {}", index, count);
  const auto attribute = [&](int which) {
    int value = 0;
    driver().device_attribute(&value, which, index);
    return value;
  };
  std::array<char, 256> text{};
  driver().device_name(text.data(), text.size(), index);
  name = text.data();
  capability = attribute(major_attribute) * 10 + attribute(minor_attribute);
  cores = attribute(core_count_attribute);
  shared_bytes = attribute(shared_bytes_attribute);
  driver().retain_context(&context_, index);
  const Use use(*this);
  const PoolProperties properties{.device = index};
  driver().create_pool(&pool_, &properties);
  std::uint64_t threshold = kept_pool_bytes;
  driver().set_pool_attribute(pool_, release_threshold_attribute, &threshold);
}

// Releasing reports nothing: the driver may have shut down before the last tensor dies.
Resource Gpu::own(Handle handle, const Checked<Handle>& release) const {
  return {handle, [context = context_, &release](Handle owned) {
            if (driver().push_context.unchecked(context) != 0) return;
            release.unchecked(owned);
            driver().pop_context.unchecked(&owned);
          }};
}

void Gpu::finish_all() const noexcept {
  if (driver().push_context.unchecked(context_) != 0) return;
  driver().synchronize_device.unchecked();
  Handle ignored = nullptr;
  driver().pop_context.unchecked(&ignored);
}

void Gpu::release_spare_memory() const noexcept {
  finish_all();
  driver().trim_pool.unchecked(pool_, 0);
}

Bytes Gpu::allocate_between_guards(std::size_t bytes) const {
  constexpr std::size_t page = std::size_t{2} << 20;
  constexpr std::size_t guard = 32 * page;
  const std::size_t usable = (bytes / page + 1) * page;
  void* addresses = nullptr;
  driver().reserve_addresses(&addresses, usable + 2 * guard, page, nullptr, 0);
  std::byte* const start = static_cast<std::byte*>(addresses) + guard;
  const Resource owner(addresses, [=](void*) {
    driver().unmap.unchecked(start, usable);
    driver().free_addresses.unchecked(addresses, usable + 2 * guard);
  });
  const MemoryProperties properties{.device = index};
  const MemoryAccess access{.device = index};
  Handle pages = nullptr;
  driver().create_pages(&pages, usable, &properties, 0);
  // The mapping keeps them alive.
  const Resource until_mapped = own(pages, driver().release_pages);
  driver().map(start, usable, 0, pages, 0);
  driver().set_access(start, usable, &access, 1);
  return {{start, usable}, owner};
}

Resource Gpu::allocate(std::size_t bytes) const {
  void* memory = nullptr;
  const int status = driver().allocate.unchecked(&memory, std::max<std::size_t>(bytes, 1));
  if (status == out_of_memory) fail<DeviceError>("the GPU is out of memory: cannot allocate {} bytes", bytes);
  check(status, driver().allocate.name);
  return own(memory, driver().free);
}

Resource Gpu::allocate_pinned(std::size_t bytes) const {
  void* memory = nullptr;
  driver().allocate_pinned(&memory, std::max<std::size_t>(bytes, 1));
  return own(memory, driver().free_pinned);
}

Tensor Gpu::tensor(DType dtype, const Ints& shape, Handle stream) const {
  const std::size_t bytes = Tensor(dtype, shape, nullptr).bytes();
  void* memory = nullptr;
  // Atomic updates touch whole words.
  driver().allocate_on_stream(&memory, bytes / 8 * 8 + 8, pool_, stream);
  const Resource owner(memory, [context = context_, stream](void* owned) {
    if (driver().push_context.unchecked(context) != 0) return;
    driver().free_on_stream.unchecked(owned, stream);
    driver().pop_context.unchecked(&owned);
  });
  return {dtype, shape, memory, owner, {Device::Kind::cuda, index}};
}

Tensor Gpu::transfer(const Tensor& source, Device to, Handle stream) const {
  if (source.device() == to) return source;
  const Use use(*this);
  // Weights and states serve every stream, so their memory belongs to none.
  const Resource memory = to.kind == Device::Kind::cuda ? allocate(source.bytes()) : nullptr;
  Tensor copy = memory ? Tensor(source.dtype(), source.shape(), memory.get(), memory, to)
                       : Tensor(source.dtype(), source.shape());
  if (source.bytes() > 0) driver().copy(copy.data(), source.data(), source.bytes(), stream);
  driver().synchronize(stream);
  return copy;
}

void Gpu::move_here(const std::vector<Tensor*>& tensors) const {
  constexpr std::size_t alignment = 256;
  std::map<std::pair<const void*, std::size_t>, std::size_t> offsets;
  std::size_t end = 0;
  for (const Tensor* tensor : tensors) {
    if (offsets.emplace(std::pair(tensor->data(), tensor->bytes()), end).second)
      end += (tensor->bytes() + alignment - 1) / alignment * alignment;
  }
  const Use use(*this);
  const Resource block = allocate(end);
  auto* start = static_cast<std::byte*>(block.get());
  for (const auto& [source, offset] : offsets) {
    if (source.second > 0) driver().copy(start + offset, source.first, source.second, nullptr);
  }
  driver().synchronize(nullptr);
  for (Tensor* tensor : tensors) {
    *tensor = Tensor(tensor->dtype(), tensor->shape(), start + offsets.at({tensor->data(), tensor->bytes()}), block,
                     {Device::Kind::cuda, index});
  }
}

void load_module(Handle* module, const std::string& code) {
  const int status = driver().load_module.unchecked(module, code.c_str());
  if (std::ranges::count(code_is_unreadable, status) > 0) {
    const auto [major, minor] = driver_version().value();
    fail<DeviceError>(
        "the NVIDIA driver, which is for CUDA {0}.{1}, cannot load kernels from a later CUDA (error {2}). Install a "
        "newer "
        "driver, or compile the model with the NVRTC of CUDA {0}.{1}",
        major, minor, status);
  }
  check(status, driver().load_module.name);
}

void enqueue(const Launch& launch, Handle stream) {
  const std::array attributes{LaunchAttribute{LaunchAttribute::programmatic_serialization, {1}}, cluster_of(launch)};
  const LaunchConfig config{launch.shape, stream, attributes.data(),
                            launch.cluster > 1 ? 2U
                            : launch.overlaps  ? 1U
                                               : 0U};
  void* problem = const_cast<Int*>(launch.arguments.data());
  driver().launch(&config, launch.function, &problem, nullptr);
}

// Built node by node. Capturing a stream would fail whenever another thread waited for the whole GPU.
LaunchGraph::LaunchGraph(const Gpu& gpu, std::span<const Launch> launches) {
  Handle handle = nullptr;
  driver().create_graph(&handle, 0);
  graph_ = gpu.own(handle, driver().destroy_graph);
  for (const Launch& launch : launches) {
    void* problem = const_cast<Int*>(launch.arguments.data());
    const KernelNode node{launch.function, launch.shape, &problem};
    driver().add_node(&handle, graph_.get(), nullptr, 0, &node);
    if (launch.cluster > 1) {
      const LaunchAttribute cluster = cluster_of(launch);
      driver().set_node_attribute(handle, cluster.id, cluster.value.data());
    }
    const Edge edge = launch.overlaps ? programmatic_edge : Edge();
    if (!nodes_.empty()) driver().add_edges(graph_.get(), &nodes_.back(), &handle, &edge, 1);
    nodes_.push_back(handle);
  }
  driver().instantiate(&handle, graph_.get(), 0);
  instance_ = gpu.own(handle, driver().destroy_instance);
}

void LaunchGraph::update(std::size_t position, const Launch& launch) const {
  void* problem = const_cast<Int*>(launch.arguments.data());
  const KernelNode node{launch.function, launch.shape, &problem};
  driver().update_node(instance_.get(), nodes_[position], &node);
}

double seconds_for(const Gpu& gpu, const Launch& launch, Handle stream) {
  constexpr int repeats = 16;
  const LaunchGraph graph(gpu, std::vector(repeats, launch));
  std::array<Resource, 2> events;
  for (Resource& event : events) {
    Handle handle = nullptr;
    driver().create_event(&handle, 0);
    event = gpu.own(handle, driver().destroy_event);
  }
  // The first replay warms up, and keeps the GPU busy while the second is submitted.
  for (const Resource& event : events) {
    graph.replay(stream);
    driver().record_event(event.get(), stream);
  }
  driver().synchronize(stream);
  float milliseconds = 0;
  driver().milliseconds_between(&milliseconds, events[0].get(), events[1].get());
  return milliseconds * 1e-3 / repeats;
}

}  // namespace ferrule::cuda
