// Cuts a graph at its host ops. The stretches between them are plain graphs, which passes and back ends handle alone.
#pragma once

#include "graph/graph.hpp"
#include "runtime/executable.hpp"

namespace ferrule::compiler {

struct StageTools {
  std::function<std::unique_ptr<runtime::Executable>(const ir::Graph&)> compile;
  /// Told of each host op, in order.
  std::function<void(const ir::Node&)> note_host_op;
  runtime::Transfer transfer;
  Device device;
};

/// A graph with no host op goes to `tools.compile` whole.
std::unique_ptr<runtime::Executable> compile_in_stages(const ir::Graph& graph, const StageTools& tools);

}  // namespace ferrule::compiler
