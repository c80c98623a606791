// Nothing else knows format version 1.
//
// A record was its fields in order, with no tags. A string or an expression stood in full where it first came, and was
// its number afterwards. A model was a list of stages, each a program of its own followed by one host op, which passed
// tensors through numbered slots. Here each slot becomes a buffer of one program, and the kernels stay as they are.
#include "artifact/version1.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include <nlohmann/json.hpp>

#include "base/lists.hpp"
#include "kernel/late_sizes.hpp"
#include "runtime/devices/cpu/driver.hpp"
#include "runtime/devices/cuda/code.hpp"
#include "runtime/format/archive.hpp"
#include "sym/atoms.hpp"

namespace ferrule::artifact {
namespace {

using namespace runtime;
using sym::Type;

struct OldKernel {
  enum Kind : std::uint8_t { loop, row, contract, attention, winograd };
  Kind kind;
  Exprs extents;
  int outer_axes;
  std::vector<DType> buffers;
  std::vector<int> streams;  ///< The buffers of a heavy kernel's operands.
  int stored;
  std::optional<int> combine;
  int scalars;
};

struct OldCode {
  Program program;  ///< All but its kernels and its steps.
  std::vector<OldKernel> kernels;
  std::vector<Launch> launches;
  std::vector<cpu::KernelCode> on_cpu;
  std::vector<std::vector<cuda::Schedule>> on_gpu;
  std::vector<OldCode> preparation;  ///< At most one. Its outputs are this one's last inputs.
  Ints prepared_from;
};

struct OldGraph;

struct OldStage {
  enum Op : std::uint8_t { none, branch, loop, call };
  struct Result {
    Int position;
    int slot;
    Type type;
  };

  std::optional<OldCode> code;
  std::vector<int> reads;
  Exprs symbols;  ///< Its next inputs, which no kernel read.
  std::vector<int> writes;
  Op op;
  std::string source;
  std::vector<int> operands;
  std::string function;
  std::vector<OldGraph> regions;
  Int carried;
  std::vector<Result> results;
  std::vector<int> dead_after;
};

struct OldGraph {
  std::vector<Port> ports;  ///< The inputs, then the states.
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<Type> output_types;
  std::vector<Requirement> requirements;
  std::vector<OldStage> stages;
  bool is_one_program;
};

struct OldPlan {
  Plan plan;  ///< All but its cases and its target's kind and name.
  std::vector<OldGraph> cases;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (read(values), ...);
  }

 private:
  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void read(T& value) {
    value = static_cast<T>(take_integer(rest_));
  }
  template <class T>
  void read(std::vector<T>& list) {
    list.resize(take_integer(rest_));
    for (T& item : list) read(item);
  }
  template <class T>
  void read(std::optional<T>& value) {
    if (take_integer(rest_) != 0) read(value.emplace());
  }
  void read(std::string& text) {
    const Int tag = take_integer(rest_);
    text = tag >= 0 ? strings_.at(tag) : strings_.emplace_back(take_bytes(rest_, -1 - tag));
  }
  void read(Expr& e) {
    const Int tag = take_integer(rest_);
    if (tag >= 0) {
      e = expressions_.at(tag);
      return;
    }
    std::vector<sym::Term> terms(-1 - tag);
    for (auto& [coefficient, factors] : terms) {
      read(coefficient);
      for (Int left = take_integer(rest_); left > 0; --left) {
        sym::Atom atom{};
        (*this)(atom.kind, atom.number, atom.name, atom.operands);
        factors.emplace_back(sym::make_atom(std::move(atom)).atom());
      }
    }
    e = expressions_.emplace_back(Expr::sum_of(std::move(terms)));
  }

