// Matrix products and convolutions.
//
// The right operand is packed in panels as wide as a register tile. A task multiplies a block of rows, which stays in
// the second-level cache, by one panel, which is read front to back. The left operand is never packed: each row of a
// tile has a pointer, and a convolution's padding points at zeros. While one panel is in use the next is prefetched,
// since weights come from memory. A finished tile goes through the stack to the epilogue.
#include <algorithm>

#include "cpu/schedules.hpp"
#include "cpu/tile.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel;

constexpr int depth_unroll = 4;
// A block of the left operand this large fits the second-level cache of any recent core, beside a panel.
constexpr Int block_bytes = 192 << 10;
// With fewer rows in a block, fetching a panel for it would take longer than using it.
constexpr Int min_block_rows = 192;
constexpr Int max_block_rows = 384;

struct TileShape {
  int rows;
  int vectors;
};

/// The sums fill the registers, but for one row of the panel and one broadcast scalar.
TileShape tile_for(Int columns, const Target& target) {
  const std::vector<TileShape> shapes = target.registers >= 32
                                            ? std::vector<TileShape>{{8, 3}, {6, 4}, {12, 2}, {12, 1}}
                                            : std::vector<TileShape>{{6, 2}, {4, 3}, {8, 1}};
  const auto cost = [&](TileShape shape) {
    const Int width = Int{shape.vectors} * target.lanes;
    const Int padded = (columns + width - 1) / width * width;
    // A tile of one vector loads more than it multiplies.
    return static_cast<double>(padded) * (shape.vectors == 1 ? 1.4 : 1 + 0.02 * static_cast<double>(shape.rows > 8));
  };
  return *std::ranges::min_element(shapes, {}, cost);
}

