// Matrix products and convolutions.
//
// The right operand is packed in panels as wide as a register tile. A task multiplies a block of rows, which stays in
// the second-level cache, by one panel, which is read front to back while the next is prefetched. Where all the panels
// fit in that cache, it is the rows that come from afar: a task then takes a few of them across every panel.
// A panel that would crowd that cache is taken in pieces along its depth, with the block's sums in scratch memory.
//
// For vector registers the left operand is never packed: each row of a tile has a pointer, and a convolution's padding
// points at zeros. The matrix unit takes evenly spaced rows, so a block is first copied to scratch memory, where it
// stays for the next task. A finished tile goes through the stack to the epilogue.
#include <algorithm>
#include <numeric>

#include "codegen/cpu/matrix_unit.hpp"
#include "codegen/cpu/panel.hpp"
#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

struct Blocking {
  /// This much of either operand stays in the second-level cache, beside the other.
  Int cached_bytes;
  /// With fewer rows in a block, fetching a panel for it would take longer than using it.
  Int min_rows;
  Int max_rows;
  /// Few enough that their operands and results stay in the first-level cache.
  Int sweeping_rows;
};
constexpr Blocking for_vectors{192 << 10, 192, 384, 24};
// Every processor with a matrix unit has 2 MB of that cache.
constexpr Blocking for_matrix_unit{640 << 10, 128, 256, MatrixUnit::side};
// With as many bytes of rows, this fills the first-level cache.
constexpr Int large_panel_bytes = 24 << 10;

