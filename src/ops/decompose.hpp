#pragma once

#include "graph/graph.hpp"

namespace ferrule::ir {

/// Replaces every named op by its decomposition, except those of the kinds in `kept`.
Graph decompose(const Graph& graph, const std::vector<const Op*>& kept = {});

}  // namespace ferrule::ir
