#include "compiler/compiler.hpp"

#include <algorithm>
#include <utility>

#include "compiler/hoisting.hpp"
#include "compiler/reports.hpp"
#include "graph/text.hpp"
#include "ops/params.hpp"
#include "passes/passes.hpp"
#include "runtime/profile.hpp"

namespace ferrule::compiler {
namespace {

std::size_t node_count(const ir::Graph& graph) {
  std::size_t count = 0;
  for_each_node(graph, [&](const ir::Node&) { ++count; });
  return count;
}

std::size_t launch_count(const runtime::Program& program) {
  std::size_t count = 0;
  for_each_launch(program.steps, [&](const runtime::Launch&) { ++count; });
  return count;
}

/// A plan with all that callers see of a graph, and no code.
runtime::Plan signature_of(const ir::Graph& graph, const CompileOptions& options) {
  runtime::Plan plan{.hoists_params = options.cache_param_invariant()};
  for (const ir::Value input : graph.inputs) {
    const ir::Port port = ir::ports_of({input}).front();
    if (!is_param(input)) {
      plan.inputs.push_back(port);
      continue;
    }
    const Tensor* initial = initial_value(input);
    plan.params.push_back({port, initial ? std::optional(runtime::Constant{copy_of(*initial)}) : std::nullopt});
  }
  for (const auto& [name, value] : graph.outputs) {
    if (options.dce() || !name.starts_with(ir::unused_prefix)) plan.outputs.push_back({name, value->type});
  }
  for (const ir::State& state : graph.states) plan.states.push_back({name_of(state.current), state.current->type});
  return plan;
}

}  // namespace

void add_to_report(Report& report, const runtime::Program& program) {
  for_each_reported(program, [&](const KernelInfo& info, const runtime::Launch*) { report.kernels.push_back(info); });
  report.distinct_kernels += program.kernels.size();
  for (const runtime::Donation& donation : program.donations)
    report.donated_inputs.push_back(program.inputs[donation.input].name);
  for (const std::string& state : program.copied_states) {
    if (std::ranges::count(report.copied_states, state) == 0) report.copied_states.push_back(state);
  }
}

Compiler::Compiler(const CompileOptions& options)
    : options_(options),
      settings_(options),
      backend_(codegen::make_backend(settings_.for_backend())),
      traits_(settings_.restricted(backend_->traits())),
      constants_(options) {
  check_pass_names(options);
  if (options.raise_first() && options.raise_kernels().names.empty())
    fail<OptionError>("option 'raise_first' needs raise_kernels");
  report_.target = backend_->target().name;
  if (options.fusion_report()) report_.fusion.emplace();
}

runtime::Plan Compiler::compile(const ir::Graph& graph, std::span<const ir::Graph> special_cases,
                                const Progress& progress) {
  runtime::Plan plan = signature_of(graph, options_);
  plan.target = backend_->target();
  // The general case has all the weights, so it is compiled first, and tried last.
  runtime::Case general = compile_case(graph, progress, plan.target);
  for (const ir::Graph& special : special_cases) plan.cases.push_back(compile_case(special, nullptr, plan.target));
  plan.cases.push_back(std::move(general));
  plan.donated_inputs = report_.donated_inputs;
  if (report_.fusion) fmt::print(stderr, "{}", describe(*report_.fusion));
  return plan;
}

runtime::Case Compiler::compile_case(const ir::Graph& hir, const Progress& progress, runtime::Target& target) {
  lir::Lowered& lowered = lower(hir, options_.effort() == 0).lir;
  settings_.dispatcher.refuse_missing();
  if (options_.assert_fusion_clean() && !missed_.empty()) fail("assert_fusion_clean: {}", describe(missed_));

  const ir::Graph hoisted = options_.cache_param_invariant() ? split_off_hoisted(lowered, hir) : ir::Graph();
  lowered.program.constants = constants_.prepare(lowered.constants, progress);
  report_.weight_bytes = constants_.bytes();
  log("prepare constants", fmt::format("{} bytes", report_.weight_bytes));
  runtime::Case compiled{with_code(std::move(lowered), *backend_)};
  log("generate code", report_.target);
  if (hoisted.outputs.empty()) return compiled;

  // This runs wherever the model does, so it is generated for the model's CPU.
  const bool is_on_cpu = target.device == Device::Kind::cpu;
  const auto host = codegen::make_backend(for_host(options_).target(is_on_cpu ? targets_of(options_).front() : "host"));
  target.processor = host->target().processor;
  compiled.preparation = generate_plainly(*host, hoisted);
  for (runtime::Constant& constant : compiled.preparation->constants) constant.value = copy_of(constant.value);
  return compiled;
}

const Lowering& Compiler::analyze(const ir::Graph& graph) { return lower(graph, true); }

Lowering& Compiler::lower(const ir::Graph& hir, bool encodes_regions) {
  settings_.meet(hir);
  if (options_.lint_numerics()) {
    report_.findings = passes::lint_numerics(hir, traits_);
    fmt::print(stderr, "{}", describe(report_.findings));
  }
  Lowering& lowering = lowerings_.emplace_back();
  lowering.mir =
      run_graph_passes(hir, context_, [this](std::string_view pass, const std::string& result) { log(pass, result); });
  lir::Choices choices = settings_.choices();
  choices.encodes_regions = encodes_regions;
  lowering.lir = fuse_and_lower(lowering.mir, choices);
  const runtime::Program& program = lowering.lir.program;
  log("fuse and lower", fmt::format("{} launches of {} kernels", launch_count(program), program.kernels.size()));

  add_to_report(report_, program);
  missed_ = joined(std::move(missed_), lowering.lir.missed);
  if (report_.fusion) report_fusion(hir, lowering, choices);
  report_.dispatch = settings_.dispatcher.summary();
  if (options_.verbose()) fmt::print(stderr, "{}", describe(report_.dispatch));
  return lowering;
}

lir::Lowered Compiler::fuse_and_lower(const ir::Graph& mir, lir::Choices choices) const {
  choices.run_passes = [&](lir::TaskList& list) { run_kernel_passes(list, choices.fusion, context_); };
  return lir::lower(mir, traits_, choices);
}

void Compiler::report_fusion(const ir::Graph& hir, const Lowering& lowering, lir::Choices choices) {
  choices.fusion.keeps_apart = [](const ir::Node&) { return lir::Boundary{}; };
  const runtime::Program unfused = fuse_and_lower(lowering.mir, choices).program;
  FusionReport& fusion = report_.fusion.value();
  fusion.nodes_before += node_count(hir);
  fusion.nodes_after += node_count(lowering.mir);
  fusion.kernels_before += launch_count(unfused);
  fusion.kernels_after += launch_count(lowering.lir.program);
  fusion.bytes_before += bytes_moved(unfused);
  fusion.bytes_after += bytes_moved(lowering.lir.program);
  fusion.missed = missed_;
}

ir::Graph Compiler::run_passes(const ir::Graph& graph, const Names& names) {
  settings_.meet(graph);
  return run_named_passes(graph, names, context_);
}

std::string Compiler::inspect(const ir::Graph& graph, Level level) {
  const auto& [mir, lowered] = analyze(graph);
  if (report_.fusion) fmt::print(stderr, "{}", describe(*report_.fusion));
  if (level == Level::mir) return print(mir);
  return level == Level::lir ? to_string(lowered) : backend_->source_of(lowered.kernels);
}

void Compiler::log(std::string_view step, const std::string& result) {
  if (!options_.verbose()) return;
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double, std::milli> time = now - std::exchange(last_logged_, now);
  fmt::print(stderr, "ferrule: {:<20} {:8.1f} ms  {}\n", step, time.count(), result);
}

}  // namespace ferrule::compiler
