#include "codegen/vulkan/backend.hpp"

#include <algorithm>

#include "codegen/vulkan/schedules.hpp"
#include "runtime/devices/vulkan/gpu.hpp"

namespace ferrule::vulkan {
namespace {

// A thread's neighbours read the next columns of a panel.
constexpr int panel_width = 8;

Target target_of(const CompileOptions& options) {
  if (options.target() == "host") return Gpu::at(options.device().index).adapter.target;
  if (const std::optional<Target> target = Target::named(options.target())) return *target;
  fail<OptionError>(
      "option 'target' is '{}', and for Vulkan must be host, or such as subgroup32 or subgroup64-matrix16x16x16. "
      "`ferrule devices` gives that of each device",
      options.target());
}

bool is_float32_or_less(DType stored) { return stored == DType::f32 || is_half(stored); }

Schedule schedule_algorithm(const lir::Kernel& kernel, const Settings& settings) {
  static const std::map<const ir::Op*, Schedule (*)(const lir::Kernel&, const Settings&)> schedules{
      {&ir::op::sort_runs, schedule_sort_runs},   {&ir::op::merge_runs, schedule_merge_runs},
      {&ir::op::pack_flags, schedule_pack_flags}, {&ir::op::flag_offsets, schedule_flag_offsets},
      {&ir::op::suppress, schedule_suppress},     {&ir::op::fft, schedule_fft}};
  return schedules.at(kernel.as<lir::Algorithm>().op)(kernel, settings);
}

class VulkanBackend final : public codegen::Backend {
 public:
  explicit VulkanBackend(const CompileOptions& options)
      : storage_(codegen::storage_for(options.precision())),
        settings_{target_of(options), is_half(storage_) ? Accuracy::half : Accuracy::full} {}

  runtime::Target target() const override {
    const auto generation = std::ranges::count_if(
        std::array{DType::f16, DType::bf16}, [&](DType element) { return settings_.target.has_matrices_of(element); });
    return {Device::Kind::vulkan, settings_.target.name(), {runtime::this_architecture}, static_cast<int>(generation)};
  }

  passes::Traits traits() const override {
    const auto storage = [narrow = storage_](DType product) { return product == DType::f32 ? narrow : product; };
    const auto attends = [](DType stored, Int widest) {
      return is_float32_or_less(stored) && widest <= max_head_width;
    };
    return {.activation_storage = storage,
            .weight_storage = storage,
            .integer_operands = std::pair(DType::u8, DType::i8),
            .operand_alignment = 16,
            .fuses_attention =
                [=](DType product, Int key_width, Int value_width) {
                  return std::min(key_width, value_width) > 0 && attends(product, std::max(key_width, value_width));
                },
            .fuses_attention_gradient = attends,
            .attends_to_codes = [](DType, Int, Int, Int) { return true; },
            .takes_outer_depth = is_float32_or_less,
            .direct_group_channels = 8,
            .needs_many_rows = true,
            .block_layout = [](const BlockFormat& format) { return BlockLayout{format, panel_width, true}; },
            .rows = row_limits};
  }

  bool takes_prologue(const lir::Kernel& product) const override {
    return is_only_matvec(product) && product.extents[lir::Product::batch_axis] == 1 &&
           sym::fixed_sizes(product.extents);
  }

  std::string source_of(std::span<const lir::Kernel> kernels) override {
    std::string text;
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      for (const Schedule& schedule : schedules_of(kernels[i]))
        text += fmt::format("; kernel {}: {}, {}\n{}\n", i, kind_name(kernels[i]), schedule.name,
                            spirv::listing_of(schedule.spirv));
    }
    return text;
  }

  codegen::Codes generate(std::span<const lir::Kernel> kernels) override {
    codegen::Codes codes;
    for (const lir::Kernel& kernel : kernels) {
      const auto code = std::make_shared<KernelCode>();
      code->schedules = schedules_of(kernel);
      code->subgroup_size = settings_.target.subgroup_size;
      code->has_narrow_axes = kernel.is_heavy() && !kernel.is<lir::Algorithm>();
      codes.push_back(code);
    }
    return codes;
  }

 private:
  Schedules schedules_of(const lir::Kernel& kernel) const {
    if (kernel.is<lir::Product>()) return schedule_product(kernel, settings_);
    if (kernel.is<lir::Attention>()) return schedule_attention(kernel, settings_);
    if (kernel.is<lir::Algorithm>()) return {schedule_algorithm(kernel, settings_)};
    if (kernel.has(lir::Instruction::Kind::scan)) return {schedule_scan(kernel, settings_)};
    return {schedule_loops(kernel, settings_)};
  }

  const DType storage_;
  const Settings settings_;
};

}  // namespace

std::unique_ptr<codegen::Backend> make_backend(const CompileOptions& options) {
  return std::make_unique<VulkanBackend>(options);
}

}  // namespace ferrule::vulkan
