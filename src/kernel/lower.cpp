// A graph and each region in it are fused and optimized by themselves, with their own inputs, outputs and states. Here
// those become buffers of the one program, so a region reads and writes the enclosing graph's memory directly.
#include "kernel/lower.hpp"

#include <algorithm>

#include "kernel/arguments.hpp"
#include "kernel/body.hpp"
#include "kernel/late_sizes.hpp"
#include "kernel/recurrence.hpp"
#include "kernel/region.hpp"
#include "kernel/tasks_of.hpp"
#include "ops/host.hpp"
#include "runtime/host_functions.hpp"

namespace ferrule::lir {
namespace {

using namespace ir;
using runtime::no_buffer, runtime::Operand, runtime::ScalarOperand, runtime::Steps;

/// The program's buffers for a graph's inputs, outputs and states.
struct Interface {
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<int> states;
  bool is_loop_body = false;
  /// Set by lowering a loop's body: where each state's next value is.
  std::vector<int> next_states;
};

Expr multiplications_of(const Kernel& kernel) {
  const Exprs& extents = kernel.extents;
  const auto is_depth = [](const Instruction& each) {
    return each.kind == Instruction::Kind::reduce && each.pair != 0;
  };
  if (kernel.is<Product>() || kernel.is<Recurrence>() || std::ranges::any_of(kernel.body, is_depth))
    return sym::product(extents);
  if (kernel.is<Winograd>())
    return extents[Winograd::image] * sym::product(std::span(extents).subspan(Winograd::outputs));
  if (!kernel.is<Attention>()) return 0;
  Expr widths = extents[Attention::value_width_axis];
  for (const Attention::Scores& scores : kernel.as<Attention>().scores) widths += extents[scores.keys.width_axis];
  return extents[Attention::head_axis] * extents[Attention::query_axis] * extents[Attention::key_axis] * widths;
}

/// What the runtime needs to know of a kernel, but for its code.
runtime::Kernel summary_of(const Kernel& kernel) {
  runtime::Kernel summary{.kind = std::string(kind_name(kernel)),
                          .extents = kernel.extents,
                          .outer_axes = kernel.outer_axes,
                          .uses = std::vector<runtime::Kernel::Use>(kernel.buffers.size()),
                          .is_atomic = kernel.is_atomic(),
                          .multiplications = multiplications_of(kernel)};
  const std::vector<Access> operands = operands_of(kernel);
  for (const Access& access : joined(operands, loads_of(kernel.body))) ++summary.uses[access.buffer].loads;
  for (const Store& store : kernel.stores) ++summary.uses[store.access.buffer].stores;
  if (kernel.is<Product>()) {
    summary.multiplies = kernel.as<Product>().element;
  } else if (!operands.empty()) {
    summary.multiplies = kernel.buffers[operands.front().buffer];
  }
  return summary;
}

class Lowerer {
 public:
  Lowerer(const passes::Traits& traits, const Choices& choices) : traits_(traits), choices_(choices) {}

  Lowered lower(const Graph& graph) {
    program_.inputs = ports_of(graph.inputs);
    program_.requirements = graph.requirements;
    program_.arena_alignment = choices_.arena_alignment;
    Interface interface;
    const auto declare = [&](std::vector<int>& list, Buffer::Kind kind, Value value) {
      list.push_back(add_buffer({kind, static_cast<int>(list.size()), value->dtype(), value->elements()}));
    };
    for (const Value input : graph.inputs) declare(interface.inputs, Buffer::Kind::input, input);
    for (const State& state : graph.states) declare(interface.states, Buffer::Kind::state, state.current);
    for (const auto& [name, value] : graph.outputs) {
      program_.outputs.push_back({name, value->type});
      declare(interface.outputs, Buffer::Kind::output, value);
    }
    lower_graph(graph, interface, program_.steps);
    resolve_late_sizes(program_);
    return std::move(lowered_);
  }