  void read(Type& x) { (*this)(x.dtype, x.shape); }
  void read(Port& x) { (*this)(x.name, x.type); }
  void read(Requirement& x) { (*this)(x.nonnegative, x.message, x.source); }
  void read(Buffer& x) { (*this)(x.kind, x.position, x.dtype, x.elements); }
  void read(Launch& x) { (*this)(x.kernel, x.buffers, x.scalars, x.first_site, x.sources); }
  void read(Donation& x) { (*this)(x.output, x.input); }
  void read(Param& x) { (*this)(x.port, x.initial); }
  void read(Constant& x) {
    DType dtype{};
    Ints shape;
    (*this)(dtype, shape, x.offset);
    x.value = Tensor(dtype, shape, nullptr);
  }
  void read(cpu::KernelCode& x) {
    bool is_serial = false;
    (*this)(x.number, x.tasks, x.cycles_per_task, x.scratch_bytes, x.tasks_that_share, is_serial);
    // Work that costs nothing is left to one thread.
    if (is_serial) x.cycles_per_task = 0;
  }
  void read(cuda::Schedule& x) {
    (*this)(x.blocks, x.threads, x.shared_bytes, x.tiling.rows, x.tiling.columns, x.tiling.stages, x.blocks_per_sm,
            x.uses_tensor_cores, x.cubin, x.ptx);
  }
  void read(OldKernel& x) {
    (*this)(x.kind, x.extents, x.outer_axes, x.buffers, x.streams, x.stored, x.combine, x.scalars);
  }
  void read(OldCode& x) {
    Program& program = x.program;
    (*this)(program.inputs, program.outputs, program.requirements, program.buffers, x.kernels, x.launches,
            program.sites, program.copied_states, program.arena_alignment, program.donations);
    (*this)(program.constants, x.on_cpu, x.on_gpu, x.preparation, x.prepared_from);
  }
  void read(OldStage::Result& x) { (*this)(x.position, x.slot, x.type); }
  void read(OldStage& x) {
    (*this)(x.code, x.reads, x.symbols, x.writes, x.op, x.source, x.operands, x.function, x.regions, x.carried,
            x.results, x.dead_after);
  }
  void read(OldGraph& x) {
    (*this)(x.ports, x.inputs, x.outputs, x.output_types, x.requirements, x.stages, x.is_one_program);
  }
  void read(OldPlan& x) {
    Plan& plan = x.plan;
    Processor& processor = plan.target.processor;
    (*this)(processor.architecture, processor.name, processor.features, plan.target.generation);
    (*this)(plan.inputs, plan.outputs, plan.states, plan.params, plan.hoists_params, plan.donated_inputs, x.cases);
  }

