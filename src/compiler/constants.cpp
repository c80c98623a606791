#include "compiler/constants.hpp"

#include <algorithm>
#include <cstring>
#include <future>
#include <utility>

#include "base/interrupt.hpp"
#include "base/memory.hpp"
#include "kernel/passes.hpp"
#include "ops/blocks.hpp"
#include "ops/decompose.hpp"
#include "passes/passes.hpp"
#include "runtime/cores.hpp"

namespace ferrule::compiler {
namespace {

// Enough for any access that a CPU or a GPU makes.
constexpr std::size_t constant_alignment = 256;
// Weights are packed about this many bytes at a time, so that their file is never resident beside them in full.
constexpr std::size_t packing_batch_bytes = std::size_t{256} << 20;

void release_source(const Tensor& weights) {
  release_pages({{static_cast<const std::byte*>(weights.data()), weights.bytes()}, weights.owner()});
}

}  // namespace

CompileOptions for_host(const CompileOptions& options) {
  return CompileOptions()
      .threads(options.threads())
      .opt_level(options.opt_level())
      .cache_dir(options.cache_dir())
      .cache_max_bytes(options.cache_max_bytes());
}

runtime::Program with_code(lir::Lowered lowered, codegen::Backend& backend) {
  for (std::size_t i = 0; const auto& code : backend.generate(lowered.kernels))
    lowered.program.kernels[i++].code = code;
  return std::move(lowered.program);
}

runtime::Program generate_plainly(codegen::Backend& backend, const ir::Graph& graph) {
  const passes::Traits traits = backend.traits();
  const ir::Graph arranged = passes::arrange_operands(decompose(graph), traits);
  const auto run_passes = [](lir::TaskList& list) {
    remove_copies(list, false);
    share_offsets(list);
  };
  lir::Lowered lowered = lir::lower(arranged, traits, {.run_passes = run_passes});
  for (const lir::Constant& constant : lowered.constants)
    lowered.program.constants.push_back({constant.value->get<Tensor>("value")});
  return with_code(std::move(lowered), backend);
}

Constants::Constants(const CompileOptions& options)
    : threads_(options.threads() > 0 ? options.threads() : runtime::allowed_threads()),
      host_(codegen::make_backend(for_host(options))) {}

void Constants::pack_on_host(const ir::Node& pack, const Tensor& into) const {
  const Int parts = std::min(threads_, runtime::allowed_threads());
  std::vector<std::future<void>> others;
  for (Int part = 1; part < parts; ++part)
    others.push_back(std::async([&, part] { compute_pack(pack, into, part, parts); }));
  compute_pack(pack, into, 0, parts);
  for (auto& other : others) other.get();
}

void Constants::compute_on_host(const ir::Values& values, const std::vector<Tensor>& into) {
  ir::Graph graph = builder_.graph();
  for (const ir::Value value : values) graph.outputs.push_back({std::to_string(value->id), value});
  const runtime::Program code = generate_plainly(*host_, graph);
  const runtime::Allocator place = [&](std::size_t position, DType, const Ints&, Device) { return into[position]; };
  try {
    runtime::Executor(code, {}, {.module = {threads_}}).run({}, {}, {.allocate = &place});
  } catch (const InputError& error) {
    fail("{}", error.what());
  }
  std::ranges::for_each(code.constants, release_source, &runtime::Constant::value);
}

std::vector<runtime::Constant> Constants::prepare(const std::vector<lir::Constant>& constants,
                                                  const Progress& progress) {
  ir::Values wanted;
  std::vector<std::pair<ir::Value, std::size_t>> offsets;
  std::size_t bytes = 0;
  for (const auto& [value, storage] : constants) {
    builder_.set_source(value->source);
    // Narrowing before a copy, and not after it, spares a wide temporary.
    const bool is_copy = value->is(ir::op::contiguous);
    const ir::Value narrow = cast(builder_, builder_.local(is_copy ? value->input(0) : value), storage);
    wanted.push_back(is_copy ? builder_.add(ir::op::contiguous, {narrow}) : narrow);
    if (!prepared_.emplace(wanted.back(), Tensor()).second) continue;
    offsets.emplace_back(wanted.back(), bytes);
    const std::size_t size = *value->elements().constant() * size_of(storage);
    bytes += round_up(size, constant_alignment);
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
      allow_interrupt();
      const Tensor place = slice(block, value, offset);
      if (progress)
        progress(static_cast<double>(offset - pending_bytes) / static_cast<double>(std::max<std::size_t>(bytes, 1)));
      if (value->is(ir::op::pack)) {
        pack_on_host(*value, place);
        continue;
      }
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
    for (const auto& [value, offset] : offsets) prepared_[value] = slice(block, value, offset);
    bytes_ += bytes;
    if (progress) progress(1);
  }
  std::vector<runtime::Constant> tensors;
  for (const ir::Value value : wanted) tensors.push_back({prepared_.at(value)});
  return tensors;
}

}  // namespace ferrule::compiler