 private:
  int add_buffer(const Buffer& buffer) {
    program_.buffers.push_back(buffer);
    return static_cast<int>(program_.buffers.size()) - 1;
  }

  Operand add_temporary(const Type& type) {
    return {add_buffer({Buffer::Kind::temporary, 0, type.dtype, sym::product(type.shape)}), type.shape};
  }

  int program_buffer_for(Buffer own, const Interface& interface, const std::vector<Constant>& constants) {
    switch (own.kind) {
      case Buffer::Kind::input: return interface.inputs[own.position];
      case Buffer::Kind::output: return interface.outputs[own.position];
      case Buffer::Kind::state: return interface.states[own.position];
      case Buffer::Kind::temporary: break;
      case Buffer::Kind::constant:
        lowered_.constants.push_back(constants[own.position]);
        own.position = static_cast<int>(lowered_.constants.size()) - 1;
    }
    return add_buffer(own);
  }

  void lower_graph(const Graph& graph, Interface& interface, Steps& steps) {
    Fusion fusion = fuse(graph, choices_.fusion);
    auto [list, constants] = tasks_of(graph, fusion, traits_, choices_);
    note_missed_fusions(fusion);
    list.is_loop_body = interface.is_loop_body;
    // Only the caller can donate.
    if (&steps != &program_.steps) list.inputs.clear();
    choices_.run_passes(list);

    std::map<int, int> numbers;
    for (Task& task : list.tasks) {
      if (task.is_state_copy() && !list.is_loop_body) program_.copied_states.push_back(task.sources.front());
      for (int& buffer : task.buffers) {
        if (!numbers.contains(buffer)) numbers[buffer] = program_buffer_for(list.buffers[buffer], interface, constants);
        buffer = numbers[buffer];
      }
      if (task.host_step) {
        add_host_step(task, steps);
      } else {
        add_launch(std::move(task), steps);
      }
    }
    for (const auto& [output, input] : list.donors)
      program_.donations.push_back({list.buffers[output].position, list.buffers[input].position});
    interface.next_states = interface.states;
    for (const auto& [current, next] : list.next_buffers) {
      // Nothing writes an empty one.
      if (numbers.contains(next)) interface.next_states[list.buffers[current].position] = numbers[next];
    }
  }

  void note_missed_fusions(const Fusion& fusion) {
    for (const Group& group : fusion.groups) {
      const auto [reason, hint] = group.why;
      if (hint.empty() || group.part != 0 || group.value->elements() == 0) continue;
      lowered_.missed.push_back({group.owner->source, std::string(reason), std::string(hint)});
    }
  }

  /// Symbols are renamed by position, so that layers of equal shape share one kernel.
  void add_launch(Task task, Steps& steps) {
    runtime::Launch launch{
        .buffers = task.buffers,
        .first_site = static_cast<int>(program_.sites.size()),
        .sources = task.sources,
        .reason = task.is_state_copy() ? "it is the next value of a state" : task.groups.back()->why.reason};
    program_.sites.insert(program_.sites.end(), task.sites.begin(), task.sites.end());
    std::optional<Region> region;
    if (choices_.encodes_regions && task.groups.size() == 1 && !task.groups.front()->is_host_step())
      region = region_of(task.kernel, task.groups.front()->value->shape());
    merge_axes(task.kernel);
    Arguments arguments(task);
    Kernel kernel = arguments.renamed(std::move(task.kernel));
    if (region) kernel.region = std::make_shared<const Region>(substituted(*region, arguments.renaming()));
    launch.scalars = arguments.values;
    kernel.scalars = static_cast<int>(launch.scalars.size());

    const auto [entry, is_new] = kernel_numbers_.emplace(to_string(kernel), lowered_.kernels.size());
    if (is_new) program_.kernels.push_back(summary_of(lowered_.kernels.emplace_back(std::move(kernel))));
    launch.kernel = entry->second;
    steps.push_back({runtime::Block{.launches = {std::move(launch)}}});
  }

