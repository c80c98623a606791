#include "runtime/devices/vulkan/adapter.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "runtime/cores.hpp"

namespace ferrule::vulkan {
namespace {

/// A chain of structures that either asks a device what it has, or tells it what to enable.
struct Features {
  Bfloat16Features bfloat16;
  MatrixFeatures matrices;
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &v13};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
  VkPhysicalDeviceFeatures2 v10{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};

  Features(bool has_matrices, bool has_bfloat16) {
    v13.pNext = has_matrices ? &matrices : nullptr;
    matrices.pNext = has_bfloat16 ? &bfloat16 : nullptr;
  }
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  std::vector<std::pair<const char*, VkBool32*>> required() {
    return {{"shaderInt64", &v10.features.shaderInt64},
            {"storageBuffer16BitAccess", &v11.storageBuffer16BitAccess},
            {"storageBuffer8BitAccess", &v12.storageBuffer8BitAccess},
            {"bufferDeviceAddress", &v12.bufferDeviceAddress},
            {"timelineSemaphore", &v12.timelineSemaphore},
            {"vulkanMemoryModel", &v12.vulkanMemoryModel},
            {"vulkanMemoryModelDeviceScope", &v12.vulkanMemoryModelDeviceScope},
            {"subgroupSizeControl", &v13.subgroupSizeControl},
            {"computeFullSubgroups", &v13.computeFullSubgroups},
            {"shaderIntegerDotProduct", &v13.shaderIntegerDotProduct}};
  }
};

template <class Properties>
Properties properties_of(VkPhysicalDevice device, VkStructureType type) {
  Properties wanted{type};
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &wanted};
  vk().GetPhysicalDeviceProperties2(device, &all);
  return wanted;
}

std::set<std::string> extensions_of(VkPhysicalDevice device) {
  const auto query = [&](auto count, auto items) {
    vk().EnumerateDeviceExtensionProperties(device, nullptr, count, items);
  };
  std::set<std::string> names;
  for (const VkExtensionProperties& each : listed<VkExtensionProperties>(query)) names.insert(each.extensionName);
  return names;
}

/// The largest first.
std::vector<MatrixShape> matrix_shapes_of(VkPhysicalDevice device, std::uint32_t element) {
  using Offer = MatrixProperties;
  const auto query = [&](auto count, auto items) {
    vk().GetPhysicalDeviceCooperativeMatrixPropertiesKHR(device, count, items);
  };
  std::vector<MatrixShape> shapes;
  for (const Offer& offer : listed<Offer>(query)) {
    const MatrixShape shape{static_cast<int>(offer.rows), static_cast<int>(offer.columns),
                            static_cast<int>(offer.depth)};
    if (offer.lhs_type == element && offer.rhs_type == element && offer.sum_type == Offer::f32 &&
        offer.result_type == Offer::f32 && offer.scope == Offer::subgroup_scope && shape.is_usable())
      shapes.push_back(shape);
  }
  std::ranges::stable_sort(shapes, std::greater(), [](const MatrixShape& x) { return x.rows * x.columns * x.depth; });
  return shapes;
}

