#pragma once

#include "graph/graph.hpp"

namespace ferrule::ir {

/// Replaces every named op by its decomposition, except those of the kind `kept`.
Graph decompose(const Graph& graph, const Op* kept = nullptr);

}  // namespace ferrule::ir
