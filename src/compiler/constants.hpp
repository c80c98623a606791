// Computes what depends only on weights, packing included, once and on the host.
#pragma once

#include <map>

#include "codegen/backend.hpp"
#include "ferrule/model.hpp"
#include "graph/builder.hpp"
#include "kernel/lower.hpp"

namespace ferrule::compiler {

/// The options that also hold for code which runs on the host, whatever the model's device.
CompileOptions for_host(const CompileOptions& options);
/// The program, once its kernels have their code.
runtime::Program with_code(lir::Lowered lowered, codegen::Backend& backend);
/// For a graph of constants, which needs only a few of the lowering passes.
runtime::Program generate_plainly(codegen::Backend& backend, const ir::Graph& graph);

/// Every constant of a model. Equal ones are computed once, so branches share their weights.
class Constants {
 public:
  explicit Constants(const CompileOptions& options);

  /// The new ones lie in one block of memory. Their graph must outlive this object, which knows nodes by address.
  std::vector<runtime::Constant> prepare(const std::vector<lir::Constant>& constants, const Progress& progress);
  std::size_t bytes() const { return bytes_; }

 private:
  void pack_on_host(const ir::Node& pack, const Tensor& into) const;
  void compute_on_host(const ir::Values& values, const std::vector<Tensor>& into);

  const int threads_;
  const std::unique_ptr<codegen::Backend> host_;
  ir::Builder builder_{"constants", true};
  std::map<ir::Value, Tensor> prepared_;
  std::size_t bytes_ = 0;
};

}  // namespace ferrule::compiler
