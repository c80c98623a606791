// Gives temporaries their places in one allocation, for one set of sizes.
#pragma once

#include "runtime/program.hpp"

namespace ferrule::runtime {

/// For each moment of a run, the buffers that it uses. A buffer is alive from its first moment to its last.
using Timeline = std::vector<std::vector<int>>;
/// Gets each step, inner ones first, with its moments from `begin` up to `end`.
using StepMoments = std::function<void(const Step& step, std::size_t begin, std::size_t end)>;

/// A loop's body stands once. What it needs again in its next iteration is used at the loop's end.
Timeline timeline_of(const Steps& steps, const StepMoments& visit = nullptr);
Timeline timeline_of(const Block& block);

struct ArenaPlan {
  Ints offsets;  ///< For each buffer. Only those of placed ones mean anything.
  Int bytes = 0;
};

/// Two buffers overlap only if no moment needs both alive. It is best fit, in the order that they come alive.
ArenaPlan plan_arena(const Program& program, const Timeline& timeline, const Sizes& sizes,
                     const std::function<bool(int buffer)>& is_placed);
/// For all the temporaries that are not late.
ArenaPlan plan_arena(const Program& program, const Timeline& timeline, const Sizes& sizes);

}  // namespace ferrule::runtime
