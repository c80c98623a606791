// Matrix products and convolutions.
//
// The right operand is packed in panels as wide as a register tile. A task multiplies a block of rows, which stays in
// the second-level cache, by one panel, which is read front to back while the next is prefetched. Where all the panels
// fit in that cache, it is the rows that come from afar: a task then takes a few of them across every panel.
//
// The left operand is never packed: each row of a tile has a pointer, and a convolution's padding points at zeros. A
// finished tile goes through the stack to the epilogue.
#include <algorithm>

#include "cpu/panel.hpp"
#include "cpu/schedules.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel;

// This much of either operand stays in the second-level cache of any recent core, beside the other.
constexpr Int cached_bytes = 192 << 10;
// With fewer rows in a block, fetching a panel for it would take longer than using it.
constexpr Int min_block_rows = 192;
constexpr Int max_block_rows = 384;
// Few enough that their operands and results stay in the first-level cache.
constexpr Int sweeping_rows = 24;

class ContractSchedule {
 public:
  ContractSchedule(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        weights_(kernel.buffers[kernel.streams[1].buffer]),
        product_(f_, target, kernel.extents[2], weights_),
        epilogue_lanes_(product_.shape.vectors % 2 == 0 ? 2 * target.lanes : target.lanes),
        panels_(lir::vectorize(kernel, 2, product_.width)),
        epilogue_(lir::vectorize(kernel, 2, epilogue_lanes_)),
        depth_(sym::product(std::span(kernel.extents).subspan(3))),
        panel_bytes_(depth_ * (product_.width * static_cast<Int>(size_of(weights_)))) {}

  Schedule build() {
    const Expr rows = kernel_.extents[1];
    const Expr panels = panels_.kernel.extents[2];
    const int tile_rows = product_.shape.rows;
    const bool sweeps_panels = (panel_bytes_ * panels).range().high <= cached_bytes;
    const auto row_bytes = static_cast<Int>(sym::estimate(kernel_.extents.back())) * 4;
    const Int most_rows =
        sweeps_panels ? sweeping_rows : std::clamp(cached_bytes / std::max<Int>(row_bytes, 1), min_block_rows, max_block_rows);
    const Expr tiles = sym::ceil_div(rows, tile_rows);
    const Expr blocks = sym::ceil_div(tiles, (most_rows + tile_rows - 1) / tile_rows);
    const Exprs task_extents{kernel_.extents[0], blocks, sweeps_panels ? 1 : panels};
    sums_ = f_.stack(Int{tile_rows} * product_.width * 4);

    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter emitter(f_, panels_, product_.width);
      const Operands position = split_task(f_, emitter, task, task_extents);
      const auto first_row_of = [&](const Operand& block) {
        return f_.mul(f_.binary("udiv", f_.mul(block, emitter.index(tiles)), emitter.index(blocks)), tile_rows);
      };
      const Operand first = first_row_of(position[1]);
      const Operand limit = f_.min(first_row_of(f_.add(position[1], 1)), emitter.index(rows));
      const auto multiply = [&](const Operand& panel) { multiply_block(position[0], first, limit, panel, !sweeps_panels); };
      sweeps_panels ? f_.loop(0, emitter.index(panels), 1, multiply) : multiply(position[2]);
    });
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task = (sym::min(rows, most_rows) + 4) * (depth_ + 8) * product_.shape.vectors * (sweeps_panels ? panels : 1)};
  }

 private:
  void multiply_block(const Operand& batch, const Operand& first, const Operand& limit, const Operand& panel, bool prefetches) {
    BodyEmitter emitter = BodyEmitter(f_, panels_, product_.width).with(kernel_.coordinate(0), batch).with(panels_.group, panel);
    if (prefetches) {
      const Operand bytes = emitter.index(panel_bytes_);
      const Operand next = f_.address(at_depth_zero(emitter, 3).address(panels_.kernel.streams[1]), i8, bytes);
      product_.prefetch_during(next, bytes, f_.sub(limit, first), emitter.index(depth_));
    }
    const auto fill = [&](Tile& tile, const Operands& rows) {
      for (const Operand& row : rows) prefetch_epilogue(emitter.with(kernel_.coordinate(1), row));
      over_depth(tile, emitter, rows, 3);
      tile.store(sums_);
    };
    product_.for_each_tile(first, limit, kernel_.extents[1], fill,
                           [&](const Operand& row, const Operand& count) { finish_rows(batch, panel, row, count); });
  }

  /// A tile's rows are far apart in the result and in a residual, so the hardware does not foresee them.
  void prefetch_epilogue(BodyEmitter at_row) {
    if (kernel_.has(lir::Instruction::Kind::check)) return;
    for (const lir::Access& access : accesses_of(panels_.kernel)) {
      if (panels_.stride_of(access.offset) != 1 || !access.offset.depends_on(kernel_.coordinate(1))) continue;
      const Operand start = at_row.address(access);
      const Int bytes = product_.width * static_cast<Int>(size_of(kernel_.buffers[access.buffer]));
      for (Int line = 0; line < bytes; line += 64) f_.prefetch(f_.address(start, i8, line));
    }
  }

  BodyEmitter at_depth_zero(const BodyEmitter& emitter, int axis) const {
    return axis == kernel_.axes() ? emitter : at_depth_zero(emitter.with(kernel_.coordinate(axis), 0), axis + 1);
  }

  void over_depth(Tile& tile, BodyEmitter emitter, const Operands& rows, int axis) {
    const Expr extent = kernel_.extents[axis];
    const Operand count = emitter.index(extent);
    if (axis + 1 < kernel_.axes()) {
      return f_.loop(0, count, 1, [&](const Operand& tap) { over_depth(tile, emitter.with(kernel_.coordinate(axis), tap), rows, axis + 1); });
    }
    BodyEmitter start = at_depth_zero(emitter, axis);
    Operands starts;
    for (const Operand& row : rows) starts.push_back(start.with(kernel_.coordinate(1), row).address_or_zeros(panels_.kernel.streams[0], extent));
    product_.accumulate(tile, starts, start.address(panels_.kernel.streams[1]), count, extent);
  }

  void finish_rows(const Operand& batch, const Operand& panel, const Operand& first_row, const Operand& count) {
    const BodyEmitter emitter = BodyEmitter(f_, epilogue_, epilogue_lanes_).with(kernel_.coordinate(0), batch);
    for_each_group_in_panel(f_, emitter, epilogue_.group, kernel_.extents[2], epilogue_lanes_, panel, product_.width, [&](BodyEmitter& group, const Operand& column) {
      f_.loop(0, count, 1, [&](const Operand& row) {
        BodyEmitter element = group.with(kernel_.coordinate(1), f_.add(first_row, row));
        const Operand sums = f_.address(sums_, f32, f_.add(f_.mul(row, product_.width), column));
        element.set(kernel_.find(lir::Instruction::Kind::product), f_.load(f32.times(epilogue_lanes_), sums));
        element.store();
      });
    });
  }

  const Kernel& kernel_;
  const DType weights_;
  Function f_;
  PanelProduct product_;
  const int epilogue_lanes_;
  const lir::Vectorized panels_;
  const lir::Vectorized epilogue_;
  const Expr depth_;
  const Expr panel_bytes_;
  Operand sums_;
};

}  // namespace

void for_each_group_in_panel(Function& f, BodyEmitter outside, Expr group, Expr columns, int lanes, const Operand& panel, int width,
                             const std::function<void(BodyEmitter&, const Operand&)>& body) {
  const Operand first = f.mul(panel, width / lanes);
  Operand limit = f.add(first, width / lanes);
  if (columns.divisor() % width != 0) limit = f.min(limit, outside.index(sym::ceil_div(columns, lanes)));
  for_each_group(f, outside, group, columns, lanes, first, limit,
                 [&](BodyEmitter& inside, const Operand& number) { body(inside, f.mul(f.sub(number, first), lanes)); });
}

Schedule schedule_contract(const Kernel& kernel, const Target& target) { return ContractSchedule(kernel, target).build(); }

}  // namespace ferrule::cpu
