// The part of the CUDA driver API that Ferrule calls. Its handles are opaque pointers here, so no CUDA header is
// needed.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "runtime/devices/cuda/shared_library.hpp"

namespace ferrule::cuda {

using Handle = void*;

struct LaunchAttribute {
  enum Id : std::uint32_t { cooperative = 2, cluster_dimension = 4, programmatic_serialization = 6 };
  Id id;
  alignas(8) std::array<std::uint32_t, 16> value;
};

struct LaunchShape {
  std::array<std::uint32_t, 3> grid{1, 1, 1};
  std::array<std::uint32_t, 3> block{1, 1, 1};
  std::uint32_t shared_bytes = 0;
};

struct LaunchConfig {
  LaunchShape shape;
  Handle stream;
  const LaunchAttribute* attributes;
  std::uint32_t attribute_count;
};

struct KernelNode {
  Handle function;
  LaunchShape shape;
  void** parameters;
  void** extra = nullptr;
  Handle kernel = nullptr;
  Handle context = nullptr;
};

/// Zeros make a node wait for the end of the one before it.
struct Edge {
  std::uint8_t from_port = 0;
  std::uint8_t to_port = 0;
  std::uint8_t type = 0;
  std::array<std::uint8_t, 5> reserved{};
};

struct PoolProperties {
  int allocation_type = 1;  ///< Pinned to a device.
  int handle_types = 0;
  int location_type = 1;  ///< A device.
  int device = 0;
  std::array<std::uint64_t, 9> reserved{};
};

struct MemoryProperties {
  int allocation_type = 1;  ///< Pinned to a device.
  int handle_types = 0;
  int location_type = 1;  ///< A device.
  int device = 0;
  std::array<std::uint64_t, 2> reserved{};
};

struct MemoryAccess {
  int location_type = 1;
  int device = 0;
  int flags = 3;  ///< Reading and writing.
};

struct StridedCopy {
  struct Side {
    std::array<std::size_t, 2> start{};
    int memory_type = 4;  ///< Whatever the address is in.
    const void* unused_host = nullptr;
    const void* address;
    Handle unused_array = nullptr;
    std::size_t stride;
  };
  Side from;
  Side to;
  std::size_t row_bytes;
  std::size_t rows;
};

constexpr int out_of_memory = 2;

/// Throws `DeviceError` unless `status` is success.
void check(int status, const char* function);

/// Calling one checks its status.
template <class... Args>
struct Checked : Imported<int(Args...)> {
  using Imported<int(Args...)>::Imported;
  void operator()(Args... args) const { check(unchecked(args...), this->name); }
  int unchecked(Args... args) const { return Imported<int(Args...)>::operator()(args...); }
};

struct Api {
  void* library;
  Checked<unsigned> initialize{library, "cuInit"};
  Checked<int, const char**> error_text{library, "cuGetErrorString"};
  Checked<int*> device_count{library, "cuDeviceGetCount"};
  Checked<int*, int, int> device_attribute{library, "cuDeviceGetAttribute"};
  Checked<char*, int, int> device_name{library, "cuDeviceGetName"};
  Checked<Handle*, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Checked<Handle> push_context{library, "cuCtxPushCurrent_v2"};
  Checked<Handle*> pop_context{library, "cuCtxPopCurrent_v2"};
  Checked<> synchronize_device{library, "cuCtxSynchronize"};

  Checked<Handle*, const void*> load_module{library, "cuModuleLoadData"};
  Checked<Handle> unload_module{library, "cuModuleUnload"};
  Checked<Handle*, Handle, const char*> find_function{library, "cuModuleGetFunction"};
  Checked<Handle, int, int> set_function_attribute{library, "cuFuncSetAttribute"};
  Checked<const LaunchConfig*, Handle, void**, void**> launch{library, "cuLaunchKernelEx"};
  Checked<void*, int, std::uint32_t, std::int64_t, const std::uint64_t*, const std::uint64_t*, const std::uint32_t*,
          const std::uint32_t*, int, int, int, int>
      encode_tensor_map{library, "cuTensorMapEncodeTiled"};
  Checked<void*, int, std::uint32_t, std::int64_t, const std::uint64_t*, const std::uint64_t*, const int*, const int*,
          std::uint32_t, std::uint32_t, const int*, int, int, int, int>
      encode_window_map{library, "cuTensorMapEncodeIm2col"};