class ContractSchedule {
 public:
  ContractSchedule(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        lanes_(target.lanes),
        shape_(tile_for(static_cast<Int>(sym::estimate(kernel.extents[2])), target)),
        width_(shape_.vectors * lanes_),
        epilogue_lanes_(shape_.vectors % 2 == 0 ? 2 * lanes_ : lanes_),
        panels_(lir::vectorize(kernel, 2, width_)),
        epilogue_(lir::vectorize(kernel, 2, epilogue_lanes_)),
        depth_(sym::product(std::span(kernel.extents).subspan(3))),
        weights_(kernel.buffers[kernel.streams[1].buffer]) {}

  Schedule build() {
    const Expr rows = kernel_.extents[1];
    const auto row_bytes = static_cast<Int>(sym::estimate(kernel_.extents.back())) * 4;
    const Int most_rows = std::clamp(block_bytes / std::max<Int>(row_bytes, 1), min_block_rows, max_block_rows);
    const Expr tiles = sym::ceil_div(rows, shape_.rows);
    const Expr blocks = sym::ceil_div(tiles, (most_rows + shape_.rows - 1) / shape_.rows);
    const Exprs task_extents{kernel_.extents[0], blocks, panels_.kernel.extents[2]};
    sums_ = f_.stack(Int{shape_.rows} * width_ * 4);

    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter emitter(f_, panels_, width_);
      const Operands position = split_task(f_, emitter, task, task_extents);
      const auto first_row_of = [&](const Operand& block) {
        return f_.mul(f_.binary("udiv", f_.mul(block, emitter.index(tiles)), emitter.index(blocks)), shape_.rows);
      };
      const Operand first = first_row_of(position[1]);
      const Operand limit = f_.min(first_row_of(f_.add(position[1], 1)), emitter.index(rows));
      multiply_block(emitter.with(kernel_.coordinate(0), position[0]).with(panels_.group, position[2]), position, first,
                     limit);
    });
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task = (sym::min(rows, most_rows) + 4) * (depth_ + 8) * shape_.vectors};
  }

 private:
  void multiply_block(BodyEmitter emitter, const Operands& position, const Operand& first, const Operand& limit) {
    const Operand panel = at_depth_zero(emitter, 3).address(panels_.kernel.streams[1]);
    const Operand panel_bytes = emitter.index(depth_ * (width_ * static_cast<Int>(size_of(weights_))));
    // The prefetches are spread evenly over the block's tiles.
    const Operand tiles = f_.binary("udiv", f_.add(f_.sub(limit, first), shape_.rows - 1), shape_.rows);
    const Operand rounds = f_.max(f_.mul(tiles, emitter.index(sym::floor_div(depth_, depth_unroll))), 1);
    prefetch_step_ = f_.add(f_.binary("udiv", panel_bytes, rounds), 1);
    prefetched_ = f_.variable(f_.address(panel, i8, panel_bytes));

    f_.loop(first, limit, shape_.rows, [&](const Operand& row) {
      const Operand left = f_.sub(limit, row);
      multiply_rows(emitter, row, left, heights());
      finish_rows(position, row, f_.min(left, shape_.rows));
    });
  }

  BodyEmitter at_depth_zero(const BodyEmitter& emitter, int axis) const {
    return axis == kernel_.axes() ? emitter : at_depth_zero(emitter.with(kernel_.coordinate(axis), 0), axis + 1);
  }

  /// The tile heights worth generating, tallest first. Spare rows of a tile repeat the last real one.
  std::vector<int> heights() const {
    const Expr rows = kernel_.extents[1];
    if (const auto known = rows.constant(); known && *known <= shape_.rows) return {static_cast<int>(*known)};
    if (rows.divisor() % shape_.rows == 0 || sym::estimate(rows) > 32 * 64) return {shape_.rows};
    return {shape_.rows, shape_.rows / 2, 1};
  }

  void multiply_rows(const BodyEmitter& emitter, const Operand& row, const Operand& left, std::vector<int> heights) {
    const int height = heights.front();
    const auto multiply = [&] {
      Tile tile(f_, height, shape_.vectors, lanes_);
      Operands rows;
      for (int i = 0; i < height; ++i) rows.push_back(f_.add(row, i == 0 ? 0 : f_.min(i, f_.sub(left, 1))));
      over_depth(tile, emitter, rows, 3);
      tile.store(sums_);
    };
    heights.erase(heights.begin());
    if (heights.empty()) return multiply();
    f_.when(f_.less(heights.front(), left), multiply, [&] { multiply_rows(emitter, row, left, heights); });
  }

  void over_depth(Tile& tile, BodyEmitter emitter, const Operands& rows, int axis) {
    const Expr extent = kernel_.extents[axis];
    const Operand count = emitter.index(extent);
    if (axis + 1 < kernel_.axes()) {
      return f_.loop(0, count, 1, [&](const Operand& tap) {
        over_depth(tile, emitter.with(kernel_.coordinate(axis), tap), rows, axis + 1);
      });
    }
    BodyEmitter start = at_depth_zero(emitter, axis);
    const lir::Access& lhs = panels_.kernel.streams[0];
    Operands starts;
    for (const Operand& row : rows) {
      BodyEmitter at_row = start.with(kernel_.coordinate(1), row);
      const auto exists = at_row.passes(lhs.guards);
      starts.push_back(exists ? f_.select(*exists, at_row.address(lhs), f_.zeros(extent.constant().value() * 4))
                              : at_row.address(lhs));
    }
    const Operand panel = start.address(panels_.kernel.streams[1]);
    const Type stored = memory_type(weights_);
    const auto step = [&](const Operand& base, int offset) {
      const Operand panel_row = f_.address(panel, stored, f_.mul(base, width_));
      tile.accumulate(
          [&](int row) { return f_.load(f32, f_.address(f_.address(starts[row], f32, base), f32, offset)); },
          [&](int column) {
            const Operand from = f_.address(panel_row, stored, offset * width_ + column * lanes_);
            return from_memory(f_, f_.load(stored.times(lanes_), from), weights_);
          });
    };
    unrolled_loop(f_, count, extent.constant(), depth_unroll, step, [&] {
      const Operand next = f_.get(prefetched_);
      f_.prefetch(next);
      f_.set(prefetched_, f_.address(next, i8, prefetch_step_));
    });
  }

  void finish_rows(const Operands& position, const Operand& first_row, const Operand& count) {
    const int product = kernel_.find(lir::Instruction::Kind::product);
BodyEmitter emitter = BodyEmitter(f_, epilogue_, epilogue_lanes_).with(kernel_.coordinate(0), position[0]);
    const int groups = width_ / epilogue_lanes_;
    const Operand first = f_.mul(position[2], groups);
    Operand limit = f_.add(first, groups);
    if (kernel_.extents[2].divisor() % width_ != 0) limit = f_.min(limit, emitter.index(epilogue_.kernel.extents[2]));
    for_each_group(f_, emitter, epilogue_.group, kernel_.extents[2], epilogue_lanes_, first, limit,
                   [&](BodyEmitter& group, const Operand& number) {
                     const Operand column = f_.address(sums_, f32, f_.mul(f_.sub(number, first), epilogue_lanes_));
                     f_.loop(0, count, 1, [&](const Operand& row) {
                       BodyEmitter element = group.with(kernel_.coordinate(1), f_.add(first_row, row));
                       element.set(product,
                                   f_.load(f32.times(epilogue_lanes_), f_.address(column, f32, f_.mul(row, width_))));
                       element.store();
                     });
                   });
  }

  const Kernel& kernel_;
  const int lanes_;
  const TileShape shape_;
  const int width_;
  const int epilogue_lanes_;
  const lir::Vectorized panels_;
  const lir::Vectorized epilogue_;
  const Expr depth_;
  const DType weights_;
  Function f_;
  Operand sums_;
  Operand prefetch_step_;
  Variable prefetched_;
};

}  // namespace

Int panel_width(Int columns, const Target& target) { return Int{tile_for(columns, target).vectors} * target.lanes; }

Schedule schedule_contract(const Kernel& kernel, const Target& target) {
  return ContractSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
