// What can be had from a model without compiling it to run.
#include <algorithm>

#include "codegen/kernel_cache.hpp"
#include "compiler/compiler.hpp"
#include "ferrule/reflection.hpp"
#include "graph/text.hpp"
#include "interpreter/interpreter.hpp"
#include "loader/source.hpp"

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
  onnx::Undecided decided;
  std::vector<Tensor> results = ir::interpret(loaded.import_for(inputs, decided), fed);
  // A result may be one of the source's constants.
  for (Tensor& result : results) result = copy_of(result);
  return results;
}

CacheStats cache_stats(const CompileOptions& options) { return codegen::KernelCache(options).stats(); }
void clear_cache(const CompileOptions& options) { codegen::KernelCache(options).clear(); }

}  // namespace ferrule