class ContractSchedule {
 public:
  ContractSchedule(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        lhs_(kernel.as<Product>().element),
        weights_(kernel.buffers[kernel.as<Product>().rhs.buffer]),
        uses_unit_(MatrixUnit::multiplies(lhs_, target)),
        f_(target),
        product_(f_, kernel.extents[column_axis], lhs_, weights_),
        epilogue_lanes_(product_.shape.vectors % 2 == 0 ? 2 * target.lanes : target.lanes),
        panels_(lir::vectorize(kernel, column_axis, product_.width)),
        epilogue_(lir::vectorize(kernel, column_axis, epilogue_lanes_)),
        words_(sym::round_up(words_from(depth_axis), uses_unit_ ? MatrixUnit::step : 1)),
        panel_bytes_(words_ * (product_.width * elements_per_word(lhs_) * static_cast<Int>(size_of(weights_)))),
        pieces_(count_pieces()),
        by_columns_(!uses_unit_ && !kernel.as<Product>().has_experts && is_stored_by_columns(kernel, target)) {}

  Schedule build() {
    const Expr rows = kernel_.extents[row_axis];
    const Expr panels = panels_.kernel.extents[column_axis];
    const int tile_rows = by_columns_ ? std::lcm(product_.shape.rows, f_.target.lanes) : product_.shape.rows;
    const Blocking& blocking = uses_unit_ ? for_matrix_unit : for_vectors;
    const bool sweeps_panels = (panel_bytes_ * panels).range().high <= blocking.cached_bytes;
    const auto row_bytes = static_cast<Int>(sym::estimate(uses_unit_ ? words_ : words_from(kernel_.axes() - 1))) * 4;
    // A result that is stored by columns is written in long runs.
    const Int sweeping_rows = by_columns_ ? blocking.max_rows : blocking.sweeping_rows;
    const Int most_rows = sweeps_panels ? sweeping_rows
                                        : std::clamp(blocking.cached_bytes / std::max<Int>(row_bytes, 1),
                                                     blocking.min_rows, blocking.max_rows);
    const Int most_tiles = (most_rows + tile_rows - 1) / tile_rows;
    const Expr tiles = sym::ceil_div(rows, tile_rows);
    const Expr tasks_across = sweeps_panels ? 1 : panels;
    // Blocks shrink where the threads would otherwise have too few tasks to share evenly.
    const Expr wanted =
        sym::floor_div((thread_count(kernel_) - 1) * 4, sym::max(kernel_.extents[batch_axis] * tasks_across, 1));
    const Product& product = panels_.kernel.as<Product>();
    const Expr blocks = product.has_experts
                            ? product.expert_tiles(rows, most_tiles * tile_rows)
                            : sym::max(sym::ceil_div(tiles, most_tiles),
                                       sym::min(wanted, sym::ceil_div(tiles, uses_unit_ || by_columns_ ? 1 : 2)));
    const Exprs task_extents{kernel_.extents[batch_axis], blocks, tasks_across};
    sums_ = f_.stack(Int{tile_rows} * product_.width * 4);

    const Variable packed_block = f_.variable(-1);
    const auto run_rows = [&](BodyEmitter& emitter, const Operand& task, const Operands& position, const Operand& first,
                              const Operand& limit) {
      if (uses_unit_) {
        const Operand block = f_.binary("udiv", task, emitter.index(tasks_across));
        f_.when(f_.compare("icmp ne", f_.get(packed_block), block),
                [&] { pack_rows(position[batch_axis], first, limit); });
        f_.set(packed_block, block);
      }
      const auto multiply = [&](const Operand& panel) {
        multiply_block(position[batch_axis], first, limit, panel, !sweeps_panels);
      };
      if (!sweeps_panels) return multiply(position[column_axis]);
      f_.loop(0, emitter.index(panels), 1, multiply);
    };
    const auto run_task = [&](const Operand& task) {
      BodyEmitter emitter(f_, panels_, product_.width);
      const Operands position = split_task(f_, emitter, task, task_extents);
      const auto first_row_of = [&](const Operand& block) {
        return f_.mul(f_.binary("udiv", f_.mul(block, emitter.index(tiles)), emitter.index(blocks)), tile_rows);
      };
      if (product.has_experts) {
        const Run own = expert_rows(f_, emitter, product, position[row_axis], most_tiles * tile_rows);
        return f_.when(f_.less(0, own.count),
                       [&] { run_rows(emitter, task, position, own.first, f_.add(own.first, own.count)); });
      }
      const Operand first = first_row_of(position[row_axis]);
      run_rows(emitter, task, position, first,
               f_.min(first_row_of(f_.add(position[row_axis], 1)), emitter.index(rows)));
    };
    const auto run_tasks = [&] { f_.loop(f_.begin, f_.end, 1, run_task); };
    if (uses_unit_) {
      MatrixUnit::use(f_, run_tasks);
    } else {
      run_tasks();
    }

    const Expr cycles_per_row = (sym::floor_div(words_, uses_unit_ ? 4 : 1) + 8) * product_.shape.vectors;
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task =
                (sym::ceil_div(rows, sym::max(blocks, 1)) + 4) * cycles_per_row * (sweeps_panels ? panels : 1),
            .scratch_bytes = scratch_bytes_for(most_tiles * tile_rows),
            .tasks_that_share = uses_unit_ ? tasks_across : 1};
  }

 private:
  Expr words_from(int axis) const {
    return sym::floor_div(sym::product(std::span(kernel_.extents).subspan(axis)), elements_per_word(lhs_));
  }

  /// How many share their weights.
  Expr rows_together() const {
    const auto& product = kernel_.as<Product>();
    if (!product.has_experts) return kernel_.extents[row_axis];
    return product.runs ? sym::symbol("run") : 1;
  }

  Operand weights_at(const BodyEmitter& emitter, const Operand& row) const {
    return emitter.with(kernel_.coordinate(row_axis), row).address(panels_.kernel.as<Product>().rhs);
  }

  Expr scratch_bytes_for(Int block_rows) const {
    if (uses_unit_) return MatrixUnit::row_stride(words_) * block_rows;
    return pieces_ > 1 || by_columns_ ? block_rows * product_.width * 4 : 0;
  }

