#include "cpu/panel.hpp"

#include <algorithm>

#include "cpu/schedules.hpp"

namespace ferrule::cpu {
namespace {

constexpr int depth_unroll = 4;

}  // namespace

TileShape tile_for(Int columns, const Target& target) {
  const std::vector<TileShape> shapes = target.registers >= 32 ? std::vector<TileShape>{{8, 3}, {6, 4}, {12, 2}, {12, 1}}
                                                               : std::vector<TileShape>{{6, 2}, {4, 3}, {8, 1}};
  const auto cost = [&](TileShape shape) {
    const Int width = Int{shape.vectors} * target.lanes;
    const Int padded = (columns + width - 1) / width * width;
    // A tile of one vector loads more than it multiplies, and a tall one runs out of registers for its pointers.
    return static_cast<double>(padded) * (shape.vectors == 1 ? 1.4 : shape.rows > 8 ? 1.05 : 1);
  };
  return *std::ranges::min_element(shapes, {}, cost);
}

Int panel_width(Int columns, const Target& target) { return Int{tile_for(columns, target).vectors} * target.lanes; }

PanelProduct::PanelProduct(Function& f, const Target& target, Expr columns, DType weights)
    : shape(tile_for(static_cast<Int>(sym::estimate(columns)), target)),
      width(shape.vectors * target.lanes),
      f_(f),
      lanes_(target.lanes),
      weights_(weights) {}

void PanelProduct::prefetch_during(const Operand& next, const Operand& bytes, const Operand& rows, const Operand& depth) {
  const Operand tiles = f_.binary("udiv", f_.add(rows, shape.rows - 1), shape.rows);
  const Operand rounds = f_.max(f_.mul(tiles, f_.binary("udiv", depth, depth_unroll)), 1);
  prefetch_step_ = f_.binary("udiv", f_.add(bytes, f_.sub(rounds, 1)), rounds);
  prefetched_ = f_.variable(next);
}

void PanelProduct::accumulate(Tile& tile, const Operands& starts, const Operand& panel, const Operand& count, Expr extent) {
  const Type stored = memory_type(weights_);
  const auto step = [&](const Operand& base, int offset) {
    const Operand panel_row = f_.address(panel, stored, f_.mul(base, width));
    tile.accumulate([&](int row) { return f_.load(f32, f_.address(f_.address(starts[row], f32, base), f32, offset)); },
                    [&](int column) {
                      const Operand from = f_.address(panel_row, stored, offset * width + column * lanes_);
                      return from_memory(f_, f_.load(stored.times(lanes_), from), weights_);
                    });
  };
  unrolled_loop(f_, count, extent.constant(), depth_unroll, step, [&] {
    if (!prefetched_) return;
    // With few rows a step is longer than a cache line. The hardware fetches what these leave out.
    const Operand next = f_.get(*prefetched_);
    for (int line = 0; line < lanes_ / 8 * 2; ++line) f_.prefetch(f_.address(next, i8, line * 64));
    f_.set(*prefetched_, f_.address(next, i8, prefetch_step_));
  });
}

void PanelProduct::for_each_tile(const Operand& first, const Operand& limit, Expr all_rows,
                                 const std::function<void(Tile&, const Operands&)>& fill,
                                 const std::function<void(const Operand&, const Operand&)>& finish) {
  // Tallest first. A tile needs several rows to keep the multipliers busy, so a short end is not split further.
  std::vector<int> heights{shape.rows, shape.rows * 2 / 3, 1};
  const auto left_over = sym::mod(all_rows, shape.rows).constant();
  if (left_over) heights = {shape.rows, static_cast<int>(*left_over)};
  if (all_rows.range().high < shape.rows) heights = {static_cast<int>(all_rows.range().high)};
  if (heights.back() == 0 || all_rows.divisor() >= 64 * shape.rows) heights = {shape.rows};

  f_.loop(first, limit, shape.rows, [&](const Operand& row) {
    const Operand left = f_.sub(limit, row);
    const auto multiply = [&](int height, bool is_full) {
      Tile tile(f_, height, shape.vectors, lanes_);
      Operands rows;
      for (int i = 0; i < height; ++i) rows.push_back(f_.add(row, i == 0 || is_full ? i : f_.min(i, f_.sub(left, 1))));
      fill(tile, rows);
    };
    const auto from_height = [&](std::size_t i, const auto& next) -> void {
      if (i + 1 == heights.size()) return multiply(heights[i], left_over == 0);
      f_.when(f_.less(heights[i + 1], left), [&] { multiply(heights[i], left_over.has_value()); }, [&] { next(i + 1, next); });
    };
    from_height(0, from_height);
    finish(row, f_.min(left, shape.rows));
  });
}

}  // namespace ferrule::cpu
