// Hopper's matrix instruction names every one of its sums, so its text depends on the tile.
#pragma once

#include "codegen/cuda/printer.hpp"

namespace ferrule::cuda {

struct Wgmma {
  DType element;
  int columns = 0;
  // Only 16-bit types can have these.
  bool lhs_depth_is_outer = false;
  bool rhs_depth_is_outer = false;
  bool lhs_is_in_registers = false;
};

/// Prints a function `name(sums, lhs, rhs, adds)`. Unless it adds, it overwrites the sums.
void print_wgmma(Code& code, std::string_view name, const Wgmma& wgmma);

}  // namespace ferrule::cuda
