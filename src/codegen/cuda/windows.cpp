#include "codegen/cuda/windows.hpp"

#include <algorithm>

#include "codegen/cuda/tensor_maps.hpp"
#include "graph/graph.hpp"
#include "runtime/devices/cuda/code.hpp"

namespace ferrule::cuda {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

// What the fields of a tensor map hold.
constexpr Int max_reach = 127;
constexpr Int max_stride = 8;

/// What one axis of taps shows. It is only a guess until the whole has been checked.
struct Guess {
  Windows::Axis axis;
  Expr tap;
  Expr rows_apart = 1;  ///< Of two neighbouring positions.
};

/// A padded axis has the guard `read`, which is position * stride + tap * dilation - padding. If the windows pass its
/// end, it also has `size - 1 - read`.
std::optional<Guess> guess_axis(const Kernel& kernel, int tap_axis) {
  const lir::Access& lhs = kernel.as<Product>().lhs;
  Guess guess{.tap = kernel.coordinate(tap_axis)};
  Exprs guards = lhs.guards;
  std::erase_if(guards, [&](Expr guard) { return !guard.depends_on(guess.tap); });
  if (guards.empty() || !kernel.extents[tap_axis].constant()) return std::nullopt;
  const Int dilation = sym::stride_along(guards[0], guess.tap).value_or(0).constant().value_or(0);
  const Int lower = sym::substitute(guards[0], sym::at(Exprs(kernel.axes(), 0))).constant().value_or(1);
  const auto distance = sym::stride_along(lhs.offset, guess.tap);
  const Expr moved = guards[0] - guess.tap * dilation - lower;
  if (dilation < 1 || lower > 0 || !distance || moved.terms().size() != 1 || moved.terms()[0].factors.size() != 1)
    return std::nullopt;

  // The position is a digit of the row.
  const Int stride = moved.terms()[0].coefficient;
  const sym::Atom* digit = moved.terms()[0].factors[0];
  std::optional<Expr> count;
  if (digit->kind == sym::Atom::Kind::mod) {
    count = digit->operands[1];
    digit = digit->operands[0].atom();
  }
  if (digit && digit->kind == sym::Atom::Kind::floor_div) guess.rows_apart = digit->operands[1];
  const Expr positions = count.value_or(sym::floor_div(kernel.extents[row_axis], guess.rows_apart));

  const Int taps = *kernel.extents[tap_axis].constant();
  const Int reach = (taps - 1) * dilation;
  const Expr last_start = (positions - 1) * stride + lower;
  const Expr size = guards.size() > 1 ? guards[0] + guards[1] + 1 : last_start + reach + 1;
  // Where sizes are not fixed, the padding at the end is taken to be that at the start.
  const Int upper = (last_start - size + 1).constant().value_or(-lower - reach);
  if (stride < 1 || stride > max_stride || std::max({reach, -lower, upper, -upper}) > max_reach ||
      sym::floor_div(size - 1 + upper - lower + stride, stride) != positions)
    return std::nullopt;
  guess.axis = {size,
                positions,
                sym::floor_div(*distance, dilation),
                taps,
                static_cast<int>(dilation),
                {static_cast<int>(lower), static_cast<int>(upper), static_cast<int>(stride)}};
  return guess;
}

bool describes(const Windows& windows, const std::array<Expr, 2>& taps, const Kernel& kernel) {
  const auto& [across, down] = windows.axes;
  const ir::Shape rows{windows.images, down.positions, across.positions};
  const auto is_distance = [&](Expr e) {
    return e != 0 && sym::known_nonnegative(e) && is_known_at_launch(e) &&
           e.divisor() * windows.element_bytes % 16 == 0;
  };
  if (sym::product(rows) != kernel.extents[row_axis] || !is_distance(windows.image_distance)) return false;
  const lir::Access& lhs = kernel.as<Product>().lhs;
  const Exprs row = ir::unflatten(kernel.coordinate(row_axis), rows);
  Expr offset = row[0] * windows.image_distance + kernel.coordinate(kernel.axes() - 1);
  Exprs unexplained = lhs.guards;
  for (int i = 0; i < 2; ++i) {
    const Windows::Axis& axis = windows.axes.at(i);
    if (!is_distance(axis.pixel_distance) || !is_known_at_launch(axis.size)) return false;
    const Expr read = row[2 - i] * axis.slide.stride + taps.at(i) * axis.dilation + axis.slide.lower;
    offset += read * axis.pixel_distance;
    for (const Expr& guard : {read, axis.size - 1 - read}) {
      if (std::erase(unexplained, guard) == 0 && !sym::known_nonnegative(guard)) return false;
    }
  }
  return unexplained.empty() && sym::recombine(offset) == sym::recombine(lhs.offset);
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
  const auto distance_to = [&](Expr row) {
    Exprs position(kernel.axes(), 0);
    const Expr start = sym::substitute(product.lhs.offset, sym::at(position));
    position[row_axis] = row;
    return sym::substitute(product.lhs.offset, sym::at(position)) - start;
  };

  Windows windows{product.lhs.buffer, element_bytes, channels};
  auto& [across, down] = windows.axes;
  std::array<Expr, 2> taps;
  for (int i = 0; i < spatial_axes; ++i) {
    const auto guess = guess_axis(kernel, kernel.axes() - 2 - i);
    if (!guess) return std::nullopt;
    const bool is_column_of_taps = spatial_axes == 1 && guess->rows_apart != 1;
    if (is_column_of_taps) across = {guess->rows_apart, guess->rows_apart, distance_to(1)};
    windows.axes.at(is_column_of_taps ? 1 : i) = guess->axis;
    taps.at(is_column_of_taps ? 1 : i) = guess->tap;
  }
  if (taps[1] == 0) down.pixel_distance = across.pixel_distance;
  windows.images = sym::floor_div(kernel.extents[row_axis], across.positions * down.positions);
  // Sizes that are not fixed could be 0 for all that the simplifier knows, so the usual distance is tried too.
  for (const Expr& distance : {distance_to(across.positions * down.positions), down.size * down.pixel_distance,
                               across.size * across.pixel_distance}) {
    windows.image_distance = distance;
    if (describes(windows, taps, kernel)) return windows;
  }
  return std::nullopt;
}

TensorMap window_map(const Windows& windows, int box_rows) {
  const auto& [across, down] = windows.axes;
  const Int bytes = windows.element_bytes;
  return {windows.buffer,
          0,
          {{windows.channels, bytes, stage_row_bytes / static_cast<int>(bytes)},
           {across.size, across.pixel_distance * bytes, box_rows},
           {down.size, down.pixel_distance * bytes},
           {windows.images, windows.image_distance * bytes}},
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
