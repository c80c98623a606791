#pragma once

#include "graph/graph.hpp"
#include "runtime/executable.hpp"

namespace ferrule::detail {

/// Runs a graph, host ops included, through the interpreter.
std::unique_ptr<runtime::Executable> reference_for(const ir::Graph& graph);

}  // namespace ferrule::detail
