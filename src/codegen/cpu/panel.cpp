#include "codegen/cpu/panel.hpp"

#include <algorithm>

#include "base/memory.hpp"
#include "codegen/cpu/matrix_unit.hpp"
#include "codegen/cpu/schedules.hpp"

namespace ferrule::cpu {
namespace {

constexpr int depth_unroll = 4;

/// The sums fill the registers, but for one row of the panel and one broadcast word.
TileShape tile_for(DType lhs, Int columns, const Target& target) {
  if (MatrixUnit::multiplies(lhs, target)) return {MatrixUnit::side, MatrixUnit::side / target.lanes};
  // Without a fused instruction, each product needs a register on its way to the sum.
  if (!is_float(lhs) && !target.has_byte_dot && target.registers < 32) return {4, 2};
  const std::vector<TileShape> shapes = target.registers >= 32
                                            ? std::vector<TileShape>{{8, 3}, {6, 4}, {12, 2}, {12, 1}}
                                            : std::vector<TileShape>{{6, 2}, {4, 3}, {8, 1}};
  const auto cost = [&](TileShape shape) {
    const Int width = Int{shape.vectors} * lanes_of(lhs, target);
    const Int padded = round_up<Int>(columns, width);
    // A tile of one vector loads more than it multiplies, and a tall one runs out of registers for its pointers.
    return static_cast<double>(padded) * (shape.vectors == 1 ? 1.4 : shape.rows > 8 ? 1.05 : 1);
  };
  return *std::ranges::min_element(shapes, {}, cost);
}

}  // namespace

passes::Panel panel_for(DType lhs, Int columns, const Target& target) {
  return {.width = Int{tile_for(lhs, columns, target).vectors} * target.lanes,
          .group = elements_per_word(lhs),
          .steps = MatrixUnit::multiplies(lhs, target) ? MatrixUnit::step : 1};
}

PanelProduct::PanelProduct(Function& f, Expr columns, DType lhs, DType weights)
    : shape(tile_for(lhs, static_cast<Int>(sym::estimate(columns)), f.target)),
      width(shape.vectors * lanes_of(lhs, f.target)),
      f_(f),
      lanes_(lanes_of(lhs, f.target)),
      lhs_(lhs),
      weights_(weights) {}

void PanelProduct::prefetch_during(const Operand& next, const Operand& bytes, const Operand& rows,
                                   const Operand& words) {
  const Operand tiles = f_.binary("udiv", f_.add(rows, shape.rows - 1), shape.rows);
  const Operand rounds = f_.max(f_.mul(tiles, f_.binary("udiv", words, depth_unroll)), 1);
  prefetch_step_ = f_.binary("udiv", f_.add(bytes, f_.sub(rounds, 1)), rounds);
  prefetched_ = f_.variable(next);
}

void PanelProduct::prefetch_runs(const Runs& runs) {
  runs_ = runs;
  runs_fetched_ = f_.variable(0);
}

void PanelProduct::prefetch_next_run(const Variable& fetched) {
  const Int parts = (runs_.bytes + runs_.bytes_at_once - 1) / runs_.bytes_at_once;
  const Operand number = f_.get(fetched);
  f_.when(f_.less(number, runs_.count * parts), [&] {
    const Operand run = f_.address(runs_.start, i8, f_.mul(f_.binary("udiv", number, parts), runs_.stride));
    const Operand part = f_.address(run, i8, f_.mul(f_.binary("urem", number, parts), runs_.bytes_at_once));
    for (Int line = 0; line < runs_.bytes_at_once; line += 64) f_.prefetch(f_.address(part, i8, line));
    f_.set(fetched, f_.add(number, 1));
  });
}

void PanelProduct::accumulate(Tile& tile, Operands starts, Operand panel, const Operand& count,
                              std::optional<Int> known_count) {
  for (Operand& start : starts) start = f_.opaque(start);
  panel = f_.opaque(panel);
  const Type word = word_type(lhs_);
  // Beside f32, weights may be narrower, and are widened as they are read.
  const Type stored = lhs_ == DType::f32 ? memory_type(weights_) : word;
  const auto step = [&](const Operand& base, int offset) {
    const Operand panel_row = f_.address(panel, stored, f_.mul(base, width));
    tile.accumulate(
        [&](int row) { return f_.load(word, f_.address(f_.address(starts[row], word, base), word, offset)); },
        [&](int column) {
          const Operand from = f_.address(panel_row, stored, offset * width + column * lanes_);
          const Operand loaded = f_.load(stored.times(lanes_), from);
          return lhs_ == DType::f32 ? from_memory(f_, loaded, weights_) : loaded;
        });
  };
  unrolled_loop(f_, count, known_count, depth_unroll, step, [&] {
    if (runs_fetched_) prefetch_next_run(*runs_fetched_);
    if (!prefetched_) return;
    // With few rows a step is longer than a cache line. The hardware fetches what these leave out.
    const Operand next = f_.get(*prefetched_);
    for (int line = 0; line < lanes_ / 4; ++line) f_.prefetch(f_.address(next, i8, line * 64));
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
      Tile tile(f_, lhs_, height, shape.vectors);
      Operands rows;
      for (int i = 0; i < height; ++i) rows.push_back(f_.add(row, i == 0 || is_full ? i : f_.min(i, f_.sub(left, 1))));
      fill(tile, rows);
    };
    const auto from_height = [&](std::size_t i, const auto& next) -> void {
      if (i + 1 == heights.size()) return multiply(heights[i], left_over == 0);
      f_.when(
          f_.less(heights[i + 1], left), [&] { multiply(heights[i], left_over.has_value()); },
          [&] { next(i + 1, next); });
    };
    from_height(0, from_height);
    finish(row, f_.min(left, shape.rows));
  });
}

}  // namespace ferrule::cpu
