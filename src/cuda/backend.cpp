#include "cuda/backend.hpp"

#include <charconv>

#include "cuda/executable.hpp"
#include "cuda/limits.hpp"
#include "cuda/nvrtc.hpp"
#include "cuda/regions.hpp"

namespace ferrule::cuda {
namespace {

// Asynchronous copies and bf16 products begin with Ampere.
constexpr int oldest_capability = 80;
constexpr int max_dynamic_shared_attribute = 8;
constexpr int shared_carveout_attribute = 9;
// A warp holds its result in registers.
constexpr Int max_head_width = 128;

Target target_of(const CompileOptions& options) {
  const std::string& name = options.target();
  Target target{.allows_tf32 = options.precision() == Precision::tf32};
  if (name == "host") {
    const Gpu& gpu = Gpu::at(options.device().index);
    if (gpu.capability < oldest_capability) {
      fail<DeviceError>("the {} is sm_{}, and Ferrule needs sm_{} or newer", gpu.name, gpu.capability,
                        oldest_capability);
    }
    return {gpu.capability, target.allows_tf32};
  }
  const char* end = name.data() + name.size();
  if (!name.starts_with("sm_") || std::from_chars(name.data() + 3, end, target.capability).ptr != end ||
      target.capability < oldest_capability) {
    fail<OptionError>("option 'target' is '{}', and for a GPU must be host, or sm_{} or newer", name,
                      oldest_capability);
  }
  return target;
}

class CudaBackend final : public runtime::Backend {
 public:
  explicit CudaBackend(const CompileOptions& options)
      : options_(options), target_(target_of(options)), cache_(options), tuner_(options) {}

  std::string target() const override { return fmt::format("sm_{}", target_.capability); }

  passes::Traits traits() const override {
    const auto storage = [narrow = runtime::storage_for(options_.precision())](DType product) {
      return product == DType::f32 ? narrow : product;
    };
    return {.activation_storage = storage,
            .weight_storage = storage,
            .integer_operands = std::pair(DType::u8, DType::i8),
            .multiplies_f8 = target_.has_warpgroups(),
            .operand_alignment = 16,
            .fuses_attention = [=](DType product, Int key_width, Int value_width) {
              return is_half(storage(product)) && key_width % 8 == 0 && value_width % 8 == 0 &&
                     std::min(key_width, value_width) > 0 && std::max(key_width, value_width) <= max_head_width;
            }};
  }

  std::string code(const lir::Program& program) override {
    std::vector<std::string> sources;
    std::string text;
    for (std::size_t i = 0; i < program.kernels.size(); ++i) {
      for (const Schedule& schedule : schedules_of(program.kernels[i])) {
        sources.push_back(schedule.source);
        text += fmt::format("// kernel {}: {}\n{}\n", i, name_of(program.kernels[i].kind), schedule.source);
      }
    }
    compile(sources);
    return text;
  }

  std::unique_ptr<runtime::Executable> build(lir::Program program, std::vector<Tensor> constants) override {
    const Gpu& gpu = Gpu::at(options_.device().index);
    if (gpu.capability != target_.capability) {
      fail<OptionError>("the {} is sm_{}, and cannot run code for {}", gpu.name, gpu.capability, target());
    }
    LoadedProgram loaded{.program = std::move(program),
                         .target = target_,
                         .constants = std::move(constants),
                         .uses_graphs = !options_.disable_device_graph(),
                         .limits = [&gpu](DType lhs) { return limits_of(gpu, lhs); }};
    std::vector<std::string> sources;
    for (const lir::Kernel& kernel : loaded.program.kernels) {
      loaded.kernels.push_back({schedules_of(kernel)});
      for (Schedule& schedule : loaded.kernels.back().schedules) sources.push_back(std::move(schedule.source));
    }
    const std::vector<std::string> cubins = compile(sources);
    const Gpu::Use use(gpu);
    for (auto cubin = cubins.begin(); LoadedKernel & kernel : loaded.kernels) {
      for (const Schedule& schedule : kernel.schedules) {
        kernel.hash = runtime::content_hash(kernel.hash + *cubin);
        Handle handle = nullptr;
        driver().load_module(&handle, cubin++->data());
        loaded.modules.push_back(gpu.own(handle, driver().unload_module));
        driver().find_function(&handle, handle, "kernel");
        driver().set_function_attribute(handle, max_dynamic_shared_attribute, schedule.shared_bytes);
        // Two kernels share a core only if they agree on how its memory is divided.
        if (loaded.program.steps.size() > 1) driver().set_function_attribute(handle, shared_carveout_attribute, 100);
        kernel.functions.push_back(handle);
      }
    }
    return make_executable(gpu, std::move(loaded), tuner_);
  }

  runtime::Transfer transfer() override {
    return [index = options_.device().index](const Tensor& tensor, Device to, void* stream) {
      return Gpu::at(index).transfer(tensor, to, stream);
    };
  }

 private:
  std::vector<Schedule> schedules_of(const lir::Kernel& kernel) const {
    switch (kernel.kind) {
      case lir::Kernel::Kind::contract:
        return schedule_contract(kernel, target_,
                                 tuner_.searches_widely()                    ? Breadth::all
                                 : options_.effort() == 0 && !tuner_.is_on() ? Breadth::one
                                                                             : Breadth::few);
      case lir::Kernel::Kind::attention: return {schedule_attention(kernel)};
      default:
        return {kernel.region && options_.effort() == 0 ? schedule_region(*kernel.region) : schedule_loops(kernel)};
    }
  }

  std::vector<std::string> compile(const std::vector<std::string>& sources) const {
    const bool approximates = is_half(runtime::storage_for(options_.precision()));
    return cache_.compile_all(sources, compile_recipe(target_, approximates), [&](const std::string& source) {
      return compile_to_cubin(source, target_, approximates);
    });
  }

  const CompileOptions options_;
  const Target target_;
  const runtime::KernelCache cache_;
  const Tuner tuner_;
};

}  // namespace

std::unique_ptr<runtime::Backend> make_backend(const CompileOptions& options) {
  return std::make_unique<CudaBackend>(options);
}

}  // namespace ferrule::cuda