  /// Equal pieces of the depth's first axis.
  Int count_pieces() const {
    const auto bytes = panel_bytes_.constant();
    if (uses_unit_ || !bytes || *bytes <= 3 * for_vectors.cached_bytes / 2) return 1;
    const Int steps = *(kernel_.axes() == depth_axis + 1 ? words_ : kernel_.extents[depth_axis]).constant();
    const Int least = (*bytes + for_vectors.cached_bytes - 1) / for_vectors.cached_bytes;
    for (Int pieces = std::min(least, steps); pieces <= 2 * least; ++pieces) {
      if (steps % pieces == 0) return pieces;
    }
    return 1;
  }

  void pack_rows(const Operand& batch, const Operand& first, const Operand& limit) {
    const Type line = i32.times(MatrixUnit::step);
    const int last = kernel_.axes() - 1;
    const Exprs taps = ir::part(kernel_.extents, depth_axis, last);
    BodyEmitter emitter =
        at_depth_zero(BodyEmitter(f_, panels_, product_.width).with(kernel_.coordinate(batch_axis), batch), last);
    const Operand run = emitter.index(words_from(last));
    const Operand whole = emitter.index(sym::floor_div(words_from(last), line.lanes) * line.lanes);
    const Operand stride = emitter.index(MatrixUnit::row_stride(words_));
    f_.loop(first, limit, 1, [&](const Operand& row) {
      BodyEmitter at_row = emitter.with(kernel_.coordinate(row_axis), row);
      const Operand packed = f_.address(f_.scratch, i8, f_.mul(f_.sub(row, first), stride));
      f_.store(integer(0, line), f_.address(packed, i32, at_row.index(sym::max(words_ - line.lanes, 0))));
      f_.loop(0, at_row.index(sym::product(taps)), 1, [&](const Operand& tap) {
        BodyEmitter sizes = at_row;
        const Operands position = split_task(f_, sizes, tap, taps);
        const Operand from = sizes.with(ir::coordinates_of(taps, depth_axis), position)
                                 .address_or_zeros(panels_.kernel.as<Product>().lhs, kernel_.extents[last]);
        const Operand to = f_.address(packed, i32, f_.mul(tap, run));
        f_.loop(0, whole, line.lanes, [&](const Operand& word) {
          f_.store(f_.load(line, f_.address(from, i32, word)), f_.address(to, i32, word));
        });
        if (sym::mod(words_from(last), line.lanes) == 0) return;
        const Operand exists = f_.less(lane_numbers(line), f_.convert("trunc", f_.sub(run, whole), "i32"));
        f_.masked_store(f_.masked_load(line, f_.address(from, i32, whole), exists), f_.address(to, i32, whole), exists);
      });
    });
  }

  void multiply_block(const Operand& batch, const Operand& first, const Operand& limit, const Operand& panel,
                      bool prefetches) {
    BodyEmitter emitter =
        BodyEmitter(f_, panels_, product_.width).with(kernel_.coordinate(batch_axis), batch).with(panels_.group, panel);
    const Operand weights = weights_at(at_depth_zero(emitter, depth_axis), first);
    if (uses_unit_) {
      return multiply_packed_rows(
          emitter, first, limit, weights, prefetches,
          [&](const Operand& row, const Operand& count) { finish_rows(batch, panel, row, count, sums_); });
    }
    const auto sums_of = [&](const Operand& row) {
      return pieces_ == 1 && !by_columns_
                 ? sums_
                 : f_.opaque(f_.address(f_.scratch, f32, f_.mul(f_.sub(row, first), product_.width)));
    };
    const auto multiply_piece = [&](const Operand& piece) {
      const auto in_last_piece = [&](const std::function<void()>& work) {
        if (pieces_ == 1) return work();
        f_.when(f_.less(pieces_ - 2, piece), work);
      };
      BodyEmitter at_piece = emitter;
      if (prefetches) {
        const Operand bytes = at_piece.index(sym::floor_div(panel_bytes_, pieces_));
        product_.prefetch_during(f_.address(weights, i8, f_.mul(f_.add(piece, 1), bytes)), bytes, f_.sub(limit, first),
                                 at_piece.index(sym::floor_div(words_, pieces_)));
      }
      const auto fill = [&](Tile& tile, const Operands& rows) {
        in_last_piece([&] {
          for (const Operand& row : rows) prefetch_epilogue(at_piece.with(kernel_.coordinate(row_axis), row));
        });
        const Operand sums = sums_of(rows.front());
        if (pieces_ > 1) f_.when(f_.less(0, piece), [&] { tile.load(sums); });
        over_whole_depth(tile, at_piece, rows, piece);
        tile.store(sums);
      };
      product_.for_each_tile(first, limit, rows_together(), fill, [&](const Operand& row, const Operand& count) {
        if (!by_columns_) in_last_piece([&] { finish_rows(batch, panel, row, count, sums_of(row)); });
      });
    };
    if (pieces_ == 1) {
      multiply_piece(0);
    } else {
      f_.loop(0, pieces_, 1, multiply_piece);
    }
    if (by_columns_) {
      finish_by_columns(f_, kernel_, batch, sum_type(lhs_).times(f_.target.lanes),
                        {f_.scratch, first, f_.sub(limit, first), panel, product_.width});
    }
  }

