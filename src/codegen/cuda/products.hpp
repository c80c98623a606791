// Tiled products: what `tilings.cpp` needs to know to choose tilings, and the schedule for each.
#pragma once

#include <algorithm>

#include "codegen/cuda/schedules.hpp"
#include "codegen/cuda/tensor_maps.hpp"
#include "codegen/cuda/windows.hpp"
#include "codegen/gpu/depth.hpp"

namespace ferrule::cuda {

using gpu::depth_of;
inline bool has_fixed_sizes(const lir::Kernel& kernel) {
  return std::ranges::all_of(kernel.extents, [](Expr extent) { return extent.constant().has_value(); });
}
/// Those for f64 do not count.
bool uses_tensor_cores(DType element, const Target& target);

/// Those that TMA can load.
struct StridedOperands {
  std::optional<StridedMatrix> lhs;
  std::optional<StridedMatrix> rhs;
  std::optional<Windows> windows;  ///< In place of the left one.

  bool has_both() const { return (lhs || windows) && rhs; }
};
StridedOperands strided_operands(const lir::Kernel& product);

/// For the cost model.
int epilogue_cost_of(const lir::Kernel& product);
/// It then takes registers from the sums.
bool has_long_epilogue(const lir::Kernel& kernel);

Schedule schedule_tiling(const lir::Kernel& product, const Target& target, const Tiling& tiling);

}  // namespace ferrule::cuda
