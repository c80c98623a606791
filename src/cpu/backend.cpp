#include "cpu/backend.hpp"

#include <map>

#include "cpu/executable.hpp"
#include "cpu/limits.hpp"
#include "cpu/llvm/toolchain.hpp"
#include "cpu/schedules.hpp"
#include "runtime/kernel_cache.hpp"

namespace ferrule::cpu {
namespace {

// Wider heads would not leave a block of queries in the first-level cache.
constexpr Int max_head_width = 512;

class CpuBackend final : public runtime::Backend {
 public:
  explicit CpuBackend(const CompileOptions& options)
      : options_(options), target_(target_named(options.target())), cache_(options) {}

  std::string target() const override { return target_.name; }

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
        .operand_alignment = 4,
        .fuses_attention =
            [=](DType product, Int key_width, Int value_width) {
              const bool fills_words =
                  activations(product) == DType::f32 || (key_width % 2 == 0 && value_width % 2 == 0);
              return product != DType::f64 && fills_words && std::min(key_width, value_width) > 0 &&
                     std::max(key_width, value_width) <= max_head_width;
            },
        // Its transforms magnify the rounding of weights, which half precision cannot afford.
        .has_winograd = narrow == DType::f32};
  }

  std::string code(const lir::Program& program) override {
    std::vector<std::string> sources;
    std::string text;
    for (const lir::Kernel& kernel : program.kernels) {
      sources.push_back(schedule(kernel).llvm_ir);
      text += fmt::format("; kernel {}: {}\n{}\n", sources.size() - 1, name_of(kernel.kind), sources.back());
    }
    compile(sources);
    return text;
  }

  std::unique_ptr<runtime::Executable> build(lir::Program program, std::vector<Tensor> constants) override {
    if (!target_.runs_here) fail<OptionError>("this processor cannot run code for the target '{}'", target_.name);
    std::vector<Schedule> schedules;
    std::vector<std::string> unloaded;
    for (const lir::Kernel& kernel : program.kernels) {
      schedules.push_back(schedule(kernel));
      if (loaded_.emplace(schedules.back().llvm_ir, nullptr).second) unloaded.push_back(schedules.back().llvm_ir);
    }
    const std::vector<std::string> objects = compile(unloaded);
    for (std::size_t i = 0; i < objects.size(); ++i) {
      loaded_[unloaded[i]] = reinterpret_cast<runtime::KernelFunction>(library_->load(objects[i], Function::name));
    }
    std::vector<LoadedKernel> kernels;
    for (const auto& [llvm_ir, tasks, cycles, scratch, sharing, is_serial] : schedules) {
      kernels.push_back({loaded_.at(llvm_ir), tasks, cycles, scratch, sharing, is_serial});
    }
    const int threads = options_.threads() > 0 ? options_.threads() : runtime::allowed_threads();
    return make_executable(std::move(program), std::move(kernels), library_, std::move(constants), threads,
                           [target = target_, threads](DType lhs) { return limits_of(target, lhs, threads); });
  }

  runtime::Transfer transfer() override {
    return [](const Tensor& tensor, Device, void*) { return tensor; };
  }

 private:
  Schedule schedule(const lir::Kernel& kernel) const {
    switch (kernel.kind) {
      case lir::Kernel::Kind::contract: return schedule_contract(kernel, target_);
      case lir::Kernel::Kind::attention: return schedule_attention(kernel, target_);
      case lir::Kernel::Kind::winograd: return schedule_winograd(kernel, target_);
      default: return schedule_loops(kernel, target_);
    }
  }

  std::vector<std::string> compile(const std::vector<std::string>& sources) const {
    const std::string recipe =
        fmt::format("LLVM {} {} {} O{}", llvm_version(), target_.name, target_.features, options_.opt_level());
    return cache_.compile_all(sources, recipe, [&](const std::string& source) {
      return compile_to_object(source, target_, options_.opt_level());
    });
  }

  const CompileOptions options_;
  const Target target_;
  const runtime::KernelCache cache_;
  const std::shared_ptr<Library> library_ = std::make_shared<Library>();
  std::map<std::string, runtime::KernelFunction> loaded_;
};

}  // namespace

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
