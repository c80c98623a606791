// Tiled products: what `tilings.cpp` needs to know to choose tilings, and the schedule for each.
#pragma once

#include "codegen/cuda/schedules.hpp"
#include "codegen/cuda/tensor_maps.hpp"

namespace ferrule::cuda {

inline Expr depth_of(const lir::Kernel& product) { return sym::product(product.inner_extents()); }
/// Those for f64 do not count.
bool uses_tensor_cores(DType element, const Target& target);

/// Those that TMA can load.
struct StridedOperands {
  std::optional<StridedMatrix> lhs;
  std::optional<StridedMatrix> rhs;
};
StridedOperands strided_operands(const lir::Kernel& product);

Schedule schedule_tiling(const lir::Kernel& product, const Target& target, const Tiling& tiling);

}  // namespace ferrule::cuda
