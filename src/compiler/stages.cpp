#include "compiler/stages.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "graph/sizes.hpp"
#include "ops/host.hpp"

namespace ferrule::compiler {
namespace {

using namespace ir;
using ir::Graph;
using ir::Value;
using runtime::Sequence;
using runtime::Stage;

bool is_host_step(const Node& node) { return node.is(op::branch) || node.is(op::loop) || node.is(op::host_call); }

std::vector<int> slots_of(const Values& values) {
  std::vector<int> slots;
  for (const Value value : values) slots.push_back(value->id);
  return slots;
}

void compile_stretch(Stage& stage, const Graph& graph, const Values& nodes, const std::set<Value>& needed_later,
                     const StageTools& tools) {
  Builder b(graph.name);
  std::map<Value, Value> renamed;
  std::set<std::string> symbols;
  for (const Value node : nodes) {
    b.set_source(node->source);
    Values inputs;
    for (const Value operand : node->inputs) {
      if (!renamed.contains(operand)) {
        renamed[operand] = input(b, fmt::format("value{}", operand->id), operand->type);
        stage.reads.push_back(operand->id);
      }
      inputs.push_back(renamed[operand]);
    }
    renamed[node] = b.add(*node->op, inputs, node->attributes);
    for (const sym::Atom* symbol : symbols_of(*node)) symbols.insert(symbol->name);
    if (!needed_later.contains(node)) continue;
    b.declare_output(fmt::format("value{}", node->id), renamed[node]);
    stage.writes.push_back(node->id);
  }
  if (stage.writes.empty()) return;
  for (const std::string& name : symbols) {
    stage.symbols.push_back(sym::symbol(name));
    input(b, "size of " + name, {DType::u8, {0, stage.symbols.back()}});
  }
  stage.code = tools.compile(b.graph());
}

Sequence plan(const Graph& graph, const StageTools& tools);

void plan_host_step(Stage& stage, const Node& node, const Values& users, const StageTools& tools) {
  tools.note_host_op(node);
  stage.source = node.source;
  stage.op = node.is(op::branch) ? Stage::Op::branch : node.is(op::loop) ? Stage::Op::loop : Stage::Op::call;
  stage.operands = slots_of(node.inputs);
  if (node.is(op::host_call)) {
    stage.function = node.get<std::string>("function");
    stage.results.push_back({0, node.id, node.type});
    return;
  }
  for (const char* name : {"then", "else", "body"}) {
    if (const auto* region = node.find<Subgraph>(name)) stage.regions.push_back(plan(**region, tools));
  }
  if (node.is(op::loop)) stage.carried = node.get<Int>("carried");
  for (const Value user : users) {
    if (!user->is(op::result)) fail("a {} is used other than through its results", node.op->name);
    stage.results.push_back({user->get<Int>("position"), user->id, user->type});
  }
}

Sequence plan(const Graph& graph, const StageTools& tools) {
  Values host_steps;
  for (const Node& node : graph.nodes()) {
    if (is_host_step(node)) host_steps.push_back(&node);
  }
  const std::size_t count = host_steps.size() + 1;

  // Each node is computed as late as it can be, to fuse with its users. What needs no input is rebuilt by every stage
  // that uses it, so that weights stay constants.
  std::vector<std::set<std::size_t>> wanted_in(graph.nodes().size());
  std::vector<std::set<Value>> handed_on(count);
  const auto hand_on = [&](Value value, std::size_t stage) {
    wanted_in[value->id].insert(stage);
    handed_on[stage].insert(value);
  };
  for (const Value result : graph.results()) hand_on(result, count - 1);
  for (std::size_t i = 0; i < host_steps.size(); ++i) {
    for (const Value operand : host_steps[i]->inputs) hand_on(operand, i);
  }
  std::vector<Values> members(count);
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    std::set<std::size_t>& stages = wanted_in[node->id];
    if (node->op->is_external || stages.empty()) continue;
    if (node->uses_inputs && stages.size() > 1) {
      handed_on[*stages.begin()].insert(&*node);
      stages = {*stages.begin()};
    }
    for (const std::size_t stage : stages) {
      members[stage].push_back(&*node);
      for (const Value operand : node->inputs) wanted_in[operand->id].insert(stage);
    }
  }

  Values fed = graph.inputs;
  for (const State& state : graph.states) fed.push_back(state.current);
  Sequence sequence{.ports = ports_of(fed),
                    .inputs = slots_of(fed),
                    .outputs = slots_of(graph.results()),
                    .requirements = graph.requirements};
  for (const Value result : graph.results()) sequence.output_types.push_back(result->type);
  const std::vector<Values> users = users_of(graph);
  sequence.stages.resize(count);
  for (std::size_t i = 0; i < count; ++i) {
    std::ranges::reverse(members[i]);
    compile_stretch(sequence.stages[i], graph, members[i], handed_on[i], tools);
    if (i + 1 < count) plan_host_step(sequence.stages[i], *host_steps[i], users[host_steps[i]->id], tools);
  }
  std::set<int> is_needed(sequence.outputs.begin(), sequence.outputs.end());
  for (auto stage = sequence.stages.rbegin(); stage != sequence.stages.rend(); ++stage) {
    for (const int slot : joined(stage->reads, stage->operands)) {
      if (is_needed.insert(slot).second) stage->dead_after.push_back(slot);
    }
  }
  return sequence;
}

}  // namespace

Sequence compile_in_stages(const Graph& graph, const StageTools& tools) {
  if (std::ranges::any_of(graph.nodes(), is_host_step)) return plan(graph, tools);
  Sequence whole{.ports = ports_of(graph.inputs), .is_direct = true};
  whole.stages.push_back({tools.compile(graph)});
  return whole;
}

}  // namespace ferrule::compiler