  std::string_view rest_;
  std::vector<std::string_view> strings_;
  Exprs expressions_;
};

std::shared_ptr<Code> gpu_code_of(const OldKernel& old, const std::vector<cuda::Schedule>& schedules, int capability) {
  constexpr int depth_axis = 3;  // In attention, that of the keys.
  auto code = std::make_shared<cuda::KernelCode>();
  code->schedules = schedules;
  code->capability = capability;
  code->has_narrow_axes = !old.streams.empty();
  if (old.kind == OldKernel::contract) {
    code->depth_bytes = sym::product(std::span(old.extents).subspan(depth_axis)) *
                        static_cast<Int>(size_of(old.buffers[old.streams.front()]));
  }
  // Whether a cluster could share the keys was not stored, but the code shows it.
  if (old.kind == OldKernel::attention && schedules.front().ptx.find("cluster") != std::string::npos)
    code->split_keys = old.extents[depth_axis];
  return code;
}

Kernel kernel_of(const OldCode& code, std::size_t number, int capability) {
  const OldKernel& old = code.kernels[number];
  const Exprs& extents = old.extents;
  Kernel kernel{.kind = std::array{"loop", "row", "contract", "attention", "winograd"}.at(old.kind),
                .extents = extents,
                .outer_axes = old.outer_axes,
                .uses = std::vector<Kernel::Use>(old.buffers.size(), {.loads = 1}),
                .is_atomic = old.combine.has_value()};
  kernel.uses[old.stored] = {.stores = 1};
  if (!old.streams.empty()) kernel.multiplies = old.buffers[old.streams.front()];
  if (old.kind == OldKernel::contract) kernel.multiplications = sym::product(extents);
  if (old.kind == OldKernel::winograd)
    kernel.multiplications = extents[0] * sym::product(std::span(extents).subspan(3));
  if (old.kind == OldKernel::attention) {
    // The axes were heads, queries, the values' width, keys, and the keys' widths.
    const Expr widths = std::accumulate(extents.begin() + 4, extents.end(), extents[2]);
    kernel.multiplications = extents[0] * extents[1] * extents[3] * widths;
  }
  kernel.code = code.on_cpu.empty() ? gpu_code_of(old, code.on_gpu.at(number), capability)
                                    : std::make_shared<cpu::KernelCode>(code.on_cpu.at(number));
  return kernel;
}

int add_buffer(Program& program, Buffer::Kind kind, std::size_t position, const Type& type) {
  program.buffers.push_back({kind, static_cast<int>(position), type.dtype, sym::product(type.shape)});
  return static_cast<int>(program.buffers.size()) - 1;
}

int add_input(Program& program, const Port& port) {
  program.inputs.push_back(port);
  return add_buffer(program, Buffer::Kind::input, program.inputs.size() - 1, port.type);
}

int add_output(Program& program, const Port& port) {
  program.outputs.push_back(port);
  return add_buffer(program, Buffer::Kind::output, program.outputs.size() - 1, port.type);
}

/// For each kind of buffer that a caller gives, those of the one program.
using Callers = std::map<Buffer::Kind, std::vector<int>>;

/// Moves a program's kernels, constants and temporaries into another, and gives its launches there.
Block splice(const OldCode& code, const Callers& callers, int capability, Program& program) {
  std::vector<int> buffers;
  for (Buffer buffer : code.program.buffers) {
    if (buffer.kind < Buffer::Kind::constant) {
      buffers.push_back(callers.at(buffer.kind).at(buffer.position));
      continue;
    }
    if (buffer.kind == Buffer::Kind::constant) buffer.position += static_cast<int>(program.constants.size());
    buffers.push_back(static_cast<int>(program.buffers.size()));
    program.buffers.push_back(buffer);
  }
  Block block{code.launches, code.program.requirements};
  for (Launch& launch : block.launches) {
    launch.kernel += static_cast<int>(program.kernels.size());
    launch.first_site += static_cast<int>(program.sites.size());
    for (int& buffer : launch.buffers) buffer = buffers[buffer];
  }
  for (std::size_t i = 0; i < code.kernels.size(); ++i) program.kernels.push_back(kernel_of(code, i, capability));
  program.constants = joined(std::move(program.constants), code.program.constants);
  program.sites = joined(std::move(program.sites), code.program.sites);
  program.arena_alignment = code.program.arena_alignment;
  return block;
}

class Migration {
 public:
  explicit Migration(const Plan& plan) : plan_(plan) {}

  Case migrate(const OldGraph& graph) {
    const std::size_t inputs = graph.ports.size() - (graph.is_one_program ? 0 : plan_.states.size());
    for (const Port& port : std::span(graph.ports).first(inputs)) inputs_.push_back(add_input(program_, port));
    for (const Port& port : plan_.states)
      states_.push_back(add_buffer(program_, Buffer::Kind::state, states_.size(), port.type));
    if (graph.is_one_program) {
      migrate_whole(graph.stages.front().code.value());
    } else {
      migrate_stages(graph);
    }
    lir::resolve_late_sizes(program_);
    if (result_.preparation) lir::resolve_late_sizes(*result_.preparation);
    return std::move(result_);
  }

 private:
  using Operands = std::vector<Operand>;

  void migrate_whole(const OldCode& code) {
    std::vector<int> outputs;
    for (const Port& port : code.program.outputs) outputs.push_back(add_output(program_, port));
    Block block = splice_code(code, inputs_, outputs);
    program_.requirements = std::exchange(block.requirements, {});
    program_.steps.push_back({std::move(block)});
    program_.copied_states = code.program.copied_states;
    program_.donations = code.program.donations;
  }

