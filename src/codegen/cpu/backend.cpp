#include "codegen/cpu/backend.hpp"

#include <map>

#include "codegen/cpu/llvm/toolchain.hpp"
#include "codegen/cpu/schedules.hpp"
#include "runtime/kernel_cache.hpp"

namespace ferrule::cpu {
namespace {

// Wider heads would not leave a block of queries in the first-level cache.
constexpr Int max_head_width = 512;

class CpuBackend final : public runtime::Backend {
 public:
  explicit CpuBackend(const CompileOptions& options) : options_(options), target_(target_named(options.target())) {}

  runtime::Plan empty_plan() const override { return {target_.processor}; }

  // Products compute in f32 unless the processor multiplies bf16. Half precision then still halves the weights, which
  // is what bounds a few rows' speed.
  passes::Traits traits() const override {
    const DType narrow = runtime::storage_for(options_.precision());
    const auto weights = [=](DType product) { return product == DType::f32 ? narrow : product; };
    const auto activations = [=, has_dot = target_.has_bf16_dot](DType product) {
      return has_dot && weights(product) == DType::bf16 ? DType::bf16 : DType::f32;
    };
    return {
        .activation_storage = activations,
        .weight_storage = weights,
        .panel_for = [target = target_](DType lhs, Int columns) { return panel_for(lhs, columns, target); },
        // Without VNNI, the only instruction for bytes saturates, and that for 16 bits does not.
        .integer_operands = target_.has_byte_dot ? std::pair(DType::u8, DType::i8) : std::pair(DType::i16, DType::i16),
        .multiplies_small_bytes = target_.is_x86() && !target_.has_byte_dot,
        .operand_alignment = 4,
        .fuses_attention =
            [=](DType product, Int key_width, Int value_width) {
              const bool fills_words =
                  activations(product) == DType::f32 || (key_width % 2 == 0 && value_width % 2 == 0);
              return product != DType::f64 && fills_words && std::min(key_width, value_width) > 0 &&
                     std::max(key_width, value_width) <= max_head_width;
            },
        .fuses_attention_gradient = [](DType stored) { return stored == DType::f32; },
        .takes_outer_depth = [](DType stored) { return stored == DType::f32; },
        // Its transforms magnify the rounding of weights, which half precision cannot afford.
        .has_winograd = narrow == DType::f32,
        .block_layout = [target = target_](const BlockFormat& format) { return block_layout_for(format, target); },
        // A kernel more costs a CPU next to nothing. A policy has the last word.
        .keeps_residuals_wide =
            narrow != DType::f32 && options_.to_json("policy") == CompileOptions().to_json("policy")};
  }

  std::string code(const lir::Program& program) override {
    std::vector<std::string> sources;
    std::string text;
    for (const lir::Kernel& kernel : program.kernels) {
      sources.push_back(schedule(kernel).llvm_ir);
      text += fmt::format("; kernel {}: {}\n{}\n", sources.size() - 1, name_of(kernel.kind), sources.back());
    }
    compile_all(sources, target_, options_);
    return text;
  }

  runtime::Stretch generate(lir::Program program) override {
    runtime::Stretch stretch{.program = std::move(program), .code_owner = library_};
    for (const lir::Kernel& kernel : stretch.program.kernels) stretch.on_cpu.push_back(schedule(kernel));
    if (!obstacle_to(target_.processor).empty()) return stretch;
    std::vector<std::string> unloaded;
    for (const Schedule& kernel : stretch.on_cpu) {
      if (loaded_.emplace(kernel.llvm_ir, nullptr).second) unloaded.push_back(kernel.llvm_ir);
    }
    const std::vector<std::string> objects = compile_all(unloaded, target_, options_);
    for (std::size_t i = 0; i < objects.size(); ++i) {
      loaded_[unloaded[i]] = reinterpret_cast<runtime::KernelFunction>(library_->load(objects[i], Function::name));
    }
    for (Schedule& kernel : stretch.on_cpu) kernel.function = loaded_.at(kernel.llvm_ir);
    return stretch;
  }

 private:
  Schedule schedule(const lir::Kernel& kernel) const {
    switch (kernel.kind) {
      case lir::Kernel::Kind::contract:
        if (kernel.depth_is_outer) return schedule_outer_products(kernel, target_);
        return (kernel.blocks ? schedule_blocks : schedule_contract)(kernel, target_);
      case lir::Kernel::Kind::attention: return schedule_attention(kernel, target_);
      case lir::Kernel::Kind::winograd: return schedule_winograd(kernel, target_);
      default: return schedule_loops(kernel, target_);
    }
  }

  const CompileOptions options_;
  const Target target_;

  const std::shared_ptr<Library> library_ = std::make_shared<Library>();
  std::map<std::string, runtime::KernelFunction> loaded_;
};

}  // namespace

std::vector<std::string> compile_all(const std::vector<std::string>& sources, const Target& target,
                                     const CompileOptions& options) {
  const auto& [architecture, name, features] = target.processor;
  // Raise this whenever `compile_to_object` would make other code from the same text.
  constexpr int revision = 2;
  const std::string recipe = fmt::format("LLVM {}-{} {} {} {} O{}", llvm_version(), revision, architecture, name,
                                         features, options.opt_level());
  return runtime::KernelCache(options).compile_all(sources, recipe, [&](const std::string& source) {
    return compile_to_object(source, target, options.opt_level());
  });
}

std::unique_ptr<runtime::Backend> make_backend(const CompileOptions& options) {
  for (const auto& [name, is_set] : {std::pair("effort", options.effort() != CompileOptions().effort()),
                                     {"autotune_level", options.autotune_level() > 0},
                                     {"exhaustive_tiling_search", options.exhaustive_tiling_search()},
                                     {"library_fusion", !options.library_fusion()},
                                     {"disable_device_graph", options.disable_device_graph()}}) {
    if (is_set) fail<OptionError>("option '{}' applies only to device=cuda", name);
  }
  if (options.precision() == Precision::tf32)
    fail<OptionError>("option 'precision' is tf32, which applies only to device=cuda");
  return std::make_unique<CpuBackend>(options);
}

}  // namespace ferrule::cpu
