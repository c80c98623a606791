// What can be had from a model without compiling it to run.
#include <algorithm>

#include "api/reference.hpp"
#include "api/source.hpp"
#include "compiler/pipeline.hpp"
#include "graph/text.hpp"
#include "runtime/kernel_cache.hpp"

namespace ferrule {
namespace {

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
  const auto executable = detail::reference_for(loaded.import_for(inputs, decided));
  std::vector<Tensor> results = executable->run(inputs, states, {});
  results.insert(results.end(), states.begin(), states.end());
  // A result may be one of the source's constants.
  std::ranges::transform(results, results.begin(), owned_copy);
  return results;
}

CacheStats cache_stats(const CompileOptions& options) { return runtime::KernelCache(options.cache_dir()).stats(); }
void clear_cache(const CompileOptions& options) { runtime::KernelCache(options.cache_dir()).clear(); }

}  // namespace ferrule
