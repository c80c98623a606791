// What can be had from a model without compiling it to run.
#include <algorithm>

#include "compiler/pipeline.hpp"
#include "ferrule/reflection.hpp"
#include "graph/text.hpp"
#include "loader/source.hpp"
#include "reflect/reference.hpp"
#include "runtime/kernel_cache.hpp"

namespace ferrule {

std::string inspect(const Source& source, Level level, const CompileOptions& options) {
  if (level == Level::hir) return print(detail::LoadedSource(source, options).import_whole());
  compiler::Compiler compiler(options);
  return compiler.inspect(detail::LoadedSource(source, options).import_whole(), level);
}

std::string run_passes(const Source& source, const Names& passes, const CompileOptions& options) {
  compiler::Compiler compiler(options);
  return print(compiler.run_passes(detail::LoadedSource(source, options).import_whole(), passes));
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
  for (Tensor& result : results) result = copy_of(result);
  return results;
}

CacheStats cache_stats(const CompileOptions& options) { return runtime::KernelCache(options).stats(); }
void clear_cache(const CompileOptions& options) { runtime::KernelCache(options).clear(); }

}  // namespace ferrule
