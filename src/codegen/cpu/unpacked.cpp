// Products whose right operand has not been packed: one that changes from run to run, or one in f64.
//
// Packing it beforehand would write it to memory and read it back. Instead a task copies one piece of one panel to
// scratch memory, and multiplies a block of rows by that while it is in the nearest caches. Meanwhile the next piece is
// prefetched. A task has several panels, so that its piece of the left operand is fetched once for all of them.
#include <algorithm>

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/panel.hpp"
#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

// Each block of rows packs the whole right operand again.
constexpr Int block_rows = 264;
// The sums of a task stay in the second-level cache.
constexpr Int max_sum_bytes = 192 << 10;
constexpr Int column_major_piece_bytes = 1024;
// A longer depth moves its sums to totals in f64 after each such block.
constexpr Int block_terms = 4096;
constexpr Int prefetched_bytes = 256;

/// More rows of the right operand, at a stride of whole pages, would evict each other before they are copied. A product
/// of few rows waits for memory, and takes no more than the hardware follows at once.
Int row_major_piece(Expr rows) {
  if (rows.range().high <= 48) return 16;
  return rows.range().low <= 48 ? 64 : 128;
}

class UnpackedSchedule {
 public:
  UnpackedSchedule(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        element_(kernel.as<Product>().element),
        type_(register_type(element_)),
        lanes_(lanes_of(element_, target)),
        f_(target),
        product_(f_, kernel.extents[column_axis], element_, element_),
        is_column_major_(stride_of(column_axis) != 1 && stride_of(depth_axis) == 1),
        piece_(is_column_major_ ? column_major_piece_bytes / type_.bytes() : row_major_piece(kernel.extents[row_axis])),
        rhs_(lir::vectorize(loading(kernel, kernel.as<Product>().rhs, element_),
                            is_column_major_ ? depth_axis : column_axis, lanes_)),
        epilogue_(lir::vectorize(kernel, column_axis, lanes_)),
        most_rows_(std::min(kernel.extents[row_axis].range().high, block_rows) + product_.shape.rows),
        most_panels_(std::max<Int>(max_sum_bytes / (most_rows_ * product_.width * type_.bytes()), 1)) {}

  Schedule build() {
    const Expr rows = kernel_.extents[row_axis];
    const Expr tiles = sym::ceil_div(rows, product_.shape.rows);
    const Expr panels = sym::ceil_div(kernel_.extents[column_axis], product_.width);
    // Few panels leave threads idle, unless those share the rows.
    const Expr idle = sym::floor_div(thread_count(kernel_), sym::max(kernel_.extents[batch_axis] * panels, 1));
    const Expr blocks = sym::max(sym::ceil_div(tiles, block_rows / product_.shape.rows), sym::min(idle, tiles));
    const Expr wanted =
        sym::ceil_div((thread_count(kernel_) - 1) * 4, sym::max(kernel_.extents[batch_axis] * blocks, 1));
    const Expr strips = sym::max(sym::ceil_div(panels, most_panels_), sym::min(wanted, panels));
    const Exprs task_extents{kernel_.extents[batch_axis], blocks, strips};

    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter sizes(f_, epilogue_, lanes_);
      const Operands position = split_task(f_, sizes, task, task_extents);
      const auto share = [&](int axis, int later, Expr all) {
        return f_.binary("udiv", f_.mul(f_.add(position[axis], later), sizes.index(all)),
                         sizes.index(task_extents[axis]));
      };
      batch_ = position[batch_axis];
      first_row_ = f_.mul(share(row_axis, 0, tiles), product_.shape.rows);
      row_limit_ = f_.min(f_.mul(share(row_axis, 1, tiles), product_.shape.rows), sizes.index(rows));
      first_panel_ = share(column_axis, 0, panels);
      panel_limit_ = share(column_axis, 1, panels);
      // An empty depth still takes one piece, which leaves zeros.
      const Operand depth = sizes.index(kernel_.extents[depth_axis]);
      f_.loop(0, f_.max(depth, 1), piece_, [&](const Operand& first) {
        const Operand count = f_.min(f_.sub(depth, first), piece_);
        f_.loop(first_panel_, panel_limit_, 1, [&](const Operand& panel) {
          pack(panel, first, count);
          prefetch_after(panel, first);
          multiply(panel, first, count, f_.compare("icmp eq", f_.add(first, count), depth));
        });
      });
    });
    const Expr cycles_per_panel = (sym::ceil_div(rows, sym::max(blocks, 1)) + 8) * (kernel_.extents[depth_axis] + 8);
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task = cycles_per_panel * sym::ceil_div(panels, sym::max(strips, 1)) * product_.shape.vectors,
            .scratch_bytes =
                (piece_ + most_panels_ * most_rows_ * (has_wide_totals() ? 3 : 1)) * product_.width * type_.bytes()};
  }

 private:
  std::optional<Expr> stride_of(int axis) const {
    return sym::stride_along(kernel_.as<Product>().rhs.offset, kernel_.coordinate(axis));
  }
  Operand packed_at(const Operand& step, const Operand& column) {
    return f_.address(f_.scratch, type_, f_.add(f_.mul(step, product_.width), column));
  }
  Operand line_of(const Operand& panel, const Operand& row) {
    return f_.add(f_.mul(f_.sub(panel, first_panel_), most_rows_), f_.sub(row, first_row_));
  }
  Operand sums_at(const Operand& panel, const Operand& row) {
    return f_.opaque(packed_at(f_.add(line_of(panel, row), piece_), 0));
  }
  bool has_wide_totals() const { return element_ == DType::f32 && lir::is_long_depth(kernel_.extents[depth_axis]); }
  Operand wide_totals_at(const Operand& panel, const Operand& row) {
    return packed_at(f_.add(f_.mul(line_of(panel, row), 2), piece_ + most_panels_ * most_rows_), 0);
  }
  BodyEmitter in_batch(const lir::Vectorized& body) {
    return BodyEmitter(f_, body, lanes_).with(kernel_.coordinate(batch_axis), batch_);
  }

  // Columns past the last are zeros, or repeat it.
  void pack(const Operand& panel, const Operand& first, const Operand& count) {
    BodyEmitter operand = in_batch(rhs_);
    const Expr columns = kernel_.extents[column_axis];
    if (!is_column_major_) {
      return f_.loop(0, count, 1, [&](const Operand& step) {
        BodyEmitter row = operand.with(kernel_.coordinate(depth_axis), f_.add(first, step));
        for (int column = 0; column < product_.width; column += lanes_) {
          const Operand start = f_.add(f_.mul(panel, product_.width), column);
          BodyEmitter group = row.with(rhs_.group, f_.binary("udiv", start, lanes_));
          const Operand left = f_.sub(group.index(columns), start);
          const Operand loaded = columns.divisor() % product_.width == 0 ? group.value(0) : load_first(group, left);
          f_.store(f_.splat(loaded, lanes_), packed_at(step, column));
        }
      });
    }
    const Operand last_column = operand.index(columns - 1);
    const Operand first_group = f_.binary("udiv", first, lanes_);
    const Operand group_limit = f_.add(first_group, f_.binary("udiv", f_.add(count, lanes_ - 1), lanes_));
    f_.loop(0, product_.width, lanes_, [&](const Operand& column) {
      const Operand start = f_.add(f_.mul(panel, product_.width), column);
      const auto turn_square = [&](BodyEmitter& group, const Operand& number) {
        Operands square;
        for (int i = 0; i < lanes_; ++i) {
          const Operand at =
              columns.divisor() % product_.width == 0 ? f_.add(start, i) : f_.min(f_.add(start, i), last_column);
          square.push_back(f_.splat(group.with(kernel_.coordinate(column_axis), at).value(0), lanes_));
        }
        const Operand to = packed_at(f_.mul(f_.sub(number, first_group), lanes_), column);
        for (Int i = 0; const Operand& row : transposed(f_, square))
          f_.store(row, f_.address(to, type_, i++ * product_.width));
      };
      for_each_group(f_, operand, rhs_.group, kernel_.extents[depth_axis], lanes_, first_group, group_limit,
                     turn_square);
    });
  }

  /// A group of the right operand of which only `count` lanes exist. The others are 0.
  Operand load_first(const BodyEmitter& group, const Operand& count) {
    const Variable loaded = f_.variable(real(0, type_.times(lanes_)));
    f_.when(f_.less(0, count), [&] { f_.set(loaded, group.with_lanes(count).value(0)); });
    return f_.get(loaded);
  }

  void prefetch_after(const Operand& panel, const Operand& first) {
    const auto stride = stride_of(is_column_major_ ? column_axis : depth_axis);
    if (!stride || !kernel_.as<Product>().rhs.guards.empty()) return;
    const Operand stays = f_.less(f_.add(panel, 1), panel_limit_);
    const Operand column = f_.mul(f_.select(stays, f_.add(panel, 1), first_panel_), product_.width);
    const Operand term = f_.select(stays, first, f_.add(first, piece_));
    BodyEmitter next =
        in_batch(epilogue_).with({kernel_.coordinate(column_axis), kernel_.coordinate(depth_axis)}, {column, term});
    const lir::Access& rhs = kernel_.as<Product>().rhs;
    const auto bytes = static_cast<Int>(size_of(kernel_.buffers[rhs.buffer]));
    const Int run_bytes = (is_column_major_ ? piece_ : product_.width) * bytes;
    product_.prefetch_runs({.start = next.address(rhs),
                            .count = is_column_major_ ? product_.width : piece_,
                            .stride = next.index(*stride * bytes),
                            .bytes = run_bytes,
                            .bytes_at_once = std::min(run_bytes, prefetched_bytes)});
  }

  void multiply(const Operand& panel, const Operand& first, const Operand& count, const Operand& is_last) {
    const BodyEmitter at_piece = in_batch(epilogue_).with(kernel_.coordinate(depth_axis), first);
    const auto fill = [&](Tile& tile, const Operands& rows) {
      Operands starts;
      for (const Operand& row : rows)
        starts.push_back(
            at_piece.with(kernel_.coordinate(row_axis), row).address_or_zeros(kernel_.as<Product>().lhs, 2 * piece_));
      product_.accumulate(tile, starts, packed_at(0, 0), count, std::nullopt);
      const Operand sums = sums_at(panel, rows.front());
      f_.when(f_.less(0, first), [&] { tile.add_to(sums); }, [&] { tile.store(sums); });
      if (!has_wide_totals()) return;
      const Operand block = f_.binary("udiv", first, block_terms);
      const Operand ends_block = f_.compare("icmp eq", f_.binary("urem", f_.add(first, piece_), block_terms), 0);
      f_.when(f_.select(is_last, f_.less(0, block), ends_block), [&] {
        const Operand totals = wide_totals_at(panel, rows.front());
        f_.when(f_.less(block, 1), [&] { tile.clear_wide(totals); });
        tile.load(sums);
        tile.move_to_wide(totals);
        f_.when(is_last, [&] { tile.load_wide(totals); });
        tile.store(sums);
      });
    };
    const auto finish = [&](const Operand& row, const Operand& rows) {
      f_.when(is_last, [&] {
        finish_tile(f_, kernel_, in_batch(epilogue_), epilogue_.group, type_.times(lanes_),
                    {sums_at(panel, row), row, rows, panel, product_.width});
      });
    };
    product_.for_each_tile(first_row_, row_limit_, kernel_.extents[row_axis], fill, finish);
  }

  const Kernel& kernel_;
  const DType element_;
  const Type type_;
  const int lanes_;
  Function f_;
  PanelProduct product_;
  const bool is_column_major_;
  const Int piece_;  ///< Of the depth.
  const lir::Vectorized rhs_;
  const lir::Vectorized epilogue_;
  const Int most_rows_;
  const Int most_panels_;
  // Of the current task.
  Operand batch_;
  Operand first_row_;
  Operand row_limit_;
  Operand first_panel_;
  Operand panel_limit_;
};

}  // namespace

Schedule schedule_unpacked(const Kernel& kernel, const Target& target) {
  return UnpackedSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
