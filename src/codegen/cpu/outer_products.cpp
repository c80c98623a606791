// Products whose depth is the slowest axis of both operands, as in the gradient of a weight: a sum over all samples of
// an activation times a cotangent.
//
// That depth is long, and neither operand is known ahead. So a task keeps a block of the result in the second-level
// cache and walks the depth in pieces. It copies each piece of both operands to scratch memory, through whatever
// windows and padding they have, and multiplies them there. Nothing is transposed or unfolded in main memory. The copy
// also lists the cache lines of the next piece, and the multiplication fetches them, a few in each round.
#include <algorithm>

#include "codegen/cpu/panel.hpp"
#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

// A multiple of every tile's height and of every group of lanes.
constexpr Int least_rows = 96;
constexpr Int line_floats = 16;
constexpr int depth_unroll = 4;
constexpr Int most_columns = 256;
constexpr Int least_columns = 64;
constexpr Int wanted_tasks = 12;
// A column of the left copy then takes a quarter of the first-level cache.
constexpr Int depth_piece = 128;

class OuterProductSchedule {
 public:
  OuterProductSchedule(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        f_(target),
        product_(f_, kernel.extents[column_axis], DType::f32, DType::f32),
        row_lanes_(lanes_along_rows()),
        column_lanes_(product_.shape.vectors % 2 == 0 ? 2 * target.lanes : target.lanes),
        rows_(lir::vectorize(loading(lhs()), row_axis, row_lanes_)),
        columns_(lir::vectorize(loading(rhs()), column_axis, column_lanes_)),
        epilogue_(lir::vectorize(kernel, column_axis, column_lanes_)),
        depth_(ir::part(kernel.extents, depth_axis, kernel.axes())),
        panels_(panels_per_block()),
        block_rows_(tasks_with(2 * least_rows, panels_ * product_.width) < wanted_tasks ? least_rows : 2 * least_rows),
        row_pitch_(block_rows_ + line_floats) {}

  Schedule build() {
    const Expr panels = sym::ceil_div(kernel_.extents[column_axis], product_.width);
    const Exprs task_extents{kernel_.extents[batch_axis], sym::ceil_div(panels, panels_),
                             sym::ceil_div(kernel_.extents[row_axis], block_rows_)};
    const Int sum_elements = panels_ * block_rows_ * product_.width;
    const Int right_elements = panels_ * depth_piece * product_.width;
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter sizes(f_, epilogue_, column_lanes_);
      const Operands position = split_task(f_, sizes, task, task_extents);
      batch_ = position[0];
      first_panel_ = f_.mul(position[1], panels_);
      panel_count_ = f_.min(f_.sub(sizes.index(panels), first_panel_), panels_);
      first_row_ = f_.mul(position[2], block_rows_);
      row_count_ = f_.min(f_.sub(sizes.index(kernel_.extents[row_axis]), first_row_), block_rows_);
      sums_ = f_.scratch;
      right_ = f_.address(sums_, f32, sum_elements);
      left_ = f_.address(right_, f32, right_elements);
      lines_ = f_.address(left_, f32, depth_piece * row_pitch_);
      const Operand zeros = real(0, f32.times(f_.target.lanes));
      f_.loop(0, sum_elements, zeros.type.lanes, [&](const Operand& i) { f_.store(zeros, f_.address(sums_, f32, i)); });
      const Operand depth = sizes.index(sym::product(depth_));
      f_.loop(0, depth, depth_piece, [&](const Operand& first) {
        const Operand count = f_.min(f_.sub(depth, first), depth_piece);
        listed_ = f_.variable(0);
        f_.loop(0, count, 1, [&](const Operand& step) { copy_step(f_.add(first, step), step); });
        multiply(count);
      });
      finish();
    });
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task = (sym::product(depth_) + 8) * sym::min(kernel_.extents[row_axis], block_rows_) * panels_,
            .scratch_bytes = (sum_elements + right_elements + depth_piece * row_pitch_) * 4 +
                             (depth_piece * (block_rows_ + panels_ * product_.width) / 8 + 1) * 8};
  }

 private:
  const lir::Access& lhs() const { return kernel_.as<Product>().lhs; }
  const lir::Access& rhs() const { return kernel_.as<Product>().rhs; }

  Kernel loading(const lir::Access& operand) const { return cpu::loading(kernel_, operand, DType::f32); }

  /// As many as are contiguous, so that they share the arithmetic on their position.
  int lanes_along_rows() const {
    for (int lanes = 32; lanes > f_.target.lanes; lanes /= 2) {
      const lir::Vectorized body = lir::vectorize(loading(lhs()), row_axis, lanes);
      if (kernel_.extents[row_axis].divisor() % lanes == 0 && body.stride_of(body.kernel.body[0].access.offset) == 1)
        return lanes;
    }
    return f_.target.lanes;
  }

  double tasks_with(Int rows, Int columns) const {
    return sym::estimate(kernel_.extents[batch_axis] * sym::ceil_div(kernel_.extents[row_axis], rows) *
                         sym::ceil_div(kernel_.extents[column_axis], columns));
  }

  Int panels_per_block() const {
    Int columns = most_columns;
    while (columns > least_columns && tasks_with(least_rows, columns) < wanted_tasks) columns /= 2;
    return (std::min(columns, kernel_.extents[column_axis].range().high) + product_.width - 1) / product_.width;
  }

  Operand sums_at(const Operand& panel, const Operand& row) {
    return f_.address(sums_, f32, f_.mul(f_.add(f_.mul(panel, block_rows_), row), product_.width));
  }
  Operand right_at(const Operand& panel, const Operand& step) {
    return f_.address(right_, f32, f_.mul(f_.add(f_.mul(panel, depth_piece), step), product_.width));
  }

  void copy_step(const Operand& term, const Operand& step) {
    BodyEmitter sizes = BodyEmitter(f_, rows_, row_lanes_).with(kernel_.coordinate(batch_axis), batch_);
    const Operands position = split_task(f_, sizes, term, depth_);
    const Exprs along_depth = ir::coordinates_of(depth_, depth_axis);
    const Operands later = split_task(f_, sizes, f_.add(term, depth_piece), depth_);
    const auto distance = [&](const lir::Access& operand) {
      const Expr along = sym::substitute(operand.offset, [](const sym::Atom& leaf) {
        return leaf.kind == sym::Atom::Kind::coordinate && leaf.number < depth_axis ? std::optional<Expr>(0)
                                                                                    : std::nullopt;
      });
      return f_.sub(sizes.with(along_depth, later).index(along), sizes.with(along_depth, position).index(along));
    };
    const std::array distances{distance(lhs()), distance(rhs())};
    const Operand first = f_.binary("udiv", first_row_, row_lanes_);
    const Operand limit = f_.min(f_.add(first, block_rows_ / row_lanes_), sizes.index(rows_.kernel.extents[row_axis]));
    for_each_group(f_, sizes.with(along_depth, position), rows_.group, kernel_.extents[row_axis], row_lanes_, first,
                   limit, [&](BodyEmitter& group, const Operand& number) {
                     const Operand at = f_.add(f_.mul(step, row_pitch_), f_.mul(f_.sub(number, first), row_lanes_));
                     f_.store(f_.splat(group.value(0), row_lanes_), f_.address(left_, f32, at));
                     list_lines(group.address(rows_.kernel.body[0].access), distances[0], row_lanes_);
                   });
    const BodyEmitter right = BodyEmitter(f_, columns_, column_lanes_)
                                  .with(kernel_.coordinate(batch_axis), batch_)
                                  .with(along_depth, position);
    for_each_column(right, columns_, [&](BodyEmitter& group, const Operand& panel, const Operand& column) {
      f_.store(f_.splat(group.value(0), column_lanes_), f_.address(right_at(panel, step), f32, column));
      list_lines(group.address(columns_.kernel.body[0].access), distances[1], column_lanes_);
    });
  }

  void list_lines(const Operand& read, const Operand& distance, int lanes) {
    for (int lane = 0; lane < lanes; lane += line_floats) {
      const Operand count = f_.get(listed_);
      f_.store(f_.address(read, f32, f_.add(distance, lane)), f_.address(lines_, pointer, count));
      f_.set(listed_, f_.add(count, 1));
    }
  }

  void for_each_column(const BodyEmitter& outside, const lir::Vectorized& body,
                       const std::function<void(BodyEmitter&, const Operand& panel, const Operand& column)>& visit) {
    f_.loop(0, panel_count_, 1, [&](const Operand& panel) {
      for_each_group_in_panel(f_, outside, body.group, kernel_.extents[column_axis], column_lanes_,
                              f_.add(first_panel_, panel), product_.width,
                              [&](BodyEmitter& group, const Operand& column) { visit(group, panel, column); });
    });
  }

  void multiply(const Operand& count) {
    const Type vector = f32.times(f_.target.lanes);
    const Int rounds = (block_rows_ / product_.shape.rows) * panels_;
    const Int lines =
        (block_rows_ + panels_ * product_.width) / std::min<Int>(line_floats, column_lanes_) * depth_unroll;
    const Operand last = f_.sub(f_.get(listed_), 1);
    const Variable fetched = f_.variable(0);
    const auto fetch = [&] {
      for (Int i = 0; i < (lines + rounds - 1) / rounds; ++i) {
        f_.prefetch(f_.load(pointer, f_.address(lines_, pointer, f_.min(f_.get(fetched), last))));
        f_.set(fetched, f_.add(f_.get(fetched), 1));
      }
    };
    f_.loop(0, row_count_, product_.shape.rows, [&](const Operand& row) {
      f_.loop(0, panel_count_, 1, [&](const Operand& panel) {
        Tile tile(f_, DType::f32, product_.shape.rows, product_.shape.vectors);
        const Operand sums = f_.opaque(sums_at(panel, row));
        const Operand rows = f_.opaque(f_.address(left_, f32, row));
        const Operand columns = f_.opaque(right_at(panel, 0));
        unrolled_loop(
            f_, count, std::nullopt, depth_unroll,
            [&](const Operand& base, int offset) {
              const Operand left = f_.address(rows, f32, f_.mul(base, row_pitch_));
              const Operand right = f_.address(columns, f32, f_.mul(base, product_.width));
              tile.accumulate([&](int i) { return f_.load(f32, f_.address(left, f32, offset * row_pitch_ + i)); },
                              [&](int i) {
                                return f_.load(vector,
                                               f_.address(right, f32, offset * product_.width + i * vector.lanes));
                              });
            },
            fetch);
        tile.add_to(sums);
      });
    });
  }

  void finish() {
    const BodyEmitter emitter = BodyEmitter(f_, epilogue_, column_lanes_).with(kernel_.coordinate(batch_axis), batch_);
    f_.loop(0, panel_count_, 1, [&](const Operand& panel) {
      finish_tile(f_, kernel_, emitter, epilogue_.group, f32.times(column_lanes_),
                  {sums_at(panel, 0), first_row_, row_count_, f_.add(first_panel_, panel), product_.width});
    });
  }

  const Kernel& kernel_;
  Function f_;
  const PanelProduct product_;
  const int row_lanes_;
  const int column_lanes_;
  const lir::Vectorized rows_;
  const lir::Vectorized columns_;
  const lir::Vectorized epilogue_;
  const Exprs depth_;
  const Int panels_;
  const Int block_rows_;
  const Int
      row_pitch_;  ///< An odd number of cache lines, so that a column of the copy spreads over every set of the cache.
  Operand lines_;
  Variable listed_;
  Operand batch_;
  Operand first_panel_;
  Operand panel_count_;
  Operand first_row_;
  Operand row_count_;
  Operand sums_;
  Operand left_;
  Operand right_;
};

}  // namespace

Schedule schedule_outer_products(const Kernel& kernel, const Target& target) {
  return OuterProductSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
