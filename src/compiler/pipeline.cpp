#include "compiler/pipeline.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/memory.hpp"
#include "compiler/stages.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "graph/text.hpp"
#include "ops/decompose.hpp"
#include "ops/winograd.hpp"
#include "passes/passes.hpp"

namespace ferrule::compiler {
namespace {

// Enough for any access that a CPU or a GPU makes.
constexpr std::size_t constant_alignment = 256;
// Weights are packed about this many bytes at a time, so that their file is never resident beside them in full.
constexpr std::size_t packing_batch_bytes = std::size_t{256} << 20;

void release_source(const Tensor& weights) {
  release_pages({{static_cast<const std::byte*>(weights.data()), weights.bytes()}, weights.owner()});
}

CompileOptions for_host(const CompileOptions& options) {
  return CompileOptions().threads(options.threads()).opt_level(options.opt_level()).cache_dir(options.cache_dir());
}

}  // namespace

Compiler::Compiler(const CompileOptions& options)
    : options_(options),
      backend_(options.device().kind == Device::Kind::cuda ? cuda::make_backend(options) : cpu::make_backend(options)),
      host_(cpu::make_backend(for_host(options))) {
  report_.target = backend_->target();
}

ir::Graph Compiler::optimize(ir::Graph graph, const passes::Traits& traits) {
  const auto run = [&](std::string_view name, const auto& pass) {
    const std::size_t before = graph.nodes().size();
    graph = pass(graph);
    log(name, fmt::format("{} to {} nodes", before, graph.nodes().size()));
  };
  // Graph text may hold a `winograd` that this back end, or its sizes, cannot take.
  if (std::ranges::count(graph.nodes(), &ir::op::winograd, &ir::Node::op) > 0) graph = ir::decompose(graph);
  if (traits.has_winograd) run("use Winograd", passes::use_winograd);
  run("decompose", [](const ir::Graph& g) { return ir::decompose(g, {&ir::op::winograd, &ir::op::softmax}); });
  run("simplify", passes::simplify);
  run("multiply codes", [&](const ir::Graph& g) { return passes::multiply_codes(g, traits); });
  run("recognize attention", [&](const ir::Graph& g) { return passes::recognize_attention(g, traits); });
  run("decompose softmax", [](const ir::Graph& g) { return ir::decompose(g, {&ir::op::winograd}); });
  run("split reductions", passes::split_long_reductions);
  run("merge siblings", passes::merge_siblings);
  run("simplify", passes::simplify);
  run("arrange operands", [&](const ir::Graph& g) { return passes::arrange_operands(g, traits); });
  return graph;
}

std::unique_ptr<runtime::Executable> Compiler::compile_stretch(const ir::Graph& graph) {
  const passes::Traits traits = backend_->traits();
  optimized_.push_back(optimize(graph, traits));
  auto [program, constants] = lir::lower(optimized_.back(), traits);
  log("fuse and lower", fmt::format("{} launches of {} kernels", program.steps.size(), program.kernels.size()));
  for (const lir::Step& step : program.steps) report_.kernels.push_back(runtime::describe_step(program, step));
  report_.distinct_kernels += program.kernels.size();
  report_.copied_states = program.copied_states;

  std::vector<Tensor> tensors = prepare(constants);
  log("prepare constants", fmt::format("{} bytes", report_.weight_bytes));
  auto executable = backend_->build(std::move(program), std::move(tensors));
  log("generate code", report_.target);
  return executable;
}

std::unique_ptr<runtime::Executable> Compiler::compile(const ir::Graph& graph) {
  auto executable = compile_in_stages(
      graph, {.compile = [&](const ir::Graph& stretch) { return compile_stretch(stretch); },
              .note_host_op = [&](const ir::Node& node) { report_.kernels.push_back({"host", {node.source}}); },
              .transfer = transfer(),
              .device = options_.device()});
  if (std::ranges::count(report_.kernels, "host", &KernelInfo::kind) > 0) {
    for (const ir::State& state : graph.states) report_.copied_states.push_back(name_of(state.current));
  }
  return executable;
}

std::string Compiler::inspect(const ir::Graph& graph, Level level) {
  std::string text;
  const auto describe = [&](const ir::Graph& stretch) {
    const ir::Graph optimized = optimize(stretch, backend_->traits());
    text += level == Level::mir   ? print(optimized)
            : level == Level::lir ? to_string(lir::lower(optimized, backend_->traits()).program)
                                  : backend_->code(lir::lower(optimized, backend_->traits()).program);
    return nullptr;
  };
  compile_in_stages(graph, {.compile = describe, .note_host_op = [&](const ir::Node& node) {
                              text += fmt::format("host {} from {}\n", node.op->name, sym::quoted(node.source));
                            }});
  return text;
}

void Compiler::compute_on_host(const ir::Values& values, const std::vector<Tensor>& into) {
  ir::Graph graph = constants_.graph();
  for (const ir::Value value : values) graph.outputs.push_back({std::to_string(value->id), value});
  const passes::Traits traits = host_->traits();
  graph = passes::arrange_operands(graph, traits);
  auto [program, constants] = lir::lower(graph, traits);
  std::vector<Tensor> sources;
  for (const lir::Constant& constant : constants) sources.push_back(constant.value->get<Tensor>("value"));
  try {
    host_->build(std::move(program), sources)->run({}, {}, {.outputs = &into});
  } catch (const InputError& error) {
    fail("{}", error.what());
  }
  std::ranges::for_each(sources, release_source);
}

std::vector<Tensor> Compiler::prepare(const std::vector<lir::Constant>& constants) {
  ir::Values wanted;
  std::vector<std::pair<ir::Value, std::size_t>> offsets;
  std::size_t bytes = 0;
  for (const auto& [value, storage] : constants) {
    constants_.set_source(value->source);
    wanted.push_back(cast(constants_, constants_.local(value), storage));
    if (!prepared_.emplace(wanted.back(), Tensor()).second) continue;
    offsets.emplace_back(wanted.back(), bytes);
    const std::size_t size = *value->elements().constant() * size_of(storage);
    bytes += (size + constant_alignment - 1) / constant_alignment * constant_alignment;
  }
  const auto slice = [](const Tensor& block, ir::Value value, std::size_t offset) {
    return Tensor(value->dtype(), *ir::fixed_sizes(value->shape()), static_cast<std::byte*>(block.data()) + offset,
                  block.owner(), block.device());
  };

  if (!offsets.empty()) {
    // Even a weight that needs no packing is copied: its file may change, and its bytes may be misaligned.
    const Tensor block(DType::u8, {static_cast<Int>(bytes)});
    ir::Values computed;
    std::vector<Tensor> into;
    std::size_t pending_bytes = 0;
    for (const auto& [value, offset] : offsets) {
      const Tensor place = slice(block, value, offset);
      if (value->is(ir::op::constant)) {
        if (place.bytes() > 0) std::memcpy(place.data(), value->get<Tensor>("value").data(), place.bytes());
        release_source(value->get<Tensor>("value"));
        continue;
      }
      computed.push_back(value);
      into.push_back(place);
      if ((pending_bytes += place.bytes()) < packing_batch_bytes) continue;
      compute_on_host(std::exchange(computed, {}), std::exchange(into, {}));
      pending_bytes = 0;
    }
    if (!computed.empty()) compute_on_host(computed, into);
    const Tensor on_device = transfer()(block, options_.device(), nullptr);
    for (const auto& [value, offset] : offsets) prepared_[value] = slice(on_device, value, offset);
    report_.weight_bytes += bytes;
  }
  std::vector<Tensor> tensors;
  for (const ir::Value value : wanted) tensors.push_back(prepared_.at(value));
  return tensors;
}

void Compiler::log(std::string_view step, const std::string& result) {
  if (!options_.verbose()) return;
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double, std::milli> time = now - std::exchange(last_logged_, now);
  fmt::print(stderr, "ferrule: {:<20} {:8.1f} ms  {}\n", step, time.count(), result);
}

}  // namespace ferrule::compiler
