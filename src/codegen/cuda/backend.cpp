#include "codegen/cuda/backend.hpp"

#include <charconv>

#include "codegen/cuda/nvrtc.hpp"
#include "codegen/cuda/regions.hpp"
#include "codegen/cuda/tuner.hpp"

namespace ferrule::cuda {
namespace {

// Asynchronous copies and bf16 products begin with Ampere.
constexpr int oldest_capability = 80;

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
    check_driver_suits_nvrtc();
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
      : options_(options),
        target_(target_of(options)),
        recipe_{target_.capability, is_half(runtime::storage_for(options.precision()))},
        cache_(options) {}

  runtime::Plan empty_plan() const override {
    return {{runtime::this_architecture}, recipe_.capability, recipe_.approximates};
  }

  passes::Traits traits() const override {
    const auto storage = [narrow = runtime::storage_for(options_.precision())](DType product) {
      return product == DType::f32 ? narrow : product;
    };
    return {.activation_storage = storage,
            .weight_storage = storage,
            .integer_operands = std::pair(DType::u8, DType::i8),
            .multiplies_f8 = target_.has_warpgroups(),
            .operand_alignment = 16,
            .fuses_attention =
                [=](DType product, Int key_width, Int value_width) {
                  return is_half(storage(product)) && key_width % 8 == 0 && value_width % 8 == 0 &&
                         std::min(key_width, value_width) > 0 && std::max(key_width, value_width) <= max_head_width;
                },
            .fuses_attention_gradient = is_half,
            .takes_outer_depth = is_half,
            .block_layout = block_layout_for,
            .takes_prologue = [target = target_](Expr rows, Expr depth) { return suits_matvec(rows, depth, target); }};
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
    compile_all(sources, recipe_, cache_);
    return text;
  }

  runtime::Stretch generate(lir::Program program) override {
    runtime::Stretch stretch{.program = std::move(program)};
    std::vector<std::string> sources;
    for (const lir::Kernel& kernel : stretch.program.kernels) {
      for (const Schedule& schedule : stretch.on_gpu.emplace_back(schedules_of(kernel)))
        sources.push_back(schedule.source);
    }
    std::vector<std::string> cubins = compile_all(sources, recipe_, cache_);
    for (auto cubin = cubins.begin(); std::vector<Schedule> & schedules : stretch.on_gpu) {
      for (Schedule& schedule : schedules) schedule.cubin = std::move(*cubin++);
    }
    return stretch;
  }

 private:
  std::vector<Schedule> schedules_of(const lir::Kernel& kernel) const {
    switch (kernel.kind) {
      case lir::Kernel::Kind::contract:
        if (suits_matvec(kernel, target_)) return {schedule_matvec(kernel, target_)};
        return schedule_contract(kernel, target_, breadth_for(options_));
      case lir::Kernel::Kind::attention: return {schedule_attention(kernel)};
      default:
        if (adds_rows(kernel)) return {schedule_added_rows(kernel)};
        return {kernel.region && options_.effort() == 0 ? schedule_region(*kernel.region) : schedule_loops(kernel)};
    }
  }

  const CompileOptions options_;
  const Target target_;
  const Recipe recipe_;
  const runtime::KernelCache cache_;
};

}  // namespace

std::unique_ptr<runtime::Backend> make_backend(const CompileOptions& options) {
  return std::make_unique<CudaBackend>(options);
}

}  // namespace ferrule::cuda
