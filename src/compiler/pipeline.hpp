// Every pass, and how the options choose among them. `pipeline.cpp` opens with the list.
#pragma once

#include "codegen/backend.hpp"
#include "compiler/settings.hpp"

namespace ferrule::compiler {

/// What the passes of import may ask about.
struct ImportContext {
  const CompileOptions& options;
  /// The ONNX importer unrolls as it goes, since sizes may depend on the iteration.
  bool is_unrolled = false;
  /// Lets gradients pass straight through `scaled_quant`.
  bool keeps_gradients = false;
};

/// What the others may.
struct Context {
  const CompileOptions& options;
  Settings& settings;
  const codegen::Backend& backend;
  const passes::Traits& traits;
  std::vector<MissedFusion>& missed;
};

/// Gives HIR, as the rest of Ferrule sees a model.
ir::Graph run_import_passes(ir::Graph graph, const ImportContext& context);
/// What `raise_first` asks for, ahead of a transform.
ir::Graph raised_first(const ir::Graph& graph, const CompileOptions& options);

using Log = std::function<void(std::string_view pass, const std::string& result)>;
/// From HIR to MIR, in the graph and in each of its regions.
ir::Graph run_graph_passes(ir::Graph graph, const Context& context, const Log& log);
/// Just these, in this order.
ir::Graph run_named_passes(ir::Graph graph, const Names& names, const Context& context);
void run_kernel_passes(lir::TaskList& list, const lir::FusionRules& rules, const Context& context);

/// Throws `OptionError` if the option `optimize` names a pass that there is not.
void check_pass_names(const CompileOptions& options);

}  // namespace ferrule::compiler
