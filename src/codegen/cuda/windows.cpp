#include "codegen/cuda/windows.hpp"

#include <algorithm>

#include "graph/graph.hpp"
#include "runtime/devices/cuda/code.hpp"

namespace ferrule::cuda {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

// What the fields of a tensor map hold.
constexpr Int max_reach = 127;
constexpr Int max_stride = 8;

/// From the two guards that a padded axis has, `read` and `size - 1 - read`, where `read` is
/// position * stride + tap * dilation - padding. What this finds is only a guess until it has been checked.
std::optional<Windows::Axis> guess_axis(const Kernel& kernel, int tap_axis) {
  const lir::Access& lhs = kernel.as<Product>().lhs;
  const Expr tap = kernel.coordinate(tap_axis);
  Exprs guards = lhs.guards;
  std::erase_if(guards, [&](Expr guard) { return !guard.depends_on(tap); });
  if (guards.size() != 2 || !kernel.extents[tap_axis].constant()) return std::nullopt;
  const Expr read = guards[0];
  const Int dilation = sym::stride_along(read, tap).value_or(0).constant().value_or(0);
  const auto first = sym::substitute(read, sym::at(Exprs(kernel.axes(), 0))).constant();
  const auto distance = sym::stride_along(lhs.offset, tap);
  if (dilation < 1 || !first || !distance) return std::nullopt;
  const Expr moved = read - tap * dilation - *first;
  const Int stride = moved.terms().size() == 1 ? moved.terms().front().coefficient : 0;
  const Int taps = *kernel.extents[tap_axis].constant();
  const Int reach = (taps - 1) * dilation;
  if (stride < 1 || stride > max_stride || *first > 0 || -*first >= max_reach || reach > max_reach) return std::nullopt;
  // The padding at the end is taken to be the same as at the start.
  const Int upper = -*first - reach;
  const Expr size = guards[0] + guards[1] + 1;
  return Windows::Axis{size,
                       sym::floor_div(size - 1 + upper - *first + stride, stride),
                       sym::floor_div(*distance, dilation),
                       taps,
                       static_cast<int>(dilation),
                       {static_cast<int>(*first), static_cast<int>(upper), static_cast<int>(stride)}};
}

bool describes(const Windows& windows, const Kernel& kernel, int spatial_axes) {
  const auto& [across, down] = windows.axes;
  const ir::Shape rows{windows.images, down.positions, across.positions};
  if (sym::product(rows) != kernel.extents[row_axis]) return false;
  const Exprs row = ir::unflatten(kernel.coordinate(row_axis), rows);
  Expr offset = row[0] * down.size * down.pixel_distance + kernel.coordinate(kernel.axes() - 1);
  Exprs guards;
  for (int i = spatial_axes - 1; i >= 0; --i) {
    const Windows::Axis& axis = windows.axes.at(i);
    const Expr read =
        row[2 - i] * axis.slide.stride + kernel.coordinate(kernel.axes() - 2 - i) * axis.dilation + axis.slide.lower;
    offset += read * axis.pixel_distance;
    guards.insert(guards.end(), {read, axis.size - 1 - read});
  }
  const lir::Access& lhs = kernel.as<Product>().lhs;
  return guards == lhs.guards && sym::recombine(offset) == sym::recombine(lhs.offset);
}

}  // namespace

std::optional<Windows> as_windows(const Kernel& kernel) {
  const auto& product = kernel.as<Product>();
  const int spatial_axes = kernel.axes() - depth_axis - 1;
  const auto element_bytes = static_cast<Int>(size_of(product.element));
  const Int channels = kernel.extents.back().constant().value_or(0);
  if (spatial_axes < 1 || spatial_axes > 2 || product.lhs_depth_is_outer || channels == 0 ||
      channels * element_bytes % stage_row_bytes != 0)
    return std::nullopt;
  Windows windows{product.lhs.buffer, element_bytes, channels};
  auto& [across, down] = windows.axes;
  for (int i = 0; i < spatial_axes; ++i) {
    const auto axis = guess_axis(kernel, kernel.axes() - 2 - i);
    if (!axis || axis->pixel_distance.divisor() * element_bytes % 16 != 0 ||
        !sym::known_nonnegative(axis->pixel_distance) || axis->pixel_distance == 0)
      return std::nullopt;
    windows.axes.at(i) = *axis;
  }
  if (spatial_axes == 1) down.pixel_distance = across.size * across.pixel_distance;
  windows.images = sym::floor_div(kernel.extents[row_axis], across.positions * down.positions);
  return describes(windows, kernel, spatial_axes) ? std::optional(windows) : std::nullopt;
}

TensorMap window_map(const Windows& windows, int box_rows) {
  const auto& [across, down] = windows.axes;
  const Int bytes = windows.element_bytes;
  return {windows.buffer,
          0,
          {{windows.channels, bytes, stage_row_bytes / static_cast<int>(bytes)},
           {across.size, across.pixel_distance * bytes, box_rows},
           {down.size, down.pixel_distance * bytes},
           {windows.images, down.size * down.pixel_distance * bytes}},
          {across.slide, down.slide}};
}

void print_windows(Code& code, const Kernel& kernel, const Windows& windows) {
  const auto& [across, down] = windows.axes;
  const lir::Vectorized body = lir::vectorize(kernel, std::nullopt, 1);
  BodyPrinter printer = BodyPrinter(code, body, 1).with(kernel.coordinate(row_axis), "row", true);
  const Exprs row = ir::unflatten(kernel.coordinate(row_axis), {{windows.images, down.positions, across.positions}});
  code.line("DEVICE int3 window_of(int row) const {{ return {{int({}), int({}), int({})}}; }}",
            printer.index(row[2] * across.slide.stride + across.slide.lower),
            printer.index(row[1] * down.slide.stride + down.slide.lower), printer.index(row[0]));
  code.line("static DEVICE uint3 tap_of(u32 k) {{ return {{k / {0} % {1} * {2}, k / {0} / {1} * {3}, k % {0}}}; }}",
            windows.channels, across.taps, across.dilation, down.dilation);
}

}  // namespace ferrule::cuda
