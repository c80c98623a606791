#pragma once

#include "kernel/program.hpp"

namespace ferrule::lir {

struct ArenaPlan {
  Ints offsets;  ///< For each buffer. Only those of temporaries mean anything.
  Int bytes = 0;
};

/// Places the temporaries for one set of sizes, so that two overlap only if no step needs both alive.
ArenaPlan plan_arena(const Program& program, const ir::Sizes& sizes, Int alignment);

}  // namespace ferrule::lir
