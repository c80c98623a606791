#include "compiler/pipeline.hpp"

#include <algorithm>
#include <utility>

#include "base/spelling.hpp"
#include "codegen/cpu/backend.hpp"
#include "codegen/cuda/backend.hpp"
#include "compiler/hoisting.hpp"
#include "compiler/reports.hpp"
#include "compiler/stages.hpp"
#include "graph/text.hpp"
#include "ops/blocks.hpp"
#include "ops/decompose.hpp"
#include "ops/params.hpp"
#include "ops/winograd.hpp"
#include "passes/passes.hpp"

namespace ferrule::compiler {
namespace {

bool has(const ir::Graph& graph, const ir::Op& op) { return std::ranges::count(graph.nodes(), &op, &ir::Node::op) > 0; }

}  // namespace

std::vector<Compiler::Pass> Compiler::model_passes() {
  using enum Pass::Role;
  using ir::Graph;
  return {
      {"fuse_welch_peaks", optimization,
       [this](const Graph& g) { return options_.no_io_peaks_output() ? g : passes::fuse_welch_peaks(g); }},
      {"shorten_sorts", optimization, passes::shorten_sorts},
      {"hoist_params", lowering,
       [this](const Graph& g) { return options_.cache_param_invariant() ? with_params_hoisted(g) : g; }},
  };
}

std::vector<Compiler::Pass> Compiler::stretch_passes() {
  using enum Pass::Role;
  using ir::Graph, ir::op::linear, ir::op::pack, ir::op::winograd;
  const Names& raised = options_.raise_kernels().names;
  return {
      {"raise_first", lowering,
       [&](const Graph& g) { return options_.raise_first() ? passes::raise_kernels(g, raised) : g; }},
      // Graph text may hold a `winograd` or a `linear` that was made for another back end.
      {"expand_foreign", lowering,
       [](const Graph& g) { return has(g, winograd) || has(g, linear) ? decompose(g) : g; }},
      {"keep_blocks_packed", lowering, [this](const Graph& g) { return passes::keep_blocks_packed(g, traits_); }},
      {"absorb_prologues", optimization,
       [this](const Graph& g) {
         return options_.fusion_opts().skip_fusion ? g : passes::absorb_prologues(g, traits_);
       }},
      {"use_winograd", optimization,
       [this](const Graph& g) { return traits_.has_winograd ? passes::use_winograd(g) : g; }},
      {"decompose", lowering,
       [](const Graph& g) { return decompose(g, {&winograd, &linear, &pack, &ir::op::softmax}); }},
      {"expand_attention", lowering,
       [this](const Graph& g) {
         return passes::expand_attention(g, [this](const ir::Node& node) { return stays_fused(node); });
       }},
      {"unfold_constants", lowering,
       [this](const Graph& g) { return options_.constant_folding() ? g : passes::unfold_constants(g); }},
      {"simplify", cleanup, passes::simplify},
      {"multiply_codes", optimization, [this](const Graph& g) { return passes::multiply_codes(g, traits_); }},
      {"assume_finite", optimization,
       [this](const Graph& g) {
         return options_.no_nan() || options_.all_finite() ? passes::assume_no_nan(g, options_.all_finite()) : g;
       }},
      {"recognize_attention", optimization, [this](const Graph& g) { return fuse_attention(g); }},
      {"decompose_softmax", lowering, [](const Graph& g) { return decompose(g, {&winograd, &linear, &pack}); }},
      {"split_reductions", optimization, passes::split_long_reductions},
      {"merge_siblings", optimization,
       [this](const Graph& g) { return settings_.merges_siblings(g) ? passes::merge_siblings(g) : g; }},
      {"raise_kernels", lowering, [&](const Graph& g) { return passes::raise_kernels(g, raised, &missed_); }},
      {"propagate_views", optimization,
       [this](const Graph& g) {
         return passes::propagate_views(g, options_.transpose_propagate(), options_.reshape_propagate());
       }},
      {"form_regions", optimization,
       [this](const Graph& g) { return passes::form_regions(g, options_.fusion_opts()); }},
      {"simplify", cleanup, passes::simplify},
      {"arrange_operands", lowering, [this](const Graph& g) { return passes::arrange_operands(g, traits_); }},
  };
}

Compiler::Compiler(const CompileOptions& options)
    : options_(options),
      settings_(options),
      backend_((options.device().kind == Device::Kind::cuda ? cuda::make_backend
                                                            : cpu::make_backend)(settings_.for_backend())),
      constants_(options),
      plan_(backend_->empty_plan()),
      traits_(settings_.restricted(backend_->traits())) {
  for (const std::string& name : options.optimize().names) {
    if (name != "all" && name != "cleanup") pass_named("option 'optimize'", name, {"all", "cleanup"});
  }
  if (options.raise_first() && options.raise_kernels().names.empty())
    fail<OptionError>("option 'raise_first' needs raise_kernels");
  report_.target = plan_.target();
  if (options.fusion_report()) report_.fusion.emplace();
}

runtime::Plan Compiler::compile(const ir::Graph& graph, std::span<const ir::Graph> special_cases,
                                const Progress& progress) {
  progress_ = progress;
  const auto add_case = [&](const ir::Graph& each) {
    plan_.cases.push_back(lower(each, [&](Stretch& stretch) {
      settings_.dispatcher.refuse_missing();
      if (options_.assert_fusion_clean() && !missed_.empty()) fail("assert_fusion_clean: {}", describe(missed_));
      return build(stretch);
    }));
  };
  add_case(graph);
  progress_ = nullptr;
  std::ranges::for_each(special_cases, add_case);
  std::ranges::rotate(plan_.cases, plan_.cases.begin() + 1);
  if (report_.fusion) fmt::print(stderr, "{}", describe(*report_.fusion));

  for (const ir::Value input : graph.inputs) {
    const ir::Port port{name_of(input), input->type};
    if (!is_param(input)) {
      plan_.inputs.push_back(port);
      continue;
    }
    const Tensor* initial = initial_value(input);
    plan_.params.push_back({port, initial ? std::optional(runtime::Constant{copy_of(*initial)}) : std::nullopt});
  }
  for (const auto& [name, value] : graph.outputs) {
    if (options_.dce() || !name.starts_with(ir::unused_prefix)) plan_.outputs.push_back({name, value->type});
  }
  for (const ir::State& state : graph.states) plan_.states.push_back({name_of(state.current), state.current->type});
  plan_.hoists_params = options_.cache_param_invariant();
  plan_.donated_inputs = report_.donated_inputs;
  return std::move(plan_);
}

const std::deque<Stretch>& Compiler::analyze(const ir::Graph& graph) {
  lower(graph, [](Stretch&) { return runtime::Stretch(); });
  return stretches_;
}

runtime::Sequence Compiler::lower(const ir::Graph& graph, const std::function<runtime::Stretch(Stretch&)>& finish) {
  settings_.meet(graph);
  if (options_.lint_numerics()) {
    report_.findings = passes::lint_numerics(graph, traits_);
    fmt::print(stderr, "{}", describe(report_.findings));
  }
  runtime::Sequence sequence = compile_in_stages(
      run(graph, model_passes()),
      {.compile = [&](const ir::Graph& hir) { return finish(lower_stretch(hir)); },
       .note_host_op = [&](const ir::Node& node) { report_.kernels.push_back({"host", {node.source}}); }});
  if (std::ranges::count(report_.kernels, "host", &KernelInfo::kind) > 0) {
    for (const ir::State& state : graph.states) report_.copied_states.push_back(name_of(state.current));
  }
  report_.dispatch = settings_.dispatcher.summary();
  if (options_.verbose()) fmt::print(stderr, "{}", describe(report_.dispatch));
  return sequence;
}

Stretch& Compiler::lower_stretch(const ir::Graph& hir) {
  settings_.dispatcher.count(hir);
  Stretch& stretch = stretches_.emplace_back(Stretch{run(hir, stretch_passes())});
  lir::Choices choices = settings_.choices_for(stretch.mir);
  stretch.lowered = lir::lower(stretch.mir, traits_, choices);
  const lir::Program& program = stretch.lowered.program;
  log("fuse and lower", fmt::format("{} launches of {} kernels", program.steps.size(), program.kernels.size()));

  for (const lir::Step& step : program.steps) report_.kernels.push_back(runtime::describe_step(program, step));
  for (const auto& [output, input] : program.donors) report_.donated_inputs.push_back(program.inputs[input].name);
  report_.distinct_kernels += program.kernels.size();
  for (const std::string& state : program.copied_states) {
    if (std::ranges::count(report_.copied_states, state) == 0) report_.copied_states.push_back(state);
  }
  missed_ = ir::joined(std::move(missed_), stretch.lowered.missed);
  if (auto& fusion = report_.fusion) {
    choices.fusion.keeps_apart = [](const ir::Node&) { return lir::Boundary{}; };
    const lir::Program unfused = lir::lower(stretch.mir, traits_, choices).program;
    *fusion = {fusion->nodes_before + hir.nodes().size(),
               fusion->nodes_after + stretch.mir.nodes().size(),
               fusion->kernels_before + unfused.steps.size(),
               fusion->kernels_after + program.steps.size(),
               fusion->bytes_before + bytes_moved(unfused),
               fusion->bytes_after + bytes_moved(program),
               missed_};
  }
  return stretch;
}

runtime::Stretch Compiler::build(Stretch& stretch) {
  const ir::Graph hoisted = options_.cache_param_invariant() ? split_off_hoisted(stretch.lowered) : ir::Graph();
  std::vector<runtime::Constant> constants = constants_.prepare(stretch.lowered.constants, progress_);
  report_.weight_bytes = constants_.bytes();
  log("prepare constants", fmt::format("{} bytes", report_.weight_bytes));
  runtime::Stretch code = backend_->generate(std::move(stretch.lowered.program));
  code.constants = std::move(constants);
  log("generate code", report_.target);
  if (hoisted.outputs.empty()) return code;

  // This runs wherever the model does, so it is generated for the model's CPU.
  const auto cpu =
      cpu::make_backend(for_host(options_).target(plan_.gpu_capability > 0 ? "host" : targets_of(options_).front()));
  plan_.processor = cpu->empty_plan().processor;
  for (runtime::Constant& constant : code.preparation.emplace_back(generate_plainly(*cpu, hoisted)).constants)
    constant.value = copy_of(constant.value);
  for (const ir::Value param : hoisted.inputs) code.prepared_from.push_back(std::stoll(name_of(param)));
  return code;
}

ir::Graph Compiler::run(ir::Graph graph, const std::vector<Pass>& passes) {
  const auto is_listed = [&](std::string_view name) { return std::ranges::count(options_.optimize().names, name) > 0; };
  for (const auto& [name, role, apply] : passes) {
    const bool is_wanted = is_listed("all") || is_listed(name) || (role == Pass::Role::cleanup && is_listed("cleanup"));
    if (role != Pass::Role::lowering && !is_wanted) continue;
    const ir::Graph before = std::exchange(graph, apply(graph));
    if (graph.storage != before.storage)
      log(name, fmt::format("{} to {} nodes", before.nodes().size(), graph.nodes().size()));
  }
  return graph;
}

Compiler::Pass Compiler::pass_named(std::string_view option, const std::string& name, const Names& presets) {
  Names known = presets;
  for (const Pass& pass : ir::joined(model_passes(), stretch_passes())) {
    if (pass.name == name) return pass;
    if (std::ranges::count(known, pass.name) == 0) known.push_back(pass.name);
  }
  fail<OptionError>("{} names the unknown pass '{}'. {}", option, name, suggestion(name, known, "passes"));
}

ir::Graph Compiler::run_passes(ir::Graph graph, const Names& names) {
  settings_.meet(graph);
  for (const std::string& name : names) graph = pass_named("the list", lower_case(name)).run(graph);
  return graph;
}

/// For attention that a graph brings fused, as a gradient does.
bool Compiler::stays_fused(const ir::Node& attend) const {
  const DType type = traits_.type_of(attend, true);
  const ir::Values scores = passes::scores_under(attend.input(0));
  const bool is_plain = weighing_of(attend) == ir::Weighing::softmax;
  const bool has_form = is_plain ? scores.size() == 1
                                 : scores.size() <= 2 && traits_.fuses_attention_gradient &&
                                       traits_.fuses_attention_gradient(traits_.activation_storage(type));
  return has_form && settings_.option_against_attention().empty() &&
         std::ranges::all_of(scores, [&](ir::Value product) {
           const auto key_width = product->input(0)->extent(-1).constant();
           const auto value_width =
               weighing_of(attend) == ir::Weighing::statistics ? key_width : attend.extent(-1).constant();
           return key_width && value_width && !product->is_static() && traits_.type_of(*product, true) == type &&
                  traits_.fuses_attention(type, *key_width, *value_width);
         });
}

/// Also finds the attention that stays unfused, to report it.
ir::Graph Compiler::fuse_attention(const ir::Graph& graph) {
  const std::string_view option = settings_.option_against_attention();
  ir::Graph fused = option.empty() ? passes::recognize_attention(graph, traits_) : graph;
  const ir::Graph wished =
      passes::recognize_attention(fused, {.fuses_attention = [](DType, Int, Int) { return true; }});
  std::multiset<std::string> native;
  for (const ir::Node& node : fused.nodes()) {
    if (node.is(ir::op::attend)) native.insert(node.source);
  }
  for (const ir::Node& node : wished.nodes()) {
    if (!node.is(ir::op::attend)) continue;
    const bool is_native = !native.extract(node.source).empty();
    settings_.dispatcher.count("attention", node.source, is_native);
    if (is_native) continue;
    missed_.push_back(
        option.empty() ? MissedFusion{node.source, "the device fuses no attention of this type and head width",
                                      "on a GPU, use f16 or bf16, and a head width that is a multiple of 8 up to 128"}
                       : MissedFusion{node.source, "fused attention is off", fmt::format("see {}", option)});
    if (options_.block_specialization() == BlockSpecialization::fused_transformer_layer) {
      fail("block_specialization is fused_transformer_layer: {}", describe(std::vector{missed_.back()}));
    }
  }
  return fused;
}

std::string Compiler::inspect(const ir::Graph& graph, Level level) {
  std::string text;
  std::size_t described = 0;
  const auto describe_host_ops = [&] {
    for (const auto& [kind, nodes] :
         std::span(report_.kernels).subspan(std::exchange(described, report_.kernels.size()))) {
      if (kind == "host") text += fmt::format("host op from {}\n", sym::quoted(nodes.front()));
    }
  };
  lower(graph, [&](Stretch& stretch) {
    const lir::Program& program = stretch.lowered.program;
    describe_host_ops();
    text += level == Level::mir   ? print(stretch.mir)
            : level == Level::lir ? to_string(program)
                                  : backend_->code(program);
    return runtime::Stretch();
  });
  describe_host_ops();
  if (report_.fusion) fmt::print(stderr, "{}", describe(*report_.fusion));
  return text;
}

void Compiler::log(std::string_view step, const std::string& result) {
  if (!options_.verbose()) return;
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double, std::milli> time = now - std::exchange(last_logged_, now);
  fmt::print(stderr, "ferrule: {:<20} {:8.1f} ms  {}\n", step, time.count(), result);
}

}  // namespace ferrule::compiler
