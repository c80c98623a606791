// Elementwise kernels that read an operand across its rows.
//
// Gathering its lanes would use one element of each cache line. So a square of it is read along its own rows and turned
// over in registers, and the body then takes the rows of that square in place of the load.
#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

using lir::Instruction;
using lir::Kernel;

// A task's operands and result stay in the first-level cache, so a line that two squares share is fetched once.
constexpr Int task_side = 64;
// On a shorter side, most of a square would be wasted.
constexpr double least_side = 8;

/// The loads that are contiguous along `axis`, and scattered along the last axis.
std::vector<int> loads_across(const Kernel& kernel, int axis) {
  std::vector<int> loads;
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const Instruction& load = kernel.body[id];
    if (load.kind != Instruction::Kind::load || load.dtype == DType::boolean) continue;
    const auto stride = sym::stride_along(load.access.offset, kernel.coordinate(kernel.axes() - 1));
    if (stride != 0 && stride != 1 && sym::stride_along(load.access.offset, kernel.coordinate(axis)) == 1)
      loads.push_back(id);
  }
  return loads;
}

class TransposingSchedule {
 public:
  /// Rows are counted along `row_axis`, and columns along the last one.
  TransposingSchedule(const Kernel& kernel, int row_axis, const Target& target)
      : kernel_(kernel),
        lanes_(target.lanes),
        row_axis_(row_axis),
        column_axis_(kernel.axes() - 1),
        loads_(loads_across(kernel, row_axis)),
        reading_(lir::vectorize(kernel, row_axis, lanes_)),
        writing_(lir::vectorize(kernel, column_axis_, lanes_)),
        f_(target) {
    for (const int id : loads_) squares_.push_back(f_.stack(Int{lanes_} * row_type(id).bytes()));
  }

  Schedule build() {
    Exprs task_extents = kernel_.extents;
    for (const int axis : {row_axis_, column_axis_}) task_extents[axis] = sym::ceil_div(task_extents[axis], task_side);
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter sizes(f_, reading_, lanes_);
      const Operands position = split_task(f_, sizes, task, task_extents);
      Exprs fixed = ir::coordinates_of(kernel_.extents);
      fixed[row_axis_] = fixed[column_axis_] = 0;
      const BodyEmitter outside = sizes.with(fixed, position);
      const auto for_each_square = [&](int axis, const std::function<void(Operand)>& body) {
        const Operand first = f_.mul(position[axis], task_side / lanes_);
        const Operand groups = BodyEmitter(outside).index(sym::ceil_div(kernel_.extents[axis], lanes_));
        f_.loop(first, f_.min(f_.add(first, task_side / lanes_), groups), 1, body);
      };
      for_each_square(row_axis_, [&](const Operand& rows) {
        for_each_square(column_axis_, [&](const Operand& columns) {
          read_square(outside, rows, columns);
          write_square(outside.for_body(writing_), rows, columns);
        });
      });
    });
    const Expr area =
        sym::min(kernel_.extents[row_axis_], task_side) * sym::min(kernel_.extents[column_axis_], task_side);
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task = sym::ceil_div(area, lanes_) * (cost_of(kernel_.body) + 8) + 20};
  }

 private:
  Type row_type(int load) const { return register_type(kernel_.body[load].dtype).times(lanes_); }
  Operand row_of(std::size_t slot, const Operand& row) {
    return f_.address(squares_[slot], i8, f_.mul(row, row_type(loads_[slot]).bytes()));
  }

  /// Calls `body` for each line of a square along `line_axis`, with the lanes along `lane_axis`.
  void for_each_line(BodyEmitter emitter, int line_axis, const Operand& lines, Expr group, int lane_axis,
                     const Operand& lanes, const std::function<void(BodyEmitter&, const Operand&)>& body) {
    const Operand first = f_.mul(lines, lanes_);
    const Operand count = f_.min(f_.sub(emitter.index(kernel_.extents[line_axis]), first), lanes_);
    for_each_group(f_, emitter, group, kernel_.extents[lane_axis], lanes_, lanes, f_.add(lanes, 1),
                   [&](BodyEmitter& inside, const Operand&) {
                     f_.loop(0, count, 1, [&](const Operand& line) {
                       BodyEmitter at_line = inside.with(kernel_.coordinate(line_axis), f_.add(first, line));
                       body(at_line, line);
                     });
                   });
  }

  void read_square(const BodyEmitter& outside, const Operand& rows, const Operand& columns) {
    for_each_line(outside, column_axis_, columns, reading_.group, row_axis_, rows,
                  [&](BodyEmitter& column, const Operand& line) {
                    for (std::size_t slot = 0; slot < loads_.size(); ++slot)
                      f_.store(f_.splat(column.value(loads_[slot]), lanes_), row_of(slot, line));
                  });
    for (std::size_t slot = 0; slot < loads_.size(); ++slot) {
      Operands square;
      for (int line = 0; line < lanes_; ++line)
        square.push_back(f_.unary("freeze", f_.load(row_type(loads_[slot]), row_of(slot, line))));
      square = transposed(f_, square);
      for (int line = 0; line < lanes_; ++line) f_.store(square[line], row_of(slot, line));
    }
  }

  void write_square(const BodyEmitter& outside, const Operand& rows, const Operand& columns) {
    for_each_line(outside, row_axis_, rows, writing_.group, column_axis_, columns,
                  [&](BodyEmitter& row, const Operand& line) {
                    for (std::size_t slot = 0; slot < loads_.size(); ++slot)
                      row.set(loads_[slot], f_.load(row_type(loads_[slot]), row_of(slot, line)));
                    row.store();
                  });
  }

  const Kernel& kernel_;
  const int lanes_;
  const int row_axis_;
  const int column_axis_;
  const std::vector<int> loads_;
  const lir::Vectorized reading_;
  const lir::Vectorized writing_;
  Function f_;
  Operands squares_;  ///< For each of `loads_`.
};

}  // namespace

// Exchanges ever larger blocks across the diagonal.
Operands transposed(Function& f, Operands rows) {
  const int size = static_cast<int>(rows.size());
  for (int block = 1; block < size; block *= 2) {
    std::vector<int> upper;
    std::vector<int> lower;
    for (int lane = 0; lane < size; ++lane) {
      upper.push_back((lane & block) != 0 ? size + lane - block : lane);
      lower.push_back((lane & block) != 0 ? size + lane : lane + block);
    }
    for (int row = 0; row < size; ++row) {
      if ((row & block) != 0) continue;
      const Operand first = rows[row];
      rows[row] = f.shuffle(first, rows[row + block], upper);
      rows[row + block] = f.shuffle(first, rows[row + block], lower);
    }
    // LLVM would search all the rounds together for better shuffles, which takes longer than the rest of a kernel.
    if (f.target.is_x86() && rows[0].type.bytes() == f.target.lanes * 4) {
      for (Operand& row : rows) row = f.pinned(row);
    }
  }
  return rows;
}

std::optional<Schedule> schedule_transposing(const Kernel& kernel, const Target& target) {
  const auto is_long = [&](int axis) { return sym::estimate(kernel.extents[axis]) >= least_side; };
  const int last = kernel.axes() - 1;
  if (!kernel.is<lir::Elementwise>() || last < 1 || !is_long(last) || !kernel.has_one_plain_store() ||
      kernel.has(Instruction::Kind::check)) {
    return std::nullopt;
  }
  for (int axis = last; axis-- > 0;) {
    if (is_long(axis) && !loads_across(kernel, axis).empty()) return TransposingSchedule(kernel, axis, target).build();
  }
  return std::nullopt;
}

}  // namespace ferrule::cpu
