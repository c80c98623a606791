#pragma once

#include <chrono>
#include <map>

#include "graph/builder.hpp"
#include "kernel/lower.hpp"
#include "runtime/backend.hpp"

namespace ferrule::compiler {

/// Takes one graph from HIR to something that runs.
class Compiler {
 public:
  explicit Compiler(const CompileOptions& options);

  std::unique_ptr<runtime::Executable> compile(const ir::Graph& graph);
  /// For the levels below HIR. A graph with host ops prints as the stretches between them.
  std::string inspect(const ir::Graph& graph, Level level);

  runtime::Transfer transfer() const { return backend_->transfer(); }
  const Report& report() const { return report_; }

 private:
  ir::Graph optimize(ir::Graph graph, const passes::Traits& traits);
  std::unique_ptr<runtime::Executable> compile_stretch(const ir::Graph& graph);
  /// Computes constants on the host, in one block of memory, and moves that to the device.
  std::vector<Tensor> prepare(const std::vector<lir::Constant>& constants);
  void compute_on_host(const ir::Values& values, const std::vector<Tensor>& into);
  /// With `verbose`, prints what was done since the last call.
  void log(std::string_view step, const std::string& result);

  const CompileOptions options_;
  std::unique_ptr<runtime::Backend> backend_;
  std::unique_ptr<runtime::Backend> host_;
  /// Every constant of the model. Equal ones are one node, so branches share their weights.
  ir::Builder constants_{"constants", true};
  std::map<ir::Value, Tensor> prepared_;
  /// `constants_` remembers nodes of these by address.
  std::vector<ir::Graph> optimized_;
  Report report_;
  std::chrono::steady_clock::time_point last_logged_ = std::chrono::steady_clock::now();
};

}  // namespace ferrule::compiler