  Checked<void**, std::size_t> allocate{library, "cuMemAlloc_v2"};
  Checked<void*, unsigned char, std::size_t, Handle> fill{library, "cuMemsetD8Async"};
  Checked<std::size_t*, std::size_t*> memory_info{library, "cuMemGetInfo_v2"};
  Checked<void*> free{library, "cuMemFree_v2"};
  Checked<void**, std::size_t> allocate_pinned{library, "cuMemAllocHost_v2"};
  Checked<void*> free_pinned{library, "cuMemFreeHost"};
  Checked<Handle*, const PoolProperties*> create_pool{library, "cuMemPoolCreate"};
  Checked<Handle, int, void*> set_pool_attribute{library, "cuMemPoolSetAttribute"};
  Checked<void**, std::size_t, Handle, Handle> allocate_on_stream{library, "cuMemAllocFromPoolAsync"};
  Checked<void*, Handle> free_on_stream{library, "cuMemFreeAsync"};
  Checked<void*, const void*, std::size_t, Handle> copy{library, "cuMemcpyAsync"};
  Checked<const StridedCopy*, Handle> copy_rows{library, "cuMemcpy2DAsync_v2"};
  Checked<Handle, std::size_t> trim_pool{library, "cuMemPoolTrimTo"};

  Checked<void**, std::size_t, std::size_t, void*, std::uint64_t> reserve_addresses{library, "cuMemAddressReserve"};
  Checked<void*, std::size_t> free_addresses{library, "cuMemAddressFree"};
  Checked<Handle*, std::size_t, const MemoryProperties*, std::uint64_t> create_pages{library, "cuMemCreate"};
  Checked<Handle> release_pages{library, "cuMemRelease"};
  Checked<void*, std::size_t, std::size_t, Handle, std::uint64_t> map{library, "cuMemMap"};
  Checked<void*, std::size_t> unmap{library, "cuMemUnmap"};
  Checked<void*, std::size_t, const MemoryAccess*, std::size_t> set_access{library, "cuMemSetAccess"};

  Checked<Handle> synchronize{library, "cuStreamSynchronize"};
  Checked<Handle*, unsigned> create_event{library, "cuEventCreate"};
  Checked<Handle> destroy_event{library, "cuEventDestroy_v2"};
  Checked<Handle> synchronize_event{library, "cuEventSynchronize"};
  Checked<Handle, Handle> record_event{library, "cuEventRecord"};
  Checked<Handle, Handle, unsigned> wait_for_event{library, "cuStreamWaitEvent"};
  Checked<float*, Handle, Handle> milliseconds_between{library, "cuEventElapsedTime"};

  Checked<Handle*, unsigned> create_graph{library, "cuGraphCreate"};
  Checked<Handle*, Handle, const Handle*, std::size_t, const KernelNode*> add_node{library, "cuGraphAddKernelNode_v2"};
  Checked<Handle, int, const void*> set_node_attribute{library, "cuGraphKernelNodeSetAttribute"};
  Checked<Handle, const Handle*, const Handle*, const Edge*, std::size_t> add_edges{library,
                                                                                    "cuGraphAddDependencies_v2"};
  Checked<Handle*, Handle, unsigned long long> instantiate{library, "cuGraphInstantiateWithFlags"};
  Checked<Handle, Handle, const KernelNode*> update_node{library, "cuGraphExecKernelNodeSetParams_v2"};
  Checked<Handle, Handle> launch_graph{library, "cuGraphLaunch"};
  Checked<Handle> destroy_graph{library, "cuGraphDestroy"};
  Checked<Handle> destroy_instance{library, "cuGraphExecDestroy"};
};

/// A release of CUDA.
struct Version {
  int major;
  int minor;

  auto operator<=>(const Version&) const = default;
};
/// The newest that the driver supports. Nothing if there is no driver.
std::optional<Version> driver_version();

/// Throws `DeviceError` if there is no driver, or it is too old.
const Api& api();

}  // namespace ferrule::cuda