  void migrate_stages(const OldGraph& graph) {
    Operands arguments;
    for (const int buffer : joined(inputs_, states_))
      arguments.push_back({buffer, graph.ports[arguments.size()].type.shape});
    program_.requirements = graph.requirements;
    Operands results = run_stages(graph, arguments, program_.steps);
    const std::size_t outputs = results.size() - states_.size();
    for (std::size_t i = 0; i < outputs; ++i) {
      const Port port{i < plan_.outputs.size() ? plan_.outputs[i].name : "", graph.output_types[i]};
      program_.steps.push_back({Copy{results[i], {add_output(program_, port), port.type.shape}}});
    }
    // One state may take the old value of another.
    for (Operand& next : std::span(results).subspan(outputs)) {
      if (program_.buffers[next.buffer].kind == Buffer::Kind::state) next = copy_of(next, next.shape, program_.steps);
    }
    for (std::size_t i = 0; i < states_.size(); ++i) {
      program_.steps.push_back({Copy{results[outputs + i], {states_[i], plan_.states[i].type.shape}}});
      program_.copied_states.push_back(plan_.states[i].name);
    }
  }

  Operand temporary(const Type& type) { return {add_buffer(program_, Buffer::Kind::temporary, 0, type), type.shape}; }

  Operand copy_of(const Operand& from, const Exprs& shape, Steps& steps) {
    Operand to = temporary({program_.buffers[from.buffer].dtype, shape});
    steps.push_back({Copy{from, to}});
    return to;
  }

  /// What each piece of code prepared from some params, one preparation now computes from all of them.
  std::vector<int> prepared_inputs(const OldCode& code) {
    if (code.preparation.empty()) return {};
    if (!result_.preparation) {
      result_.preparation.emplace();
      for (const Param& param : plan_.params) add_input(*result_.preparation, param.port);
    }
    Program& preparation = *result_.preparation;
    Callers callers{{Buffer::Kind::input, {code.prepared_from.begin(), code.prepared_from.end()}}};
    std::vector<int> inputs;
    for (const Port& port : code.preparation.front().program.outputs) {
      callers[Buffer::Kind::output].push_back(add_output(preparation, port));
      inputs.push_back(add_input(program_, port));
    }
    preparation.steps.push_back({splice(code.preparation.front(), callers, 0, preparation)});
    return inputs;
  }

  Block splice_code(const OldCode& code, const std::vector<int>& inputs, const std::vector<int>& outputs) {
    const Callers callers{{Buffer::Kind::input, joined(inputs, prepared_inputs(code))},
                          {Buffer::Kind::output, outputs},
                          {Buffer::Kind::state, states_}};
    return splice(code, callers, plan_.target.generation, program_);
  }

  /// Appends a graph's steps, and gives where its results are.
  Operands run_stages(const OldGraph& graph, const Operands& arguments, Steps& steps) {
    std::map<int, Operand> slots;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const Operand& own = slots[graph.inputs[i]] = {arguments[i].buffer, graph.ports[i].type.shape};
      if (own.shape != arguments[i].shape) steps.push_back({Copy{arguments[i], own}});
    }
    steps.push_back({Block{.requirements = graph.requirements}});
    const auto in_slots = [&](const std::vector<int>& numbers) {
      Operands operands;
      for (const int number : numbers) operands.push_back(slots.at(number));
      return operands;
    };
    for (const OldStage& stage : graph.stages) {
      if (stage.code) {
        std::vector<int> inputs;
        std::vector<int> outputs;
        for (const Operand& read : in_slots(stage.reads)) inputs.push_back(read.buffer);
        inputs.resize(inputs.size() + stage.symbols.size(), no_buffer);
        for (const int slot : stage.writes)
          outputs.push_back((slots[slot] = temporary(stage.code->program.outputs[outputs.size()].type)).buffer);
        steps.push_back({splice_code(*stage.code, inputs, outputs)});
      }
      std::map<Int, Operand> results;
      for (const auto& [position, slot, type] : stage.results) results[position] = slots[slot] = temporary(type);
      const Operands operands = in_slots(stage.operands);
      if (stage.op == OldStage::call) steps.push_back({Call{stage.source, stage.function, operands, results.at(0)}});
      if (stage.op == OldStage::branch) add_branch(stage, operands, results, steps);
      if (stage.op == OldStage::loop) add_loop(stage, operands, results, steps);
    }
    return in_slots(graph.outputs);
  }

