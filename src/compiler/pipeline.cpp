#include "compiler/pipeline.hpp"

#include <algorithm>
#include <utility>

#include "base/spelling.hpp"
#include "compiler/attention.hpp"
#include "compiler/hoisting.hpp"
#include "kernel/passes.hpp"
#include "ops/blocks.hpp"
#include "ops/decompose.hpp"
#include "ops/experts.hpp"
#include "ops/forest.hpp"
#include "ops/winograd.hpp"
#include "passes/alignment.hpp"
#include "passes/images.hpp"
#include "passes/passes.hpp"

namespace ferrule::compiler {
namespace {

using ir::Graph, ir::op::expert_product, ir::op::forest, ir::op::linear, ir::op::pack, ir::op::softmax,
    ir::op::winograd;
using lir::FusionRules, lir::TaskList;

/// Lowering passes always run. The option `optimize` chooses among the others.
enum Role : std::uint8_t { lowering, cleanup, optimization };

using ImportPass = Graph (*)(const Graph&, const ImportContext&);
using GraphPass = Graph (*)(const Graph&, const Context&);
using KernelPass = void (*)(TaskList&, const FusionRules&, const Context&);

struct Pass {
  std::string_view name;
  Role role;
  std::variant<ImportPass, GraphPass, KernelPass> run;
};

bool has(const Graph& graph, const ir::Op& op) { return std::ranges::count(graph.nodes(), &op, &ir::Node::op) > 0; }

// In the order that they run.
constexpr auto all_passes = std::to_array<Pass>({
    // As a model is imported. The result is HIR.
    {"bind_params", lowering, [](const Graph& g, const ImportContext& c) { return passes::bind_params(g, c.options); }},
    {"unroll_loops", lowering,
     [](const Graph& g, const ImportContext& c) {
       return c.is_unrolled ? g : passes::unroll_loops(g, c.options.scan_unroll_max_length());
     }},
    {"quantize_products", lowering,
     [](const Graph& g, const ImportContext& c) {
       return passes::quantize_products(g, c.options.scaled_quant(), c.keeps_gradients);
     }},

    // On named ops.
    {"fuse_welch_peaks", optimization,
     [](const Graph& g, const Context& c) { return c.options.no_io_peaks_output() ? g : passes::fuse_welch_peaks(g, c.traits.rows); }},
    {"sort_by_expert", lowering, [](const Graph& g, const Context& c) { return passes::sort_by_expert(g, c.traits); }},
    {"shorten_sorts", optimization, [](const Graph& g, const Context&) { return passes::shorten_sorts(g); }},
    {"lower_sorts", lowering, [](const Graph& g, const Context& c) { return passes::lower_sorts(g, c.traits.rows); }},
    {"lower_fourier", lowering,
     [](const Graph& g, const Context& c) { return passes::lower_fourier(g, c.traits.rows); }},
    {"hoist_params", lowering,
     [](const Graph& g, const Context& c) { return c.options.cache_param_invariant() ? with_params_hoisted(g) : g; }},
    {"count_op_kinds", lowering,
     [](const Graph& g, const Context& c) {
       c.settings.dispatcher.count(g);
       return g;
     }},
    {"raise_first", lowering, [](const Graph& g, const Context& c) { return raised_first(g, c.options); }},
    // Graph text may hold a `winograd` or a `pack` that was made for another back end.
    {"expand_foreign", lowering,
     [](const Graph& g, const Context&) { return has(g, winograd) || has(g, pack) ? decompose(g) : g; }},
    {"keep_blocks_packed", lowering,
     [](const Graph& g, const Context& c) { return passes::keep_blocks_packed(g, c.traits); }},
    {"split_norms", optimization, [](const Graph& g, const Context& c) { return passes::split_norms(g, c.traits); }},
    {"grow_concats", optimization, [](const Graph& g, const Context&) { return passes::grow_concats(g); }},
    {"convolve_narrow_groups", optimization,
     [](const Graph& g, const Context& c) { return passes::convolve_narrow_groups(g, c.traits); }},
    {"use_winograd", optimization,
     [](const Graph& g, const Context& c) { return c.traits.has_winograd ? passes::use_winograd(g) : g; }},
    // A forest's kernel gives one task many rows. Where those could not fill the device, each row and tree is a thread.
    {"decompose", lowering,
     [](const Graph& g, const Context& c) {
       return decompose(g, {&winograd, &linear, &expert_product, &pack, &softmax, c.traits.needs_many_rows ? nullptr : &forest});
     }},

    // On primitives. The result is MIR.
    {"expand_attention", lowering, expand_unsupported_attention},
    {"unfold_constants", lowering,
     [](const Graph& g, const Context& c) { return c.options.constant_folding() ? g : passes::unfold_constants(g); }},
    {"simplify", cleanup, [](const Graph& g, const Context&) { return passes::simplify(g); }},
    {"multiply_codes", optimization,
     [](const Graph& g, const Context& c) { return passes::multiply_codes(g, c.traits); }},
    {"lower_float8", lowering, [](const Graph& g, const Context& c) { return passes::lower_float8(g, c.traits); }},
    {"assume_finite", optimization,
     [](const Graph& g, const Context& c) {
       return c.options.no_nan() || c.options.all_finite() ? passes::assume_no_nan(g, c.options.all_finite()) : g;
     }},
    {"recognize_attention", optimization, fuse_attention},
    {"narrow_lookups", optimization, [](const Graph& g, const Context&) { return passes::narrow_lookups(g); }},
    {"decompose_softmax", lowering,
     [](const Graph& g, const Context&) { return decompose(g, {&winograd, &linear, &expert_product, &pack, &forest}); }},
    {"split_reductions", optimization, [](const Graph& g, const Context& c) { return passes::split_long_reductions(g, c.traits); }},
    {"split_scans", optimization,
     [](const Graph& g, const Context& c) { return c.traits.needs_many_rows ? passes::split_long_scans(g) : g; }},
    {"merge_siblings", optimization,
     [](const Graph& g, const Context& c) { return c.settings.merges_siblings(g) ? passes::merge_siblings(g) : g; }},
    {"align_products", optimization, [](const Graph& g, const Context& c) { return passes::align_products(g, c.traits); }},
    {"raise_kernels", lowering,
     [](const Graph& g, const Context& c) {
       return passes::raise_kernels(g, c.options.raise_kernels().names, &c.missed);
     }},
    {"propagate_views", optimization,
     [](const Graph& g, const Context& c) {
       return passes::propagate_views(g, c.options.transpose_propagate(), c.options.reshape_propagate());
     }},
    {"form_regions", optimization,
     [](const Graph& g, const Context& c) { return passes::form_regions(g, c.options.fusion_opts()); }},
    {"simplify", cleanup, [](const Graph& g, const Context&) { return passes::simplify(g); }},
    {"sum_scattered_rows", lowering,
     [](const Graph& g, const Context& c) {
       return c.traits.needs_many_rows ? passes::sum_scattered_rows(g, c.traits.rows) : g;
     }},
    {"arrange_operands", lowering,
     [](const Graph& g, const Context& c) { return passes::arrange_operands(g, c.traits); }},

    // On kernels, once fusion has made them. The result is LIR.
    {"absorb_prologues", optimization,
     [](TaskList& list, const FusionRules& rules, const Context& c) {
       absorb_prologues(list, rules, [&](const lir::Kernel& product) { return c.backend.takes_prologue(product); });
     }},
    {"remove_copies", lowering,
     [](TaskList& list, const FusionRules&, const Context& c) { remove_copies(list, c.settings.updates_in_place()); }},
    {"overwrite_spent_rows", lowering,
     [](TaskList& list, const FusionRules&, const Context&) { overwrite_spent_rows(list); }},
    {"find_donors", lowering,
     [](TaskList& list, const FusionRules&, const Context& c) { find_donors(list, c.settings.donated_inputs()); }},
    {"double_buffer_carried", lowering,
     [](TaskList& list, const FusionRules&, const Context&) { double_buffer_carried(list); }},
    // With effort 0, each kernel must keep its encoding as a region, which has one store.
    {"merge_kernels", optimization,
     [](TaskList& list, const FusionRules& rules, const Context& c) {
       if (c.options.effort() > 0) merge_kernels(list, rules);
     }},
    {"batch_launches", optimization,
     [](TaskList& list, const FusionRules& rules, const Context& c) {
       if (c.options.effort() > 0 && c.traits.needs_many_rows) batch_launches(list, rules);
     }},
    {"check_indices_early", optimization,
     [](TaskList& list, const FusionRules&, const Context& c) {
       if (c.options.effort() > 0 && c.traits.needs_many_rows) check_indices_early(list);
     }},
    {"share_offsets", lowering, [](TaskList& list, const FusionRules&, const Context&) { share_offsets(list); }},
});

/// Calls `visit` with the name and the function of each pass of one kind that the options want.
template <class Kind, class Visit>
void for_each_wanted(const CompileOptions& options, const Visit& visit) {
  const auto is_listed = [&](std::string_view name) { return std::ranges::count(options.optimize().names, name) > 0; };
  for (const auto& [name, role, run] : all_passes) {
    const bool is_chosen = is_listed("all") || is_listed(name) || (role == cleanup && is_listed("cleanup"));
    if (std::holds_alternative<Kind>(run) && (role == lowering || is_chosen)) visit(name, std::get<Kind>(run));
  }
}

/// The pass with this name, which `option` gave.
const Pass& pass_named(std::string_view option, const std::string& name, Names known = {}) {
  for (const Pass& pass : all_passes) {
    if (pass.name == name) return pass;
    if (std::ranges::count(known, pass.name) == 0) known.emplace_back(pass.name);
  }
  fail<OptionError>("{} names the unknown pass '{}'. {}", option, name, suggestion(name, known, "passes"));
}

Graph run_everywhere(GraphPass pass, const Graph& graph, const Context& context) {
  return with_subgraphs(pass(graph, context),
                        [&](const Graph& region) { return run_everywhere(pass, region, context); });
}

}  // namespace

Graph run_import_passes(Graph graph, const ImportContext& context) {
  for_each_wanted<ImportPass>(context.options,
                              [&](std::string_view, ImportPass pass) { graph = pass(graph, context); });
  return graph;
}

Graph raised_first(const Graph& graph, const CompileOptions& options) {
  if (!options.raise_first()) return graph;
  if (options.raise_kernels().names.empty()) fail<OptionError>("option 'raise_first' needs raise_kernels");
  const Graph nested = with_subgraphs(graph, [&](const Graph& region) { return raised_first(region, options); });
  return passes::raise_kernels(nested, options.raise_kernels().names);
}

Graph run_graph_passes(Graph graph, const Context& context, const Log& log) {
  for_each_wanted<GraphPass>(context.options, [&](std::string_view name, GraphPass pass) {
    const Graph before = std::exchange(graph, run_everywhere(pass, graph, context));
    if (graph.storage != before.storage)
      log(name, fmt::format("{} to {} nodes", before.nodes().size(), graph.nodes().size()));
  });
  return graph;
}

Graph run_named_passes(Graph graph, const Names& names, const Context& context) {
  for (const std::string& name : names) {
    const Pass& pass = pass_named("the list", lower_case(name));
    if (std::holds_alternative<KernelPass>(pass.run))
      fail<OptionError>("the pass '{}' works on kernels, not on the graph. See its result at the level lir", name);
    // Those of import have run already.
    if (const auto* run = std::get_if<GraphPass>(&pass.run)) graph = run_everywhere(*run, graph, context);
  }
  return graph;
}

void run_kernel_passes(TaskList& list, const FusionRules& rules, const Context& context) {
  for_each_wanted<KernelPass>(context.options, [&](std::string_view, KernelPass pass) { pass(list, rules, context); });
}

void check_pass_names(const CompileOptions& options) {
  for (const std::string& name : options.optimize().names) {
    if (name != "all" && name != "cleanup") pass_named("option 'optimize'", name, {"all", "cleanup"});
  }
}

}  // namespace ferrule::compiler
