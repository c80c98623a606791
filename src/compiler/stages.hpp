// Cuts a graph at its host ops. The stretches between them are plain graphs, which passes and back ends handle alone.
#pragma once

#include "graph/graph.hpp"
#include "runtime/plan.hpp"

namespace ferrule::compiler {

struct StageTools {
  std::function<runtime::Stretch(const ir::Graph&)> compile;
  /// Told of each host op, in order.
  std::function<void(const ir::Node&)> note_host_op;
};

/// A graph with no host op goes to `tools.compile` whole.
runtime::Sequence compile_in_stages(const ir::Graph& graph, const StageTools& tools);

}  // namespace ferrule::compiler
