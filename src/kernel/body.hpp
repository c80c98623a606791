// Turns one group into a kernel, by pulling each value at the position where it is needed.
#pragma once

#include "kernel/fusion.hpp"
#include "kernel/kernel.hpp"

namespace ferrule::lir {

/// Where a stored value is.
struct Place {
  int buffer;
  DType dtype;
  int innermost;
};

/// A kernel that still uses the model's symbols, and the program's buffers that its own stand for.
struct Launch {
  Kernel kernel;
  std::vector<int> buffers;
  std::vector<std::string> sources;
  std::vector<std::string> sites;
  const Group* group = nullptr;         ///< Null for the copy of a state.
  std::map<std::string, Expr> offsets;  ///< The value of each symbol that `share_offsets` made up.

  int written() const { return buffers[kernel.store.access.buffer]; }
};

Launch build_kernel(const Group& group, const Place& target, const std::vector<bool>& is_stored,
                    const std::function<Place(ir::Value)>& place_of);

/// Joins neighbouring axes that the body only ever walks together.
void merge_axes(Kernel& kernel);

}  // namespace ferrule::lir
