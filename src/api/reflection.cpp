// What can be had from a model without compiling it to run.
#include <algorithm>

#include "api/source.hpp"
#include "compiler/pipeline.hpp"
#include "compiler/stages.hpp"
#include "graph/text.hpp"
#include "interpreter/interpreter.hpp"
#include "runtime/kernel_cache.hpp"

namespace ferrule {
namespace {

class Interpreted final : public runtime::Executable {
 public:
  explicit Interpreted(ir::Graph graph) : graph_(std::move(graph)) {}

  std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<Tensor> states,
                          const runtime::RunContext&) const override {
    std::vector<Tensor> fed(inputs.begin(), inputs.end());
    fed.insert(fed.end(), states.begin(), states.end());
    std::vector<Tensor> results = ir::interpret(graph_, fed);
    std::ranges::move(std::span(results).last(states.size()), states.begin());
    results.resize(results.size() - states.size());
    return results;
  }

 private:
  ir::Graph graph_;
};

Tensor owned_copy(const Tensor& tensor) {
  Tensor copy(tensor.dtype(), tensor.shape());
  std::copy_n(static_cast<const std::byte*>(tensor.data()), tensor.bytes(), static_cast<std::byte*>(copy.data()));
  return copy;
}

}  // namespace

std::string inspect(const Source& source, Level level, const CompileOptions& options) {
  const ir::Graph graph = detail::LoadedSource(source, options).import_whole();
  return level == Level::hir ? print(graph) : compiler::Compiler(options).inspect(graph, level);
}

Manifest manifest_of(const Source& source, const CompileOptions& options) {
  const detail::LoadedSource loaded(source, options);
  return loaded.manifest(loaded.import());
}

std::vector<Tensor> interpret(const Source& source, const Feeds& feeds) {
  const detail::LoadedSource loaded(source, CompileOptions());
  const Manifest manifest = loaded.manifest(loaded.import());
  const std::vector<Tensor> fed = detail::in_order(feeds, ir::joined(manifest.inputs, manifest.states));
  for (const Tensor& tensor : fed) {
    if (tensor.device() != Device()) fail<InputError>("the interpreter takes only tensors on the host");
  }
  const std::span inputs = std::span(fed).first(manifest.inputs.size());
  std::vector<Tensor> states(fed.begin() + std::ssize(inputs), fed.end());
  onnx::Undecided decided;
  const auto executable = compiler::compile_in_stages(
      loaded.import_for(inputs, decided),
      {.compile = [](const ir::Graph& graph) { return std::make_unique<Interpreted>(graph); },
       .note_host_op = [](const ir::Node&) {},
       .transfer = [](const Tensor& tensor, Device, void*) { return tensor; }});
  std::vector<Tensor> results = executable->run(inputs, states, {});
  results.insert(results.end(), states.begin(), states.end());
  // A result may be one of the source's constants.
  std::ranges::transform(results, results.begin(), owned_copy);
  return results;
}

CacheStats cache_stats(const CompileOptions& options) { return runtime::KernelCache(options.cache_dir()).stats(); }
void clear_cache(const CompileOptions& options) { runtime::KernelCache(options.cache_dir()).clear(); }

}  // namespace ferrule
