// Reflection on HIR, MIR and LIR.
#include "reflect/levels.hpp"

#include <algorithm>

#include "builder/access.hpp"
#include "codegen/kernel_cache.hpp"
#include "compiler/reports.hpp"
#include "graph/text.hpp"
#include "kernel/region.hpp"
#include "ops/params.hpp"
#include "ops/primitives.hpp"
#include "runtime/profile.hpp"

namespace ferrule {
namespace detail {
namespace {

using compiler::nominal;

std::vector<BlockInfo> blocks_of(const ir::Graph& graph) {
  std::vector<BlockInfo> blocks;
  for_each_node(graph, [&](const ir::Node& node) {
    if (!node.is(ir::op::block) || std::ranges::count(blocks, node.source, &BlockInfo::node) > 0) return;
    blocks.push_back({node.get<std::string>("label"), node.get<std::string>("kind"), node.source});
  });
  return blocks;
}

bool is_in(const BlockInfo& block, const ir::Node& node) { return node.source.starts_with(block.label + "/"); }

std::map<std::string, Names> params_by_block(const ir::Graph& graph) {
  const std::vector<BlockInfo> blocks = blocks_of(graph);
  const std::vector<ir::Values> users = users_of(graph);
  std::map<std::string, Names> groups;
  for (const ir::Value param : params_of(graph)) {
    std::set<std::string> labels;
    for (const BlockInfo& block : blocks) {
      if (std::ranges::any_of(users[param->id], [&](ir::Value user) { return is_in(block, *user); }))
        labels.insert(block.label);
    }
    if (labels.empty()) labels.insert("");
    for (const std::string& label : labels) groups[label].push_back(name_of(param));
  }
  return groups;
}

std::vector<Binding> bindings_of(const std::vector<TensorInfo>& tensors, DimBinding& assumed) {
  std::vector<Binding> bindings;
  for (const auto& [name, dtype, shape] : tensors) {
    Binding& binding = bindings.emplace_back(Binding{name, dtype, {}, static_cast<Int>(size_of(dtype))});
    for (const Dim& extent : shape) {
      for (const std::string& symbol : extent.symbols()) assumed[symbol] = 1;
      binding.shape.push_back(nominal(Access::expression(extent)));
      binding.bytes *= binding.shape.back();
    }
  }
  return bindings;
}

void add_temporaries(LirReflection& layout, const runtime::Program& program) {
  const runtime::ArenaPlan arena = nominal_arena(program);
  std::map<int, std::string> names;
  for_each_launch(program.steps, [&](const runtime::Launch& launch) {
    for (const int buffer : written_by(launch, program))
      names.emplace(buffer, launch.sources.empty() ? "" : launch.sources.back());
  });
  std::set<int> seen;
  for (const std::vector<int>& moment : timeline_of(program.steps)) {
    for (const int number : moment) {
      const lir::Buffer& buffer = program.buffers[number];
      if (buffer.kind != lir::Buffer::Kind::temporary || !seen.insert(number).second) continue;
      layout.temporaries.push_back(
          {names[number], buffer.dtype, {nominal(buffer.elements)}, nominal(buffer.bytes()), arena.offsets[number]});
    }
  }
  layout.arena_bytes = arena.bytes;
  layout.arena_alignment = program.arena_alignment;
}

/// The words of its encoding as a region, if it has one.
Ints region_words(const lir::Kernel& kernel, const runtime::Launch& launch) {
  if (!kernel.region) return {};
  Ints scalars;
  for (const Expr& scalar : launch.scalars) scalars.push_back(nominal(scalar));
  Ints words;
  for (const Expr& word : words_of(*kernel.region)) words.push_back(runtime::evaluate_for(word, scalars));
  return words;
}

std::string cache_key_of(const Analysis& analysis, const CompileOptions& options) {
  // A param's initial value is no part of the program.
  std::string key = print(replace_params(analysis.hir, [](ir::Builder& b, const ir::Node& param) {
    return b.add(ir::op::hoisted, {}, {{"name", name_of(&param)}, {"dtype", param.dtype()}, {"shape", param.shape()}});
  }));
  for_each_node(analysis.hir, [&](const ir::Node& node) {
    const auto* weights = node.find<Tensor>("value");
    if (weights) key += codegen::content_hash(raw_bytes(*weights));
  });
  // Bound params are in the graph already.
  const CompileOptions unbound = CompileOptions(options).param_bindings({}).quant_param_bindings({});
  for (const OptionInfo& option : CompileOptions::table()) {
    if (option.is_in_cache_key) key += unbound.to_json(option.name) + "\n";
  }
  return codegen::content_hash(key + analysis.compiler.report().target + FERRULE_VERSION);
}

}  // namespace

runtime::ArenaPlan nominal_arena(const runtime::Program& program) {
  ir::Sizes sizes;
  for (const lir::Buffer& buffer : program.buffers) {
    for (const sym::Atom* symbol : buffer.elements.leaves()) sizes.define(Expr::of(symbol), 1);
  }
  return plan_arena(program, timeline_of(program.steps), sizes,
                    [&](int buffer) { return program.buffers[buffer].kind == lir::Buffer::Kind::temporary; });
}

std::vector<int> written_by(const runtime::Launch& launch, const runtime::Program& program) {
  std::vector<int> buffers;
  for (std::size_t i = 0; i < launch.buffers.size(); ++i) {
    if (program.kernels[launch.kernel].uses[i].stores > 0) buffers.push_back(launch.buffers[i]);
  }
  return buffers;
}

Analysis::Analysis(const Source& source, const CompileOptions& options)
    : compiler(options),
      loaded(source, options),
      hir(loaded.import_whole()),
      manifest(loaded.manifest(hir)),
      lowering(compiler.analyze(hir)) {}

LirReflection Analysis::layout() const {
  LirReflection layout{.params_by_block = params_by_block(hir),
                       .fusion = compiler.report().fusion.value_or(FusionReport{})};
  layout.inputs = bindings_of(manifest.inputs, layout.assumed_sizes);
  layout.params = bindings_of(manifest.params, layout.assumed_sizes);
  layout.outputs = bindings_of(manifest.outputs, layout.assumed_sizes);
  layout.states = bindings_of(manifest.states, layout.assumed_sizes);
  const runtime::Program& program = lowering.lir.program;
  add_temporaries(layout, program);
  for_each_reported(program, [&](const KernelInfo& info, const runtime::Launch* launch) {
    if (!launch) return layout.launches.push_back({info, "the host computes it"});
    const Ints words = region_words(lowering.lir.kernels[launch->kernel], *launch);
    layout.launches.push_back({info, std::string(launch->reason), {words.begin(), words.end()}});
  });
  for (const runtime::Donation& donation : program.donations) {
    if (donation.output < std::ssize(layout.outputs)) layout.outputs[donation.output].is_view = true;
  }
  return layout;
}

}  // namespace detail

using detail::Analysis;

HirReflection reflect_hir(const Source& source, const CompileOptions& options) {
  const detail::LoadedSource loaded(source, options);
  const ir::Graph graph = loaded.import_whole();
  const auto [inputs, outputs, states, params, encoding] = loaded.manifest(graph);
  const bool is_fused = compiler::Settings(options).option_against_attention().empty();
  return {graph.name, graph.nodes().size(),    is_fused ? "fused" : "primitives", inputs, params, outputs,
          states,     detail::blocks_of(graph)};
}

MirReflection reflect_mir(const Source& source, const CompileOptions& options) {
  const Analysis analysis(source, options);
  MirReflection reflection{.name = analysis.hir.name, .dispatch = analysis.compiler.report().dispatch};
  for_each_node(analysis.lowering.mir, [&](const ir::Node& node) {
    ++reflection.node_count;
    ++reflection.op_counts[std::string(passes::kind_of(node))];
  });
  return reflection;
}

LirReflection reflect_lir(const Source& source, const CompileOptions& options) {
  return Analysis(source, CompileOptions(options).fusion_report(true)).layout();
}

ManifestDifference manifest_difference(const LirReflection& general, const LirReflection& specialized) {
  const auto only_in = [](const LirReflection& one, const LirReflection& other) {
    Names names;
    for (const Binding& param : one.params) {
      if (std::ranges::count(other.params, param.name, &Binding::name) == 0) names.push_back(param.name);
    }
    return names;
  };
  return {general.arena_bytes, specialized.arena_bytes, only_in(general, specialized), only_in(specialized, general)};
}

std::vector<BlockChoice> probe_specialization(const Source& source, const CompileOptions& options) {
  const BlockSpecialization wanted = options.block_specialization();
  const Analysis analysis(source, CompileOptions(options).block_specialization(BlockSpecialization::standard));
  std::vector<BlockChoice> choices;
  for (const BlockInfo& block : detail::blocks_of(analysis.hir)) {
    bool attends = false;
    for_each_node(analysis.lowering.mir,
                  [&](const ir::Node& node) { attends |= node.is(ir::op::attend) && detail::is_in(block, node); });
    if (wanted == BlockSpecialization::fused_transformer_layer && !attends) continue;
    const std::string quoted = options.to_json("block_specialization");
    choices.push_back({block.node, block.label, quoted.substr(1, quoted.size() - 2)});
  }
  return choices;
}

Component reflect_component(const Source& source, const std::string& name, const CompileOptions& options) {
  const Analysis analysis(source, CompileOptions(options).fusion_report(true));
  return {name, analysis.layout(), detail::cache_key_of(analysis, options)};
}

}  // namespace ferrule
