// Finds the loops that are recurrent layers, and makes one kernel of all their steps.
//
// Such a loop carries matrices of one shape. Its body has one product, of a carried value and constant weights, and is
// otherwise elementwise in slices of that product, in the carried values, and in rows that the iteration picks.
#pragma once

#include "kernel/task.hpp"
#include "passes/traits.hpp"

namespace ferrule::lir {

/// The program's buffers that a loop works on.
struct LoopBuffers {
  const std::vector<Buffer>& all;
  std::vector<int> inputs;  ///< For each input of the body. A carried value is updated in place.
  std::vector<int> stacks;  ///< For each collected value. Negative where nothing uses it.
  std::function<int(ir::Value constant, DType storage)> add_constant;
  std::function<int(const ir::Type& type)> add_temporary;
};

/// The launches that do the loop's work. None if it is no recurrent layer, or the back end cannot run it as one.
std::vector<Task> as_recurrence(const ir::Node& loop, const passes::Traits& traits, const LoopBuffers& buffers);

}  // namespace ferrule::lir
