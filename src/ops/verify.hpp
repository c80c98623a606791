#pragma once

#include "graph/graph.hpp"

namespace ferrule::ir {

/// Checks what no single node's shape rule can: that there is a result, that inputs are declared, and that every
/// symbol gets its value from the shape of an input or of a host step's result. Throws `ModelError`.
void verify(const Graph& graph);

/// For a graph from outside, whose views no builder vouches for: each index that is not provably in range is clamped.
Graph with_indices_in_range(const Graph& graph);

}  // namespace ferrule::ir
