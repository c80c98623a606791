// Decides which attention gets its fused kernel, by what the device and the options allow.
#pragma once

#include "compiler/pipeline.hpp"

namespace ferrule::compiler {

/// For attention that a graph brings fused, as a gradient does.
ir::Graph expand_unsupported_attention(const ir::Graph& graph, const Context& context);
/// Also finds the attention that stays unfused, to report it.
ir::Graph fuse_attention(const ir::Graph& graph, const Context& context);

}  // namespace ferrule::compiler
