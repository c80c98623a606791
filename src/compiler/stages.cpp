#include "compiler/stages.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "graph/sizes.hpp"
#include "ops/host.hpp"
#include "runtime/host_functions.hpp"

namespace ferrule::compiler {
namespace {

using namespace ir;
using ir::Graph;
using ir::Value;
using Tensors = std::vector<Tensor>;

bool is_host_step(const Node& node) { return node.is(op::branch) || node.is(op::loop) || node.is(op::host_call); }

/// Compiled code, then one host op. Values live in slots, numbered by their nodes. Slots of nodes that a stage
/// both computes and consumes stay empty.
struct Stage {
  std::unique_ptr<runtime::Executable> code;
  std::vector<int> reads;
  /// Symbols reach compiled code as the shapes of empty tensors, after its other inputs.
  Exprs symbols;
  std::vector<int> writes;

  std::string source;
  const Op* op = nullptr;
  std::vector<int> operands;
  runtime::HostFunction function = nullptr;
  std::vector<struct Sequence> regions;
  std::size_t carried = 0;
  struct Result {
    std::size_t position;
    int slot;
    Type type;
  };
  std::vector<Result> results;
  std::vector<int> dead_after;
};

/// A graph as stages. It keeps no nodes, so that the source's weights can be freed.
struct Sequence {
  std::vector<Port> ports;
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<Type> output_types;
  std::vector<Requirement> requirements;
  std::vector<Stage> stages;
  std::size_t slots = 0;
};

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
  stage.op = node.op;
  stage.operands = slots_of(node.inputs);
  if (node.is(op::host_call)) {
    stage.function = runtime::host_function(node.get<std::string>("function"), node.inputs.size());
    stage.results.push_back({0, node.id, node.type});
    return;
  }
  for (const char* name : {"then", "else", "body"}) {
    if (const auto* region = node.find<Subgraph>(name)) stage.regions.push_back(plan(**region, tools));
  }
  if (node.is(op::loop)) stage.carried = node.get<Int>("carried");
  for (const Value user : users) {
    if (!user->is(op::result)) fail("a {} is used other than through its results", node.op->name);
    stage.results.push_back({static_cast<std::size_t>(user->get<Int>("position")), user->id, user->type});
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
                    .requirements = graph.requirements,
                    .slots = graph.nodes().size()};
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

class Staged final : public runtime::Executable {
 public:
  Staged(const Graph& graph, const StageTools& tools)
      : sequence_(plan(graph, tools)), transfer_(tools.transfer), device_(tools.device) {}

  Tensors run(std::span<const Tensor> inputs, std::span<Tensor> states,
              const runtime::RunContext& context) const override {
    Tensors fed(inputs.begin(), inputs.end());
    fed.insert(fed.end(), states.begin(), states.end());
    Tensors results = run_sequence(sequence_, fed, Sizes(sequence_.ports, fed, {}), context);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const bool is_state = i + states.size() >= results.size();
      // A result that is an input must not share its memory.
      const auto shares = [&](const Tensor& input) { return input.data() == results[i].data(); };
      if (std::ranges::any_of(fed, shares)) results[i] = stacked({results[i]}, results[i].shape(), context);
      results[i] = transfer_(results[i], is_state ? device_ : context.outputs_on, context.stream);
    }
    std::ranges::move(std::span(results).last(states.size()), states.begin());
    results.resize(results.size() - states.size());
    return results;
  }

 private:
  using Context = runtime::RunContext;

  Tensor on_host(const Tensor& tensor, const Context& context) const { return transfer_(tensor, {}, context.stream); }
  Int integer(const Tensor& tensor, const Context& context) const {
    return element(on_host(tensor, context), 0).integer;
  }

  Tensor stacked(const Tensors& pieces, const Ints& shape, const Context& context) const {
    Tensor result(pieces.front().dtype(), shape);
    auto* next = static_cast<std::byte*>(result.data());
    for (const Tensor& piece : pieces) {
      if (piece.shape() != pieces.front().shape()) {
        fail<InputError>("a loop collects the shapes {} and {}", pieces.front().shape(), piece.shape());
      }
      if (piece.bytes() > 0) std::memcpy(next, on_host(piece, context).data(), piece.bytes());
      next += piece.bytes();
    }
    return result;
  }

