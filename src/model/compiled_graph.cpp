#include "model/compiled_graph.hpp"

#include <algorithm>

#include "codegen/kernel_cache.hpp"
#include "codegen/tuner.hpp"
#include "compiler/compiler.hpp"
#include "runtime/cores.hpp"
#include "runtime/tensors.hpp"

namespace ferrule::detail {
namespace {

runtime::LoadSettings settings_for(const runtime::Target& target, const CompileOptions& options) {
  const int threads = options.threads() > 0 ? options.threads() : runtime::allowed_threads();
  const int index = options.device().index;
  return {.device_index = index,
          .module = {threads, !options.disable_device_graph(),
                     std::bind_front(&codegen::KernelCache::compile_all, codegen::KernelCache(options))},
          .tuner = target.device == Device::Kind::cpu ? nullptr : codegen::make_tuner(options),
          .limits = [=](DType lhs) { return codegen::limits_of(target, index, threads, lhs); }};
}

}  // namespace

CompiledGraph::CompiledGraph(const ir::Graph& graph, const CompileOptions& options, const Extras& extras) {
  std::vector<std::pair<runtime::Plan, Report>> compiled;
  for (const std::string& target : compiler::targets_of(options)) {
    compiler::Compiler compiler(CompileOptions(options).target(target));
    runtime::Plan plan = compiler.compile(graph, extras.special_cases, extras.progress);
    plan.notes = extras.notes;
    compiled.emplace_back(std::move(plan), compiler.report());
    if (compiled.back().first.target.processor.architecture != compiled.front().first.target.processor.architecture) {
      fail<OptionError>("option 'target' mixes x86 and AArch64, and an artifact is for one of them");
    }
  }
  std::ranges::stable_sort(compiled, std::greater(), [](const auto& each) {
    return std::pair(each.first.target.generation, each.first.target.processor.features.size());
  });
  for (auto& each : compiled) plans_.push_back(std::move(each.first));

  std::size_t chosen = 0;
  try {
    chosen = runtime::choose_plan(plans_, options.device().index);
  } catch (const DeviceError& error) {
    obstacle_ = error.what();
  }
  report = compiled[chosen].second;
  if (obstacle_.empty()) instance_.emplace(plans_[chosen], settings_for(plans_[chosen].target, options));
}

CompiledGraph::CompiledGraph(runtime::Plan plan, const CompileOptions& options) {
  report = {.target = plan.target.name};
  std::map<Int, std::size_t> weights;
  for_each_constant(plan,
                    [&](const runtime::Constant& constant) { weights[constant.offset] = constant.value.bytes(); });
  for (const auto& [offset, bytes] : weights) report.weight_bytes += bytes;
  for (const runtime::Case& each : plan.cases) compiler::add_to_report(report, each.program);
  plans_.push_back(std::move(plan));
  instance_.emplace(plans_.front(), settings_for(plans_.front().target, options));
}

const runtime::Instance& CompiledGraph::instance() const {
  if (!instance_) throw DeviceError(obstacle_);
  return *instance_;
}

std::vector<runtime::Plan> CompiledGraph::plans_to_save() const {
  std::vector<runtime::Plan> plans = plans_;
  if (!instance_) return plans;
  for (runtime::Plan& plan : plans) {
    for (std::size_t i = 0; i < plan.params.size(); ++i) {
      if (const auto value = instance_->params.value_of(i)) plan.params[i].initial = {*value};
    }
    for_each_constant(plan, [&](runtime::Constant& constant) { constant.value = runtime::on_host(constant.value); });
  }
  return plans;
}

std::vector<KernelProfile> median_profile(const std::function<void(std::vector<KernelProfile>*)>& run) {
  constexpr std::size_t runs = 9;
  std::vector<std::vector<KernelProfile>> profiles(runs);
  run(nullptr);
  for (std::vector<KernelProfile>& profile : profiles) run(&profile);
  std::vector<KernelProfile> medians = profiles.front();
  for (std::size_t kernel = 0; kernel < medians.size(); ++kernel) {
    std::vector<double> times;
    for (const auto& profile : profiles) times.push_back(profile.at(kernel).seconds);
    std::ranges::sort(times);
    medians[kernel].seconds = times[runs / 2];
  }
  // On a busy machine the probe may have been slower than a kernel, which then shows what the limit is at least.
  std::map<double, double> best_rates;
  for (const KernelProfile& row : medians) {
    double& best = best_rates[row.peak_flops_per_second];
    best = std::max({best, row.peak_flops_per_second, row.seconds > 0 ? row.flops / row.seconds : 0});
  }
  for (KernelProfile& row : medians) row.peak_flops_per_second = best_rates[row.peak_flops_per_second];
  return medians;
}

}  // namespace ferrule::detail
