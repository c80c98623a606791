// Takes the work that depends only on params out of the run. Passes see such params as weights, and pack them. What
// would then be constants become inputs, which a second program computes whenever a param has changed.
#pragma once

#include "kernel/lower.hpp"

namespace ferrule::compiler {

/// Turns the params from inputs into `op::hoisted`.
ir::Graph with_params_hoisted(const ir::Graph& graph);

/// Makes further inputs of the constants that depend on params, and gives the graph that computes them from all the
/// params of `hir`. It has no outputs if there are none.
ir::Graph split_off_hoisted(lir::Lowered& lowered, const ir::Graph& hir);

}  // namespace ferrule::compiler
