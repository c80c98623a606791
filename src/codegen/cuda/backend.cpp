#include "codegen/cuda/backend.hpp"

#include <charconv>
#include <numeric>

#include "codegen/cuda/algorithms.hpp"
#include "codegen/cuda/nvrtc.hpp"
#include "codegen/cuda/products.hpp"
#include "codegen/cuda/regions.hpp"
#include "codegen/tuner.hpp"
#include "kernel/masks.hpp"
#include "runtime/devices/cuda/choices.hpp"

namespace ferrule::cuda {
namespace {

// Asynchronous copies and bf16 products begin with Ampere.
constexpr int oldest_capability = 80;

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

/// How many schedules are worth compiling for each product.
Breadth breadth_for(const CompileOptions& options) {
  const std::size_t candidates = codegen::tuning_candidates(options);
  if (candidates > 4) return Breadth::all;
  return candidates == 1 && options.effort() == 0 ? Breadth::one : Breadth::few;
}

void compile_into(std::string Schedule::* binary, const std::vector<Schedule*>& schedules, const Recipe& recipe,
                  const codegen::KernelCache& cache) {
  std::vector<std::string> sources;
  for (const Schedule* schedule : schedules) sources.push_back(schedule->source);
  std::vector<std::string> binaries = compile_all(sources, recipe, cache);
  for (std::size_t i = 0; i < binaries.size(); ++i) schedules[i]->*binary = std::move(binaries[i]);
}

class CudaBackend final : public codegen::Backend {
 public:
  explicit CudaBackend(const CompileOptions& options)
      : options_(options),
        target_(target_of(options)),
        recipe_{target_.capability, is_half(codegen::storage_for(options.precision()))},
        cache_(options) {}

  runtime::Target target() const override {
    return {
        Device::Kind::cuda, fmt::format("sm_{}", target_.capability), {runtime::this_architecture}, target_.capability};
  }

  passes::Traits traits() const override {
    const auto storage = [narrow = codegen::storage_for(options_.precision())](DType product) {
      return product == DType::f32 ? narrow : product;
    };
    return {.activation_storage = storage,
            .weight_storage = storage,
            .integer_operands = std::pair(DType::u8, DType::i8),
            .multiplies_f8 = target_.has_warpgroups(),
            .operand_alignment = 16,
            .fuses_attention =
                [storage, target = target_](DType product, Int key_width, Int value_width) {
                  return attention_fits(target, storage(product), key_width, value_width, 0);
                },
            .fuses_attention_gradient =
                [target = target_](DType stored, Int widest) {
                  return attention_fits(target, stored, widest, widest, widest);
                },
            .attends_to_codes =
                [](DType stored, Int queries, Int key_width, Int value_width) {
                  return is_half(stored) && splits_keys(queries, key_width, value_width);
                },
            .takes_outer_depth =
                [target = target_](DType stored) {
                  return is_half(stored) || (stored == DType::f32 && !target.allows_tf32);
                },
            .fuses_recurrence = std::bind_front(suits_recurrence, target_),
            .direct_group_channels = 8,
            .needs_many_rows = true,
            .block_layout = block_layout_for,
            .rows = row_limits};
  }

  bool takes_prologue(const lir::Kernel& product) const override { return suits_matvec(product, target_); }

  std::string source_of(std::span<const lir::Kernel> kernels) override {
    std::vector<std::string> sources;
    std::string text;
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      for (const Schedule& schedule : code_for(kernels[i]).schedules) {
        sources.push_back(schedule.source);
        text += fmt::format("// kernel {}: {}\n{}\n", i, kind_name(kernels[i]), schedule.source);
      }
    }
    compile_all(sources, recipe_, cache_);
    return text;
  }

  codegen::Codes generate(std::span<const lir::Kernel> kernels) override {
    codegen::Codes codes;
    std::vector<Schedule*> schedules;
    for (const lir::Kernel& kernel : kernels) {
      const auto code = std::make_shared<KernelCode>(code_for(kernel));
      for (const int number : worth_compiling(kernel, *code)) schedules.push_back(&code->schedules[number]);
      codes.push_back(code);
    }
    compile_into(&Schedule::cubin, schedules, recipe_, cache_);
    return codes;
  }

