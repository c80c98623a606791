#include "codegen/cpu/backend.hpp"

#include <map>

#include "codegen/cpu/algorithms.hpp"
#include "codegen/cpu/llvm/toolchain.hpp"
#include "codegen/cpu/schedules.hpp"
#include "codegen/kernel_cache.hpp"

namespace ferrule::cpu {
namespace {

// Wider heads would not leave a block of queries in the first-level cache.
constexpr Int max_head_width = 640;

class CpuBackend final : public codegen::Backend {
 public:
  explicit CpuBackend(const CompileOptions& options) : options_(options), target_(target_named(options.target())) {}

  runtime::Target target() const override {
    const runtime::Processor& processor = target_.processor;
    return {.name = target_.is_x86() ? processor.name : processor.architecture, .processor = processor};
  }

  // Products compute in f32 unless the processor multiplies bf16. Half precision then still halves the weights, which
  // is what bounds a few rows' speed.
  passes::Traits traits() const override {
    const DType narrow = codegen::storage_for(options_.precision());
    const auto weights = [=](DType product) { return product == DType::f32 ? narrow : product; };
    const auto activations = [=, has_dot = target_.has_bf16_dot](DType product) {
      if (product == DType::f64) return product;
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
        .fuses_attention_gradient = [](DType stored, Int) { return stored == DType::f32; },
        .attends_to_codes = [lanes = target_.lanes](DType, Int queries, Int,
                                                    Int) { return queries <= few_queries_for(lanes); },
        .takes_outer_depth = [](DType stored) { return stored == DType::f32; },
        // Its transforms magnify the rounding of weights, which half precision cannot afford.
        .has_winograd = narrow == DType::f32,
        .packs_as_it_goes = true,
        .direct_group_channels = target_.lanes / 2,
        .block_layout = [target = target_](const BlockFormat& format) { return block_layout_for(format, target); },
        // A kernel more costs a CPU next to nothing. A policy has the last word.
        .keeps_residuals_wide =
            narrow != DType::f32 && options_.to_json("policy") == CompileOptions().to_json("policy")};
  }

  std::string source_of(std::span<const lir::Kernel> kernels) override {
    std::vector<std::string> sources;
    std::string text;
    for (const lir::Kernel& kernel : kernels) {
      sources.push_back(schedule(kernel).llvm_ir);
      text += fmt::format("; kernel {}: {}\n{}\n", sources.size() - 1, kind_name(kernel), sources.back());
    }
    compile_all(sources, target_, options_);
    return text;
  }

  codegen::Codes generate(std::span<const lir::Kernel> kernels) override {
    std::vector<Schedule> schedules;
    for (const lir::Kernel& kernel : kernels) schedules.push_back(schedule(kernel));
    if (obstacle_to(target_.processor).empty()) load(schedules);
    codegen::Codes codes;
    for (Schedule& each : schedules) {
      auto code = std::make_shared<KernelCode>();
      code->tasks = each.tasks;
      code->cycles_per_task = each.cycles_per_task;
      code->scratch_bytes = each.scratch_bytes;
      code->tasks_that_share = each.tasks_that_share;
      code->function = loaded_[each.llvm_ir];
      code->library = library_;
      code->llvm_ir = std::move(each.llvm_ir);
      codes.push_back(code);
    }
    return codes;
  }

 private:
  void load(const std::vector<Schedule>& schedules) {
    std::vector<std::string> unloaded;
    for (const Schedule& each : schedules) {
      if (loaded_.emplace(each.llvm_ir, nullptr).second) unloaded.push_back(each.llvm_ir);
    }
    const std::vector<std::string> objects = compile_all(unloaded, target_, options_);
    for (std::size_t i = 0; i < objects.size(); ++i)
      loaded_[unloaded[i]] = reinterpret_cast<runtime::KernelFunction>(library_->load(objects[i], Function::name));
  }

  Schedule schedule(const lir::Kernel& kernel) const {
    if (const auto* product = std::get_if<lir::Product>(&kernel.kind)) {
      if (product->lhs_depth_is_outer) return schedule_outer_products(kernel, target_);
      if (product->is_unpacked) return schedule_unpacked(kernel, target_);
      return product->blocks ? schedule_blocks(kernel, target_) : schedule_contract(kernel, target_);
    }
    if (kernel.is<lir::Algorithm>()) return schedule_algorithm(kernel, target_);
    if (kernel.is<lir::Attention>()) return schedule_attention(kernel, target_);
    return kernel.is<lir::Winograd>() ? schedule_winograd(kernel, target_) : schedule_loops(kernel, target_);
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
  return codegen::KernelCache(options).compile_all(sources, recipe, [&](const std::string& source) {
    return compile_to_object(source, target, options.opt_level());
  });
}

std::unique_ptr<codegen::Backend> make_backend(const CompileOptions& options) {
  return std::make_unique<CpuBackend>(options);
}

}  // namespace ferrule::cpu