  void multiply_packed_rows(BodyEmitter& emitter, const Operand& first, const Operand& limit, const Operand& weights,
                            bool prefetches, const std::function<void(const Operand&, const Operand&)>& finish) {
    constexpr int side = MatrixUnit::side;
    constexpr int step_bytes = MatrixUnit::step * side * 4;
    const Operand stride = emitter.index(MatrixUnit::row_stride(words_));
    const Operand words = emitter.index(words_);
    // Each step of each tile fetches an equal share of the next panel.
    const Operand tiles = f_.max(f_.binary("udiv", f_.add(f_.sub(limit, first), side - 1), side), 1);
    const Operand share = f_.mul(f_.binary("udiv", f_.add(tiles, step_bytes / 64 - 1), tiles), 64);
    const Variable next = f_.variable(f_.address(weights, i8, emitter.index(panel_bytes_)));
    const auto prefetch = [&] {
      if (!prefetches) return;
      const Operand from = f_.get(next);
      f_.loop(0, share, 64, [&](const Operand& line) { f_.prefetch(f_.address(from, i8, line)); });
      f_.set(next, f_.address(from, i8, share));
    };
    f_.loop(first, limit, side, [&](const Operand& row) {
      const Operand count = f_.min(f_.sub(limit, row), side);
      f_.loop(0, count, 1,
              [&](const Operand& i) { prefetch_epilogue(emitter.with(kernel_.coordinate(row_axis), f_.add(row, i))); });
      const Operand rows = f_.address(f_.scratch, i8, f_.mul(f_.sub(row, first), stride));
      MatrixUnit::multiply(f_, {lhs_, rows, stride, count, weights, words, sums_, prefetch,
                                panel_bytes_.range().high > large_panel_bytes});
      finish(row, count);
    });
  }

  /// A tile's rows are far apart in the result and in a residual, so the hardware does not foresee them.
  void prefetch_epilogue(BodyEmitter at_row) {
    if (kernel_.has(lir::Instruction::Kind::check)) return;
    for (const lir::Access& access : accesses_of(panels_.kernel)) {
      if (panels_.stride_of(access.offset) != 1 || !access.offset.depends_on(kernel_.coordinate(row_axis))) continue;
      const Operand start = at_row.address(access);
      const Int bytes = product_.width * static_cast<Int>(size_of(kernel_.buffers[access.buffer]));
      for (Int line = 0; line < bytes; line += 64) f_.prefetch(f_.address(start, i8, line));
    }
  }

  BodyEmitter at_depth_zero(const BodyEmitter& emitter, int axis) const {
    return axis == kernel_.axes() ? emitter : at_depth_zero(emitter.with(kernel_.coordinate(axis), 0), axis + 1);
  }