  /// A call, a branch or a loop, once its buffers are the program's.
  struct HostTask {
    const Task& task;
    const Node& node = *task.host_step->node;

    int buffer_at(int slot) const { return slot == HostStep::none ? no_buffer : task.buffers[slot]; }
    Operand operand(std::size_t i) const { return {buffer_at(task.host_step->operands[i]), node.input(i)->shape()}; }
    Operand result(std::size_t i) const {
      return {buffer_at(task.host_step->results[i]), task.host_step->types[i].shape};
    }
    ScalarOperand scalar(std::size_t i) const { return {operand(i).buffer, known_integer(node.input(i)).value_or(0)}; }
  };

  void add_host_step(const Task& task, Steps& steps) {
    const HostTask host{task};
    if (host.node.is(op::loop) && add_recurrence(host, steps)) return;
    if (host.node.is(op::loop)) return add_loop(host, steps);
    if (host.node.is(op::branch)) return add_branch(host, steps);
    runtime::Call call{host.node.source, host.node.get<std::string>("function"), {}, host.result(0)};
    runtime::check_host_function(call.function, host.node.inputs.size());
    for (std::size_t i = 0; i < host.node.inputs.size(); ++i) call.operands.push_back(host.operand(i));
    steps.push_back({std::move(call)});
  }

  static Steps start_of(const Graph& region) { return {{runtime::Block{.requirements = region.requirements}}}; }

  /// A region reads its operand where it is. Its own name for the sizes, if it has one, is defined in its steps.
  static void capture(const Operand& operand, Value parameter, Interface& interface, Steps& steps) {
    interface.inputs.push_back(operand.buffer);
    if (operand.shape != parameter->shape())
      steps.push_back({runtime::Copy{operand, {operand.buffer, parameter->shape()}}});
  }

  void check_type(const Operand& result, Value given, const Node& node) const {
    if (result.buffer == no_buffer) return;
    if (program_.buffers[result.buffer].dtype != given->dtype())
      fail("{}: a result of a {} is not of its declared type", node.source, node.op->name);
  }

  Steps side_of(const HostTask& host, const Graph& side, std::size_t first_operand) {
    Steps steps = start_of(side);
    Interface interface;
    for (const Value parameter : side.inputs) capture(host.operand(first_operand++), parameter, interface, steps);
    Steps copies;
    for (std::size_t i = 0; i < side.outputs.size(); ++i) {
      const Value value = side.outputs[i].value;
      const Operand result = host.result(i);
      check_type(result, value, host.node);
      const bool writes_result = result.buffer != no_buffer && result.shape == value->shape();
      const Operand written = writes_result ? result : add_temporary(value->type);
      interface.outputs.push_back(written.buffer);
      if (!writes_result && result.buffer != no_buffer) copies.push_back({runtime::Copy{written, result}});
    }
    lower_graph(side, interface, steps);
    return joined(std::move(steps), copies);
  }

  void add_branch(const HostTask& host, Steps& steps) {
    const Graph& taken = *host.node.get<Subgraph>("then");
    runtime::Branch branch{.source = host.node.source, .condition = host.scalar(0)};
    branch.then_steps = side_of(host, taken, 1);
    branch.else_steps = side_of(host, *host.node.get<Subgraph>("else"), 1 + taken.inputs.size());
    steps.push_back({std::move(branch)});
  }

