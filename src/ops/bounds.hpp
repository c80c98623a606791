// Range analysis of indices, so that those which are known to be good need no check.
#pragma once

#include "graph/graph.hpp"

namespace ferrule::ir {

/// Whether every element is from 0 to `extent - 1`, as after a clamp. The extent is taken to be at least 1.
bool is_within(Value indices, Expr extent);

}  // namespace ferrule::ir
