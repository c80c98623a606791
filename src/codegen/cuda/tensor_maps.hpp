// Finds the operands that TMA can load, and describes them to it.
#pragma once

#include "kernel/kernel.hpp"
#include "runtime/devices/cuda/tensor_map.hpp"

namespace ferrule::cuda {

/// Contiguous lines at equal distances. Distances are in elements.
struct StridedMatrix {
  int buffer;
  Int element_bytes;
  Expr start;  ///< It may depend on the coordinates of other axes, in any way.
  Expr line_length;
  Expr lines;
  Expr stride;
};

/// An axis, as the offset of an access has it.
struct Axis {
  Expr coordinate;
  Expr extent;
};

/// As all that a tensor map holds must be.
bool is_known_at_launch(Expr e);

std::optional<StridedMatrix> as_strided(const lir::Kernel& kernel, const lir::Access& access, const Axis& along,
                                        const Axis& across);

/// Its dimensions are the elements of a line, the lines, and two that together count 16 bytes from the buffer's start.
/// So the kernel can begin a matrix anywhere, and batches, heads and experts need no dimensions of their own.
TensorMap strided_map(const StridedMatrix& matrix, int box_lines);

/// Spends its dimensions on reordering each 32 lines as `interleaved_column` in fragments.cuh does. So there is none
/// unless there is just one matrix, whose lines are a multiple of 32.
std::optional<TensorMap> interleaved_map(const StridedMatrix& matrix, int box_lines);

}  // namespace ferrule::cuda
