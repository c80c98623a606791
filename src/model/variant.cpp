#include "model/variant.hpp"

#include <algorithm>

#include "codegen/cpu/limits.hpp"
#include "codegen/cuda/limits.hpp"
#include "codegen/cuda/tuner.hpp"
#include "compiler/pipeline.hpp"
#include "runtime/cores.hpp"

namespace ferrule::detail {
namespace {

artifact::LoadSettings settings_for(const runtime::Plan& plan, const CompileOptions& options) {
  const int threads = options.threads() > 0 ? options.threads() : runtime::allowed_threads();
  const int gpu = options.device().index;
  if (plan.gpu_capability == 0) {
    return {.threads = threads, .limits = [=, target = cpu::target_of(plan.processor)](DType lhs) {
              return limits_of(target, lhs, threads);
            }};
  }
  return {threads, gpu, !options.disable_device_graph(), cuda::make_tuner(options),
          [gpu](DType lhs) { return limits_of(cuda::Gpu::at(gpu), lhs); }};
}

}  // namespace

Variant::Variant(const ir::Graph& graph, const CompileOptions& options, const Extras& extras) {
  std::vector<std::pair<runtime::Plan, Report>> compiled;
  for (const std::string& target : compiler::targets_of(options)) {
    compiler::Compiler compiler(CompileOptions(options).target(target));
    runtime::Plan plan = compiler.compile(graph, extras.special_cases, extras.progress);
    plan.notes = extras.notes;
    compiled.emplace_back(std::move(plan), compiler.report());
    if (compiled.back().first.processor.architecture != compiled.front().first.processor.architecture) {
      fail<OptionError>("option 'target' mixes x86 and AArch64, and an artifact is for one of them");
    }
  }
  std::ranges::stable_sort(compiled, std::greater(), [](const auto& each) {
    return std::pair(each.first.gpu_capability, each.first.processor.features.size());
  });
  for (auto& each : compiled) plans_.push_back(std::move(each.first));

  std::size_t chosen = 0;
  try {
    chosen = artifact::choose_plan(plans_, options.device().index);
  } catch (const DeviceError& error) {
    obstacle_ = error.what();
  }
  report = compiled[chosen].second;
  if (const int wanted = plans_[chosen].gpu_capability; obstacle_.empty() && wanted > 0) {
    const cuda::Gpu& gpu = cuda::Gpu::at(options.device().index);
    if (!cuda::runs_cubins_for(gpu, wanted))
      obstacle_ = fmt::format("the {} is sm_{}, and cannot run code for sm_{} until it is saved and loaded", gpu.name,
                              gpu.capability, wanted);
  }
  if (obstacle_.empty()) instance_.emplace(plans_[chosen], settings_for(plans_[chosen], options));
}

Variant::Variant(runtime::Plan plan, const CompileOptions& options) {
  report = {.target = plan.target(), .donated_inputs = plan.donated_inputs};
  std::map<Int, std::size_t> weights;
  for_each_constant(plan,
                    [&](const runtime::Constant& constant) { weights[constant.offset] = constant.value.bytes(); });
  for (const auto& [offset, bytes] : weights) report.weight_bytes += bytes;
  for_each_stretch(plan, [&](const runtime::Stretch& stretch) {
    for (const lir::Step& step : stretch.program.steps)
      report.kernels.push_back(runtime::describe_step(stretch.program, step));
    report.distinct_kernels += stretch.program.kernels.size();
    report.copied_states = stretch.program.copied_states;
  });
  plans_.push_back(std::move(plan));
  instance_.emplace(plans_.front(), settings_for(plans_.front(), options));
}

const artifact::Instance& Variant::instance() const {
  if (!instance_) throw DeviceError(obstacle_);
  return *instance_;
}

std::vector<runtime::Plan> Variant::plans_to_save() const {
  std::vector<runtime::Plan> plans = plans_;
  if (!instance_) return plans;
  for (runtime::Plan& plan : plans) {
    for (std::size_t i = 0; i < plan.params.size(); ++i) {
      if (const auto value = instance_->params.value_of(i)) plan.params[i].initial = {*value};
    }
    for_each_constant(
        plan, [&](runtime::Constant& constant) { constant.value = instance_->transfer(constant.value, {}, nullptr); });
  }
  return plans;
}

std::vector<KernelProfile> median_profile(const std::function<void(std::vector<KernelProfile>&)>& run) {
  constexpr std::size_t runs = 9;
  std::vector<std::vector<KernelProfile>> profiles(runs);
  std::ranges::for_each(profiles, run);
  std::vector<KernelProfile> medians = profiles.front();
  for (std::size_t kernel = 0; kernel < medians.size(); ++kernel) {
    std::vector<double> times;
    for (const auto& profile : profiles) times.push_back(profile.at(kernel).seconds);
    std::ranges::sort(times);
    medians[kernel].seconds = times[runs / 2];
  }
  return medians;
}

}  // namespace ferrule::detail