  Tensors run_loop(const Stage& stage, Tensors operands, const Sizes& sizes, const Context& context) const {
    const Sequence& body = stage.regions.front();
    const Int trips = integer(operands[0], context);
    bool keep_going = integer(operands[1], context) != 0;
    Tensors arguments = part(operands, 1, std::ssize(operands));
    std::vector<Tensors> collected(body.outputs.size() - 1 - stage.carried);
    for (Int iteration = 0; iteration < trips && keep_going; ++iteration) {
      arguments[0] = scalar_tensor(DType::i64, {.integer = iteration});
      const Tensors step = run_sequence(body, arguments, sizes, context);
      keep_going = integer(step[0], context) != 0;
      std::copy_n(step.begin() + 1, stage.carried, arguments.begin() + 1);
      for (std::size_t i = 0; i < collected.size(); ++i) collected[i].push_back(step[1 + stage.carried + i]);
    }
    Tensors results = part(arguments, 1, static_cast<Int>(stage.carried) + 1);
    for (const Tensors& pieces : collected) {
      if (!pieces.empty()) {
        results.push_back(stacked(pieces, joined({std::ssize(pieces)}, pieces.front().shape()), context));
        continue;
      }
      const Type& each = body.output_types[results.size() + 1];
      Ints shape{0};
      for (const Expr extent : each.shape) shape.push_back(sizes.knows(extent) ? sizes.of(extent) : 0);
      results.emplace_back(each.dtype, shape);
    }
    return results;
  }

  Tensors run_host_step(const Stage& stage, Tensors operands, const Sizes& sizes, const Context& context) const {
    if (stage.op == &op::loop) return run_loop(stage, std::move(operands), sizes, context);
    if (stage.op == &op::branch) {
      const Int split = 1 + std::ssize(stage.regions[0].inputs);
      if (integer(operands[0], context) != 0)
        return run_sequence(stage.regions[0], part(operands, 1, split), sizes, context);
      return run_sequence(stage.regions[1], part(operands, split, std::ssize(operands)), sizes, context);
    }
    for (Tensor& operand : operands) operand = on_host(operand, context);
    try {
      return {stage.function(operands)};
    } catch (const InputError& error) {
      fail<InputError>("{}: {}", stage.source, error.what());
    }
  }

  /// `sizes` is a copy: what a region learns does not outlast it.
  Tensors run_sequence(const Sequence& sequence, const Tensors& inputs, Sizes sizes, const Context& context) const {
    std::map<int, Tensor> slots;
    const auto read = [&](const std::vector<int>& list) {
      Tensors tensors;
      for (const int slot : list) tensors.push_back(slots.at(slot));
      return tensors;
    };
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      slots[sequence.inputs[i]] = inputs[i];
      sizes.learn(sequence.ports[i].type.shape, inputs[i]);
    }
    Context on_device = context;
    on_device.outputs_on = device_;
    for (const Stage& stage : sequence.stages) {
      sizes.check(sequence.requirements);
      if (stage.code) {
        Tensors arguments = read(stage.reads);
        for (const Expr symbol : stage.symbols) arguments.emplace_back(DType::u8, Ints{0, sizes.of(symbol)}, nullptr);
        const Tensors outputs = stage.code->run(arguments, {}, on_device);
        for (std::size_t i = 0; i < outputs.size(); ++i) slots[stage.writes[i]] = outputs[i];
      }
      if (!stage.op) continue;
      const Tensors results = run_host_step(stage, read(stage.operands), sizes, context);
      for (const auto& [position, slot, type] : stage.results) {
        ensure(position < results.size() && results[position].shape().size() == type.shape.size(),
               "a host op's result is not of its declared type");
        sizes.learn(type.shape, slots[slot] = results[position]);
      }
      for (const int slot : stage.dead_after) slots.erase(slot);
    }
    return read(sequence.outputs);
  }

  Sequence sequence_;
  runtime::Transfer transfer_;
  Device device_;
};

}  // namespace

std::unique_ptr<runtime::Executable> compile_in_stages(const Graph& graph, const StageTools& tools) {
  if (std::ranges::none_of(graph.nodes(), is_host_step)) return tools.compile(graph);
  return std::make_unique<Staged>(graph, tools);
}

}  // namespace ferrule::compiler