int cores_of(const Adapter& adapter, const std::set<std::string>& extensions) {
  constexpr int usual_cores = 32;
  if (adapter.is_software()) return runtime::allowed_threads();
  if (extensions.contains(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    return static_cast<int>(properties_of<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
                                adapter.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV)
                                .shaderSMCount);
  }
  if (!extensions.contains(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) return usual_cores;
  return static_cast<int>(properties_of<VkPhysicalDeviceShaderCoreProperties2AMD>(
                              adapter.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD)
                              .activeComputeUnitCount);
}

/// Lavapipe reports whatever LP_NATIVE_VECTOR_WIDTH implies, but runs at most 16 threads in a subgroup. Its compiler
/// crashes on cooperative matrices unless there are 8.
void correct_lavapipe(Adapter& adapter) {
  const int size = std::min(adapter.target.subgroup_size, 16);
  adapter.target.subgroup_size = adapter.least_subgroup_size = adapter.most_subgroup_size = size;
  if (size != 8) adapter.matrix_shapes.clear();
}

/// Gives what the device lacks.
std::vector<std::string> examine(Adapter& adapter) {
  const VkPhysicalDevice device = adapter.handle;
  const auto v11 = properties_of<VkPhysicalDeviceVulkan11Properties>(
      device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  const auto v12 = properties_of<VkPhysicalDeviceVulkan12Properties>(
      device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  const auto v13 = properties_of<VkPhysicalDeviceVulkan13Properties>(
      device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES);
  const std::set<std::string> extensions = extensions_of(device);
  Features features(extensions.contains(matrix_extension), extensions.contains(bfloat16_extension));
  vk().GetPhysicalDeviceFeatures2(device, &features.v10);
  const auto families = listed<VkQueueFamilyProperties>(
      [&](auto count, auto items) { vk().GetPhysicalDeviceQueueFamilyProperties(device, count, items); });
  const auto family = std::ranges::find_if(families, [](const auto& x) { return x.queueFlags & VK_QUEUE_COMPUTE_BIT; });

  adapter.least_subgroup_size = static_cast<int>(v13.minSubgroupSize);
  adapter.most_subgroup_size = static_cast<int>(v13.maxSubgroupSize);
  adapter.target.subgroup_size = std::min(static_cast<int>(v11.subgroupSize), max_subgroup_size);
  const bool has_halves =
      features.v12.shaderFloat16 && v12.shaderRoundingModeRTEFloat16 && v12.shaderSignedZeroInfNanPreserveFloat16;
  if (features.matrices.cooperativeMatrix && has_halves)
    adapter.matrix_shapes = matrix_shapes_of(device, MatrixProperties::f16);
  if (v12.driverID == VK_DRIVER_ID_MESA_LLVMPIPE) correct_lavapipe(adapter);
  std::erase_if(adapter.matrix_shapes, [&](const MatrixShape& shape) {
    return std::cmp_less(adapter.properties.limits.maxComputeSharedMemorySize,
                         Target{adapter.target.subgroup_size, shape}.shared_bytes());
  });
  if (!adapter.matrix_shapes.empty()) adapter.target.matrices = adapter.matrix_shapes.front();
  adapter.target.multiplies_bf16 =
      adapter.target.matrices && features.bfloat16.type && features.bfloat16.cooperativeMatrix &&
      std::ranges::count(matrix_shapes_of(device, MatrixProperties::bf16), *adapter.target.matrices) > 0;
  adapter.offers = {.f64 = features.v10.features.shaderFloat64 && v12.shaderSignedZeroInfNanPreserveFloat64,
                    .i64_atomics = features.v12.shaderBufferInt64Atomics == VK_TRUE};
  adapter.imports_host_memory =
      adapter.is_software() && extensions.contains(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  adapter.has_memory_budget = extensions.contains(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  adapter.cores = cores_of(adapter, extensions);
  adapter.max_allocation_bytes = std::min(v11.maxMemoryAllocationSize, v13.maxBufferSize);
  adapter.queue_family = static_cast<std::uint32_t>(family - families.begin());
  adapter.has_timestamps = family != families.end() && family->timestampValidBits > 0;

  std::vector<std::string> lacks;
  const auto require = [&](bool has, std::string what) {
    if (!has) lacks.push_back(std::move(what));
  };
  for (const auto& [name, has] : features.required()) require(*has, name);
  const VkPhysicalDeviceLimits& limits = adapter.properties.limits;
  require(family != families.end(), "a compute queue");
  require(v12.shaderSignedZeroInfNanPreserveFloat32, "shaderSignedZeroInfNanPreserveFloat32");
  require(v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT, "subgroup shuffles");
  require(v13.minSubgroupSize == v13.maxSubgroupSize || v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT,
          "a fixed subgroup size");
  require(adapter.target.subgroup_size >= std::max(min_subgroup_size, adapter.least_subgroup_size),
          fmt::format("subgroups of {} to {} threads", min_subgroup_size, max_subgroup_size));
  require(std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]) >= max_threads,
          fmt::format("workgroups of {} threads", max_threads));
  require(limits.maxComputeSharedMemorySize >= least_shared_bytes,
          fmt::format("{} kB of shared memory", least_shared_bytes >> 10));
  return lacks;
}

Adapter adapter_of(VkPhysicalDevice device) {
  VkPhysicalDeviceProperties2 basics{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  vk().GetPhysicalDeviceProperties2(device, &basics);
  Adapter adapter{device, basics.properties};
  if (const std::uint32_t version = adapter.properties.apiVersion; version < VK_API_VERSION_1_3) {
    adapter.obstacle = fmt::format("its driver has Vulkan {}.{}, and Ferrule needs 1.3", VK_API_VERSION_MAJOR(version),
                                   VK_API_VERSION_MINOR(version));
  } else if (const std::vector<std::string> lacks = examine(adapter); !lacks.empty()) {
    adapter.obstacle = fmt::format("it lacks {}", fmt::join(lacks, ", "));
  }
  return adapter;
}

std::vector<Adapter> find_adapters() {
  std::vector<Adapter> found;
  const auto query = [](auto count, auto items) { vk().EnumeratePhysicalDevices(vk().instance, count, items); };
  for (const VkPhysicalDevice device : listed<VkPhysicalDevice>(query)) found.push_back(adapter_of(device));
  std::ranges::stable_sort(found, {}, [](const Adapter& x) {
    return std::tuple(!x.obstacle.empty(), x.is_software(),
                      x.properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU);
  });
  return found;
}

}  // namespace

const std::vector<Adapter>& adapters() {
  static const auto* const all = new std::vector(find_adapters());
  return *all;
}

std::optional<std::uint32_t> Adapter::memory_type(std::uint32_t allowed, VkMemoryPropertyFlags wanted) const {
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  vk().GetPhysicalDeviceMemoryProperties2(handle, &memory);
  for (std::uint32_t type = 0; type < memory.memoryProperties.memoryTypeCount; ++type) {
    if ((allowed >> type & 1) != 0 && (memory.memoryProperties.memoryTypes[type].propertyFlags & wanted) == wanted)
      return type;
  }
  return std::nullopt;
}

std::size_t Adapter::free_bytes() const {
  if (is_software()) return runtime::available_memory();
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                           has_memory_budget ? &budget : nullptr};
  vk().GetPhysicalDeviceMemoryProperties2(handle, &memory);
  const std::uint32_t type = memory_type(UINT32_MAX, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT).value();
  const std::uint32_t heap = memory.memoryProperties.memoryTypes[type].heapIndex;
  if (!has_memory_budget) return memory.memoryProperties.memoryHeaps[heap].size;
  return budget.heapBudget[heap] - std::min(budget.heapUsage[heap], budget.heapBudget[heap]);
}

VkDevice Adapter::open() const {
  const bool has_matrices = !matrix_shapes.empty();
  Features features(has_matrices, target.multiplies_bf16);
  features.bfloat16.type = features.bfloat16.cooperativeMatrix = VK_TRUE;
  for (const auto& [name, flag] : features.required()) *flag = VK_TRUE;
  features.matrices.cooperativeMatrix = features.v12.shaderFloat16 = has_matrices;
  features.v10.features.shaderFloat64 = offers.f64;
  features.v12.shaderBufferInt64Atomics = offers.i64_atomics;
  std::vector<const char*> extensions;
  if (has_matrices) extensions.push_back(matrix_extension);
  if (target.multiplies_bf16) extensions.push_back(bfloat16_extension);
  if (imports_host_memory) extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features.v10,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = static_cast<std::uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = VK_NULL_HANDLE;
  check(vk().CreateDevice(handle, &info, nullptr, &device), "being opened");
  return device;
}

}  // namespace ferrule::vulkan
