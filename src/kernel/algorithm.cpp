#include "kernel/algorithm.hpp"

#include <algorithm>

namespace ferrule::lir {
namespace {

// Those of real and of interleaved complex numbers.
bool is_dense_along(const Kernel& kernel, const Access& access, int axis) {
  const auto stride = sym::stride_along(access.offset, kernel.coordinate(axis));
  return stride == 1 || stride == 2;
}

}  // namespace

FftShape::FftShape(const Kernel& kernel)
    : is_real(algorithm_operands(kernel).size() <= im),
      is_packed(is_real && row_length(kernel).constant().value_or(1) % 2 == 0),
      reads_across(std::ranges::any_of(loads_of(kernel.body),
                                       [&](const Access& load) {
                                         return is_dense_along(kernel, load, row_axis) &&
                                                load.offset.depends_on(kernel.coordinate(position_axis(kernel))) &&
                                                !is_dense_along(kernel, load, position_axis(kernel));
                                       })),
      length(row_length(kernel)),
      points(is_packed ? sym::floor_div(length, 2) : length),
      bins(algorithm_size(kernel, 0)),
      radices(ir::radices_of(points.constant().value_or(1)).value()) {}

}  // namespace ferrule::lir
