// Images, whose channels are innermost in memory.
#pragma once

#include "graph/graph.hpp"

namespace ferrule::passes {

/// For each node, whether it is an image that still has the layout in which a convolution left it.
std::vector<bool> from_convolutions(const ir::Graph& graph);

/// A DenseNet joins all its features anew in each layer. This has each layer add its own to one buffer instead.
ir::Graph grow_concats(const ir::Graph& graph);

}  // namespace ferrule::passes