  /// Where a long depth keeps its totals, and how many terms the registers have taken since they last went there.
  struct WideTotals {
    Operand place;
    Variable terms;
  };

  void over_whole_depth(Tile& tile, BodyEmitter emitter, const Operands& rows, const Operand& piece) {
    if (lhs_ != DType::f32 || !lir::is_long_depth(words_))
      return over_depth(tile, emitter, rows, depth_axis, piece, nullptr);
    const WideTotals totals{f_.stack(tile.wide_bytes()), f_.variable(0)};
    const Operand uses_totals = f_.less(lir::max_plain_terms - 1, emitter.index(words_));
    f_.when(uses_totals, [&] {
      tile.clear_wide(totals.place);
      tile.move_to_wide(totals.place);  // The sums of earlier pieces.
    });
    over_depth(tile, emitter, rows, depth_axis, piece, &totals);
    f_.when(uses_totals, [&] {
      tile.move_to_wide(totals.place);
      tile.load_wide(totals.place);
    });
  }

  void over_depth(Tile& tile, BodyEmitter emitter, const Operands& rows, int axis, const Operand& piece,
                  const WideTotals* totals) {
    const Expr extent = kernel_.extents[axis];
    const Int pieces = axis == depth_axis ? pieces_ : 1;
    const Operand length = emitter.index(sym::floor_div(extent, pieces));
    const Operand first = pieces == 1 ? 0 : f_.mul(piece, length);
    if (axis + 1 < kernel_.axes()) {
      return f_.loop(first, f_.add(length, first), 1, [&](const Operand& tap) {
        over_depth(tile, emitter.with(kernel_.coordinate(axis), tap), rows, axis + 1, piece, totals);
      });
    }
    const auto accumulate = [&](const Operand& from, const Operand& count, std::optional<Int> known_count) {
      BodyEmitter start = emitter.with(kernel_.coordinate(axis), from);
      Operands starts;
      for (const Operand& row : rows)
        starts.push_back(
            start.with(kernel_.coordinate(row_axis), row).address_or_zeros(panels_.kernel.as<Product>().lhs, extent));
      product_.accumulate(tile, starts, weights_at(start, rows.front()), count, known_count);
    };
    const Expr words = sym::floor_div(words_from(axis), pieces);
    if (!totals) return accumulate(first, emitter.index(words), words.constant());
    f_.loop(0, length, lir::max_plain_terms, [&](const Operand& done) {
      const Operand count = f_.min(f_.sub(length, done), lir::max_plain_terms);
      accumulate(f_.add(done, first), count, std::nullopt);
      f_.set(totals->terms, f_.add(f_.get(totals->terms), count));
      f_.when(f_.less(lir::max_plain_terms - 1, f_.get(totals->terms)), [&] {
        tile.move_to_wide(totals->place);
        f_.set(totals->terms, 0);
      });
    });
  }

  void finish_rows(const Operand& batch, const Operand& panel, const Operand& first_row, const Operand& count,
                   const Operand& tile) {
    const BodyEmitter emitter = BodyEmitter(f_, epilogue_, epilogue_lanes_).with(kernel_.coordinate(batch_axis), batch);
    finish_tile(f_, kernel_, emitter, epilogue_.group, sum_type(lhs_).times(epilogue_lanes_),
                {tile, first_row, count, panel, product_.width});
  }

  const Kernel& kernel_;
  const DType lhs_;
  const DType weights_;
  const bool uses_unit_;
  Function f_;
  PanelProduct product_;
  const int epilogue_lanes_;
  const lir::Vectorized panels_;
  const lir::Vectorized epilogue_;
  const Expr words_;
  const Expr panel_bytes_;
  const Int pieces_;
  const bool by_columns_;
  Operand sums_;
};

}  // namespace

Schedule schedule_contract(const Kernel& kernel, const Target& target) {
  return ContractSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