  bool add_recurrence(const HostTask& host, Steps& steps) {
    const auto carried = static_cast<std::size_t>(host.node.get<Int>("carried"));
    const auto add_constant = [&](Value value, DType storage) {
      lowered_.constants.push_back({value, storage});
      return add_buffer(
          {Buffer::Kind::constant, static_cast<int>(lowered_.constants.size()) - 1, storage, value->elements()});
    };
    LoopBuffers buffers{
        program_.buffers, {no_buffer}, {}, add_constant, [&](const Type& type) { return add_temporary(type).buffer; }};
    for (std::size_t i = 0; i < host.task.host_step->results.size(); ++i)
      (i < carried ? buffers.inputs : buffers.stacks).push_back(host.result(i).buffer);
    for (std::size_t i = first_carried_operand + carried; i < host.node.inputs.size(); ++i)
      buffers.inputs.push_back(host.operand(i).buffer);
    std::vector<Task> launches = as_recurrence(host.node, traits_, buffers);
    if (launches.empty()) return false;
    steps = joined(std::move(steps), start_of(*host.node.get<Subgraph>("body")));
    for (Task& launch : launches) {
      launch.sources = host.task.sources;
      launch.groups = host.task.groups;
      add_launch(std::move(launch), steps);
    }
    return true;
  }

  /// A carried value that keeps its type becomes a state of the body, and is updated in place as any state is.
  void add_loop(const HostTask& host, Steps& steps) {
    const Graph& source = *host.node.get<Subgraph>("body");
    const auto carried = static_cast<std::size_t>(host.node.get<Int>("carried"));
    runtime::Loop loop{
        .source = host.node.source, .trips = host.scalar(0), .starts = host.scalar(1), .body = start_of(source)};
    Graph body = source;
    body.inputs = {source.inputs.front()};
    body.outputs.clear();
    Interface interface{.is_loop_body = true};
    const auto add_output = [&](const Output& output) {
      body.outputs.push_back(output);
      Operand written = add_temporary(output.value->type);
      interface.outputs.push_back(written.buffer);
      return written;
    };

    const Value iteration = source.inputs.front();
    if (!uses_of(source)[iteration->id].empty()) loop.iteration = add_temporary(iteration->type).buffer;
    interface.inputs.push_back(loop.iteration);
    const std::optional<Expr> continues = known_integer(source.outputs.front().value);
    loop.continues = {continues ? no_buffer : add_output(source.outputs.front()).buffer, continues.value_or(0)};

    Steps after;
    for (std::size_t i = 0; i < carried; ++i) {
      const Value current = source.inputs[1 + i];
      const Operand last = host.result(i);
      check_type(last, current, host.node);
      if (is_carried_in_place(host.node, first_carried_operand + i)) {
        body.states.push_back({current, source.outputs[1 + i].value});
        interface.states.push_back(last.buffer);
        continue;
      }
      const Operand own = add_temporary(current->type);
      body.inputs.push_back(current);
      interface.inputs.push_back(own.buffer);
      steps.push_back({runtime::Copy{host.operand(first_carried_operand + i), own}});
      loop.carried.push_back({own, add_output(source.outputs[1 + i])});
      if (last.buffer != no_buffer) after.push_back({runtime::Copy{own, last}});
    }
    for (std::size_t i = 1 + carried; i < source.inputs.size(); ++i) {
      body.inputs.push_back(source.inputs[i]);
      capture(host.operand(1 + i), source.inputs[i], interface, loop.body);
    }
    for (std::size_t i = 1 + carried; i < source.outputs.size(); ++i) {
      const Operand stack = host.result(i - 1);
      check_type(stack, source.outputs[i].value, host.node);
      if (stack.buffer != no_buffer) loop.collected.push_back({add_output(source.outputs[i]), stack});
    }

    lower_graph(body, interface, loop.body);
    for (std::size_t i = 0; i < body.states.size(); ++i) {
      const Exprs& shape = body.states[i].current->shape();
      loop.carried.push_back({{interface.states[i], shape}, {interface.next_states[i], shape}});
    }
    steps.push_back({std::move(loop)});
    steps.insert(steps.end(), after.begin(), after.end());
  }

  const passes::Traits& traits_;
  const Choices& choices_;
  Lowered lowered_;
  runtime::Program& program_ = lowered_.program;
  std::map<std::string, int> kernel_numbers_;
};

}  // namespace

Lowered lower(const Graph& graph, const passes::Traits& traits, const Choices& choices) {
  return Lowerer(traits, choices).lower(graph);
}

}  // namespace ferrule::lir