 private:
  KernelCode code_for(const lir::Kernel& kernel) const {
    KernelCode code;
    code.schedules = schedules_of(kernel);
    code.capability = recipe_.capability;
    code.approximates = recipe_.approximates;
    code.is_cooperative = kernel.is<lir::Recurrence>();
    code.has_narrow_axes = kernel.is_heavy() && !kernel.is<lir::Algorithm>();
    if (const auto* product = std::get_if<lir::Product>(&kernel.kind)) {
      code.depth_bytes = sym::product(kernel.inner_extents()) * static_cast<Int>(size_of(product->element));
      code.has_blocks = product->blocks.has_value();
      code.epilogue_cost = epilogue_cost_of(kernel);
    }
    if (kernel.is<lir::Attention>()) {
      (splits_keys(kernel) ? code.split_keys : code.keys) = kernel.extents[lir::Attention::key_axis];
      code.has_masks = !lir::masks_of(kernel).empty();
      const Exprs widths = ir::part(kernel.extents, lir::Attention::key_width_axis, kernel.axes());
      code.depth_bytes =
          2 * std::accumulate(widths.begin(), widths.end(), kernel.extents[lir::Attention::value_width_axis]);
    }
    if (is_interpreted(kernel)) {
      code.describe_region = [region = kernel.region](Ints& arguments, std::span<const Int> scalars) {
        describe_region(arguments, *region, scalars);
      };
    }
    return code;
  }

  /// Where sizes are fixed and nothing will be timed, the choice can be made now.
  std::vector<int> worth_compiling(const lir::Kernel& kernel, const KernelCode& code) const {
    std::vector<int> all(code.schedules.size());
    std::iota(all.begin(), all.end(), 0);
    if (all.size() == 1 || !has_fixed_sizes(kernel) || codegen::tuning_candidates(options_) > 1 ||
        options_.target() != "host")
      return all;
    return {rank_choices(code, all, {}, Gpu::at(options_.device().index).sms).front().schedule};
  }

  bool is_interpreted(const lir::Kernel& kernel) const { return kernel.region && options_.effort() == 0; }

  std::vector<Schedule> schedules_of(const lir::Kernel& kernel) const {
    if (kernel.is<lir::Product>()) {
      if (suits_matvec(kernel, target_)) return {schedule_matvec(kernel, target_)};
      return schedule_contract(kernel, target_, breadth_for(options_));
    }
    if (kernel.is<lir::Attention>()) return schedule_attention(kernel, target_, breadth_for(options_));
    if (kernel.is<lir::Algorithm>()) return {schedule_algorithm(kernel)};
    if (kernel.is<lir::Recurrence>()) return {schedule_recurrence(kernel, target_)};
    return {is_interpreted(kernel) ? schedule_region(*kernel.region) : schedule_loops(kernel)};
  }

  const CompileOptions options_;
  const Target target_;
  const Recipe recipe_;
  const codegen::KernelCache cache_;
};

}  // namespace

std::unique_ptr<codegen::Backend> make_backend(const CompileOptions& options) {
  return std::make_unique<CudaBackend>(options);
}

void add_ptx(runtime::Program& program, const CompileOptions& options) {
  std::vector<Schedule*> portable;
  std::vector<Schedule*> uncompiled;
  for (runtime::Kernel& kernel : program.kernels) {
    if (code_of(kernel).describe_region)
      fail<OptionError>("option 'effort' is 0, which leaves some kernels uncompiled. An artifact needs 1 or more");
    kernel.code = std::make_shared<KernelCode>(code_of(kernel));
    for (Schedule& schedule : code_of(kernel).schedules) {
      if (!schedule.tiling.is_persistent()) portable.push_back(&schedule);
      if (schedule.cubin.empty()) uncompiled.push_back(&schedule);
    }
  }
  const KernelCode& any = code_of(program.kernels.front());
  const codegen::KernelCache cache(options);
  compile_into(&Schedule::cubin, uncompiled, {any.capability, any.approximates}, cache);
  compile_into(&Schedule::ptx, portable, {any.capability, any.approximates, true}, cache);
}

}  // namespace ferrule::cuda
