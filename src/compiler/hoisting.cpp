#include "compiler/hoisting.hpp"

#include <algorithm>

#include "ops/ops.hpp"
#include "ops/params.hpp"

namespace ferrule::compiler {
namespace {

bool depends_on_params(ir::Value value) {
  std::set<ir::Value> seen;
  for (ir::Values pending{value}; !pending.empty();) {
    const ir::Value next = pending.back();
    pending.pop_back();
    if (next->is(ir::op::hoisted)) return true;
    if (seen.insert(next).second) pending.insert(pending.end(), next->inputs.begin(), next->inputs.end());
  }
  return false;
}

}  // namespace

ir::Graph with_params_hoisted(const ir::Graph& graph) {
  const ir::Values params = params_of(graph);
  if (params.empty()) return graph;
  return replace_params(graph, [&](ir::Builder& b, const ir::Node& param) {
    const Int position = std::ranges::find(params, &param) - params.begin();
    return b.add(ir::op::hoisted, {}, {{"position", position}, {"dtype", param.dtype()}, {"shape", param.shape()}});
  });
}

ir::Graph split_off_hoisted(lir::Lowered& lowered, const ir::Graph& hir) {
  ir::Builder builder("prepare", true);
  runtime::Program& program = lowered.program;
  std::vector<lir::Constant> frozen;
  for (lir::Buffer& buffer : program.buffers) {
    if (buffer.kind != lir::Buffer::Kind::constant) continue;
    const auto [value, storage] = lowered.constants[buffer.position];
    if (!depends_on_params(value)) {
      buffer.position = static_cast<int>(frozen.size());
      frozen.push_back({value, storage});
      continue;
    }
    buffer.kind = lir::Buffer::Kind::input;
    buffer.position = static_cast<int>(program.inputs.size());
    program.inputs.push_back({fmt::format("hoisted {}", buffer.position), {storage, value->shape()}});
    builder.set_source(value->source);
    builder.declare_output(program.inputs.back().name, cast(builder, builder.local(value), storage));
  }
  lowered.constants = frozen;
  if (builder.graph().outputs.empty()) return {};

  ir::Builder with_inputs("prepare", true);
  ir::Values params;
  for (const ir::Value param : params_of(hir)) params.push_back(input(with_inputs, name_of(param), param->type));
  const auto read_param = [&](ir::Builder&, const ir::Node& old, const ir::Values&) {
    return old.is(ir::op::hoisted) ? params.at(old.get<Int>("position")) : nullptr;
  };
  for (std::size_t i = 0; const ir::Value result : inlined(with_inputs, builder.graph(), {}, read_param))
    with_inputs.declare_output(builder.graph().outputs[i++].name, result);
  return without_dead_nodes(with_inputs.graph());
}

}  // namespace ferrule::compiler
