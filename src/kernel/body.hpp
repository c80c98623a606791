// Turns one group into a kernel, by pulling each value at the position where it is needed.
#pragma once

#include "kernel/task.hpp"

namespace ferrule::lir {

/// Where a stored value is.
struct Place {
  int buffer;
  int innermost;
};

struct Memory {
  const std::vector<bool>& is_stored;  ///< For each node.
  const std::vector<Buffer>& buffers;
  std::function<Place(ir::Value)> place_of;  ///< It may add to those.
};

Task build_kernel(const Group& group, const Place& target, const Memory& memory);

/// Joins neighbouring axes that the body only ever walks together.
void merge_axes(Kernel& kernel);

}  // namespace ferrule::lir