  void add_branch(const OldStage& stage, const Operands& operands, const std::map<Int, Operand>& results,
                  Steps& steps) {
    const auto side = [&](const OldGraph& graph, Int first) {
      Steps own;
      const Operands given = run_stages(graph, part(operands, first, first + std::ssize(graph.inputs)), own);
      for (const auto& [position, result] : results) own.push_back({Copy{given.at(position), result}});
      return own;
    };
    const OldGraph& taken = stage.regions.front();
    steps.push_back({Branch{stage.source,
                            {operands.front().buffer},
                            side(taken, 1),
                            side(stage.regions.back(), 1 + std::ssize(taken.inputs))}});
  }

  /// The operands were the count, the condition, the carried values and the captured ones.
  void add_loop(const OldStage& stage, const Operands& operands, const std::map<Int, Operand>& results, Steps& steps) {
    const OldGraph& body = stage.regions.front();
    Operands arguments = part(operands, 1, std::ssize(operands));
    arguments.front() = temporary({DType::i64});
    for (Int i = 1; i <= stage.carried; ++i) arguments[i] = copy_of(arguments[i], body.ports[i].type.shape, steps);
    Loop loop{stage.source, {operands[0].buffer}, {operands[1].buffer}, {}, arguments.front().buffer};
    Operands given = run_stages(body, arguments, loop.body);
    // A result may be an argument, or another result, so each gets a buffer of its own.
    for (Operand& result : given) result = copy_of(result, result.shape, loop.body);
    loop.continues = {given.front().buffer};
    for (Int i = 1; i <= stage.carried; ++i) loop.carried.push_back({arguments[i], given[i]});
    for (const auto& [position, stack] : results) {
      if (position >= stage.carried) loop.collected.push_back({given.at(1 + position), stack});
    }
    steps.push_back({std::move(loop)});
    for (const auto& [position, last] : results) {
      if (position < stage.carried) steps.push_back({Copy{arguments[1 + position], last}});
    }
  }

  const Plan& plan_;
  Case result_;
  Program& program_ = result_.program;
  std::vector<int> inputs_;
  std::vector<int> states_;
};

/// A language model took its sizes as the shape of an empty tensor, which no kernel read. It now takes a size input.
void migrate_decoder_sizes(Plan& plan) {
  const auto migrate = [](std::vector<Port>& ports) {
    const auto port = std::ranges::find(ports, "sizes", &Port::name);
    if (port == ports.end() || port->type.dtype != DType::u8) return;
    port->sizes = part(port->type.shape, 1, std::ssize(port->type.shape));
    port->type = {DType::i64, {std::ssize(port->sizes)}};
  };
  migrate(plan.inputs);
  for (Case& each : plan.cases) migrate(each.program.inputs);
}

bool is_language_model(const std::string& metadata) {
  const std::string notes = nlohmann::json::parse(metadata).value("notes", "");
  return nlohmann::json::parse(notes, nullptr, false).contains("decoder_version");
}

}  // namespace

Package read_version1(std::string_view content) {
  Package package;
  std::vector<OldPlan> plans;
  Reader{content}(package.metadata, package.constants.name, package.constants.id, package.constants.bytes, plans,
                  package.objects, package.bitcode_hash);
  for (auto& [plan, cases] : plans) {
    Target& target = plan.target;
    target.is_portable = true;
    target.name = target.processor.architecture == "x86_64" ? target.processor.name : target.processor.architecture;
    if (target.generation > 0) {
      target.device = Device::Kind::cuda;
      target.name = fmt::format("sm_{}", target.generation);
    }
    for (const OldGraph& graph : cases) plan.cases.push_back(Migration(plan).migrate(graph));
    if (is_language_model(package.metadata)) migrate_decoder_sizes(plan);
    package.plans.push_back(std::move(plan));
  }
  return package;
}

}  // namespace ferrule::artifact
