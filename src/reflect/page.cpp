// Gathers what `page.html` shows. Names from the model reach it only as JSON strings, which it sets as text.
#include <algorithm>

#include "compiler/reports.hpp"
#include "ops/primitives.hpp"
#include "options/given.hpp"
#include "reflect/levels.hpp"
#include "runtime/profile.hpp"

namespace ferrule {
namespace {

using options::Json;

constexpr std::string_view page =
#include "page.inc"
    ;
constexpr std::string_view placeholder = "MODEL_DATA";

/// The user's nodes that depend on inputs, each with the earlier ones that it reads.
Json source_graph(const ir::Graph& hir) {
  Json nodes = Json::array();
  std::map<std::string, std::size_t> positions;
  for (const ir::Node& node : hir.nodes()) {
    if (!node.uses_inputs) continue;
    const auto name_for = [](const ir::Node& each) { return each.is(ir::op::input) ? name_of(&each) : each.source; };
    const auto [entry, is_new] = positions.emplace(name_for(node), nodes.size());
    if (is_new) nodes.push_back({{"name", entry->first}, {"kind", "view"}, {"reads", Json::array()}});
    Json& row = nodes[entry->second];
    const bool is_minor = row["kind"] == "view" || !(node.is(ir::op::view) || node.is(ir::op::map));
    if (is_minor) row["kind"] = passes::kind_of(node);
    row["type"] = to_string(node.type);
    for (const ir::Value input : node.inputs) {
      if (input->uses_inputs && name_for(*input) != entry->first)
        row["reads"].push_back(positions.at(name_for(*input)));
    }
  }
  return nodes;
}

Json kernels_of(const lir::Lowered& lowered, codegen::Backend& backend) {
  Json kernels = Json::array();
  for (const lir::Kernel& kernel : lowered.kernels)
    kernels.push_back({{"body", to_string(kernel)}, {"code", backend.source_of({&kernel, 1})}});
  return kernels;
}

/// Such as "batch×384 over 1536", in the model's own symbols.
std::string shape_text(const runtime::Kernel& kernel, const runtime::Launch& launch) {
  const auto [shape, depth] = runtime::sizes_shown(kernel);
  const auto text_of = [&](const Exprs& sizes) {
    Names parts;
    const auto argument = [&](const sym::Atom& leaf) { return launch.scalars.at(runtime::parameter_number(leaf)); };
    for (const Expr& size : sym::substitute(sizes, argument))
      parts.push_back(size.constant() || size.atom() ? to_string(size) : fmt::format("({})", size));
    return parts.empty() ? "1" : fmt::to_string(fmt::join(parts, "×"));
  };
  return text_of(shape) + (depth.empty() ? "" : " over " + text_of(depth));
}

struct Launches {
  Json steps = Json::array();
  Json buffers = Json::array();
};

Launches launches_of(const runtime::Program& program) {
  Launches launches;
  std::map<int, std::vector<std::size_t>> writers;
  std::map<int, std::size_t> last_uses;
  for_each_launch(program.steps, [&](const runtime::Launch& launch) {
    const std::size_t number = launches.steps.size();
    std::set<std::size_t> reads;
    for (const int buffer : launch.buffers) {
      reads.insert(writers[buffer].begin(), writers[buffer].end());
      last_uses[buffer] = number;
    }
    for (const int buffer : detail::written_by(launch, program)) writers[buffer].push_back(number);
    launches.steps.push_back({{"kind", program.kernels[launch.kernel].kind},
                              {"nodes", launch.sources},
                              {"kernel", launch.kernel},
                              {"shape", shape_text(program.kernels[launch.kernel], launch)},
                              {"reads", reads},
                              {"because", launch.reason}});
  });
  const runtime::ArenaPlan arena = detail::nominal_arena(program);
  for (const auto& [number, written_by] : writers) {
    const lir::Buffer& buffer = program.buffers[number];
    if (buffer.kind != lir::Buffer::Kind::temporary || written_by.empty()) continue;
    launches.buffers.push_back({{"first", written_by.front()},
                                {"last", last_uses[number]},
                                {"offset", arena.offsets[number]},
                                {"bytes", compiler::nominal(buffer.bytes())}});
  }
  return launches;
}

/// A loop runs its steps many times, so times are summed by what a step computes.
void add_times(Json& steps, std::span<const KernelProfile> profile) {
  std::map<Json, std::vector<const KernelProfile*>> rows;
  for (const KernelProfile& row : profile) rows[Json{row.kernel.kind, row.kernel.nodes}].push_back(&row);
  std::map<Json, double> sharers;
  for (const Json& step : steps) ++sharers[Json{step["kind"], step["nodes"]}];
  for (Json& step : steps) {
    const Json key{step["kind"], step["nodes"]};
    for (const KernelProfile* row : rows[key]) {
      step["seconds"] = step.value("seconds", 0.0) + row->seconds / sharers[key];
      step["flops"] = step.value("flops", 0.0) + row->flops / sharers[key];
      step["bytes"] = step.value("bytes", 0.0) + row->bytes / sharers[key];
    }
  }
}

}  // namespace

std::string inspect_html(const Source& source, const CompileOptions& options, std::span<const KernelProfile> profile) {
  const detail::Analysis analysis(source, CompileOptions(options).fusion_report(true));
  Launches launches = launches_of(analysis.lowering.lir.program);
  add_times(launches.steps, profile);
  const Json data{{"name", analysis.hir.name},
                  {"report", Json::parse(to_json(analysis.compiler.report()))},
                  {"assumed", analysis.layout().assumed_sizes},
                  {"nodes", source_graph(analysis.hir)},
                  {"steps", launches.steps},
                  {"kernels", kernels_of(analysis.lowering.lir, analysis.compiler.backend())},
                  {"buffers", launches.buffers}};
  std::string escaped;
  for (const char letter : options::text_of(data)) escaped += letter == '<' ? "\\u003c" : std::string_view(&letter, 1);
  return std::string(page).replace(page.find(placeholder), placeholder.size(), escaped);
}

}  // namespace ferrule
