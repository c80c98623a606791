#pragma once

#include "runtime/program.hpp"

namespace ferrule::lir {

/// Works out all that a program says about sizes which its inputs do not give: which step defines each, where each
/// requirement can be checked, and which buffers are late and when they go. The rest of the program must be complete.
void resolve_late_sizes(runtime::Program& program);

}  // namespace ferrule::lir
