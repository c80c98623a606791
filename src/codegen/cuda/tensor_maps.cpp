#include "codegen/cuda/tensor_maps.hpp"

#include <algorithm>

#include "runtime/devices/cuda/code.hpp"

namespace ferrule::cuda {
namespace {

constexpr Int alignment = 16;

TensorMap::Dimension along_a_line(const StridedMatrix& matrix) {
  return {matrix.line_length, matrix.element_bytes, stage_row_bytes / static_cast<int>(matrix.element_bytes)};
}

}  // namespace

bool is_known_at_launch(Expr e) {
  return std::ranges::all_of(e.leaves(), [](const sym::Atom* leaf) { return leaf->kind == sym::Atom::Kind::symbol; });
}

std::optional<StridedMatrix> as_strided(const lir::Kernel& kernel, const lir::Access& access, const Axis& along,
                                        const Axis& across) {
  const auto element_bytes = static_cast<Int>(size_of(kernel.buffers[access.buffer]));
  if (!access.guards.empty() || along.coordinate == 0 || across.coordinate == 0 ||
      sym::stride_along(access.offset, along.coordinate) != 1)
    return std::nullopt;
  const auto stride = sym::stride_along(access.offset, across.coordinate);
  if (!stride || *stride == 0 || !is_known_at_launch(*stride) || !sym::known_nonnegative(*stride)) return std::nullopt;
  const Expr start = access.offset - along.coordinate - *stride * across.coordinate;
  const auto is_aligned = [&](Expr elements) { return elements.divisor() % (alignment / element_bytes) == 0; };
  if (!is_aligned(start) || !is_aligned(*stride)) return std::nullopt;
  return StridedMatrix{access.buffer, element_bytes, start, along.extent, across.extent, *stride};
}

TensorMap strided_map(const StridedMatrix& matrix, int box_lines) {
  // A coordinate is a signed word.
  constexpr Int low_part = Int{1} << 30;
  constexpr Int high_part = 64;
  return {matrix.buffer,
          0,
          {along_a_line(matrix),
           {matrix.lines, matrix.stride * matrix.element_bytes, box_lines},
           {low_part, alignment},
           {high_part, alignment * low_part},
           {1, alignment}}};
}

std::optional<TensorMap> interleaved_map(const StridedMatrix& matrix, int box_lines) {
  if (!is_known_at_launch(matrix.start) || matrix.lines.divisor() % 32 != 0) return std::nullopt;
  const Expr line_bytes = matrix.stride * matrix.element_bytes;
  return TensorMap{matrix.buffer,
                   matrix.start * matrix.element_bytes,
                   {along_a_line(matrix),
                    {2, line_bytes, 2},
                    {4, 8 * line_bytes, 4},
                    {4, 2 * line_bytes, 4},
                    {sym::floor_div(matrix.lines, 32), 32 * line_bytes, box_lines / 32}}};
}

}  // namespace ferrule::cuda
