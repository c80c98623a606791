// The list of code generators. Nothing else in the compiler knows one from another.
#include "codegen/cpu/backend.hpp"
#include "codegen/cpu/limits.hpp"
#include "codegen/cuda/backend.hpp"
#include "codegen/cuda/limits.hpp"
#include "codegen/vulkan/backend.hpp"

namespace ferrule::codegen {

std::unique_ptr<Backend> make_backend(const CompileOptions& options) {
  if (options.device().kind == Device::Kind::cuda) return cuda::make_backend(options);
  if (options.precision() == Precision::tf32)
    fail<OptionError>("option 'precision' is tf32, which applies only to device=cuda");
  if (options.disable_device_graph()) fail<OptionError>("option 'disable_device_graph' applies only to device=cuda");
  if (options.device().kind == Device::Kind::vulkan) {
    if (options.effort() == 0) fail<OptionError>("option 'effort' is 0, which applies only to device=cuda");
    return vulkan::make_backend(options);
  }
  for (const auto& [name, is_set] : {std::pair("effort", options.effort() != CompileOptions().effort()),
                                     {"autotune_level", options.autotune_level() > 0},
                                     {"exhaustive_tiling_search", options.exhaustive_tiling_search()},
                                     {"library_fusion", !options.library_fusion()}}) {
    if (is_set) fail<OptionError>("option '{}' applies only to device=cuda and device=vulkan", name);
  }
  return cpu::make_backend(options);
}

passes::Traits traits_of(FusionTarget gpu) {
  ensure(gpu == FusionTarget::cuda, "a fusion target is no GPU");
  return cuda::make_backend(CompileOptions().device("cuda").target("sm_90"))->traits();
}

void prepare_to_save(runtime::Program& program, const CompileOptions& options) {
  if (program.kernels.empty()) return;
  const Device::Kind device = program.kernels.front().code->device();
  if (device == Device::Kind::cuda) return cuda::add_ptx(program, options);
  if (device == Device::Kind::vulkan) return;
  for (runtime::Kernel& kernel : program.kernels) kernel.code = std::make_shared<cpu::KernelCode>(cpu::code_of(kernel));
}

runtime::Limits limits_of(const runtime::Target& target, int device_index, int threads, DType lhs) {
  if (target.device == Device::Kind::cuda) return cuda::limits_of(cuda::Gpu::at(device_index), lhs);
  if (target.device == Device::Kind::vulkan) return vulkan::limits_of(device_index, lhs);
  return cpu::limits_of(cpu::target_of(target.processor), lhs, threads);
}

}  // namespace ferrule::codegen
