// Scatters that combine their updates with what is there, such as the sums of a graph network or an embedding's
// gradient.
//
// Updates to one element must keep their order, or the bits would depend on the threads. So the work is split by
// destination. Where updates are whole rows, each task reads all the indices and takes the rows that it owns. Otherwise
// the tasks are the leading positions that have parts of the result to themselves, as the entries of a batch have.
#include <bit>

#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel;

// Narrower rows cost no more to add than to skip.
constexpr Int least_owned_width = 32;
// Neighbouring rows have one owner, so that owners seldom share a cache line.
constexpr Int rows_per_share = 8;
// A row's place is known only from its index, so the hardware cannot foresee it.
constexpr Int rows_ahead = 8;
constexpr Int max_prefetched_bytes = 512;

/// How many leading axes each lead to a part of the result that no other position along them touches.
int independent_axes(const Kernel& kernel) {
  Expr rest = kernel.only_store().access.offset;
  for (int axis = 0; axis + 1 < kernel.axes(); ++axis) {
    const Expr stride = sym::stride_along(rest, kernel.coordinate(axis)).value_or(0);
    rest += -stride * kernel.coordinate(axis);
    const auto is_size = [](const sym::Atom* leaf) { return leaf->kind == sym::Atom::Kind::symbol; };
    if (!std::ranges::all_of(stride.leaves(), is_size) || !sym::known_nonnegative(rest) ||
        !sym::known_at_most(rest, stride - 1))
      return axis;
  }
  return std::max(kernel.axes() - 1, 0);
}

class CombiningSchedule {
 public:
  CombiningSchedule(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        last_(kernel.axes() - 1),
        width_(combined_row_width(kernel).value_or(0)),
        lanes_(lanes_for(kernel, target)),
        body_(lir::vectorize(kernel, last_ < 0 ? std::nullopt : std::optional(last_), lanes_)),
        owners_(width_ >= least_owned_width ? thread_count(kernel) : 1),
        task_axes_(owners_ == 1 ? independent_axes(kernel) : 0),
        f_(target) {}

  Schedule build() {
    const Exprs task_extents = ir::part(kernel_.extents, 0, task_axes_);
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter sizes(f_, body_, lanes_);
      owner_ = task;
      const Operands position = split_task(f_, sizes, task, task_extents);
      walk(sizes.with(ir::coordinates_of(task_extents), position), task_axes_);
    });
    const Expr groups = sym::product(std::span(body_.kernel.extents).subspan(task_axes_));
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents) * owners_,
            .cycles_per_task = sym::floor_div(groups * cost_of(kernel_.body), owners_) + 20};
  }

 private:
  static int lanes_for(const Kernel& kernel, const Target& target) {
    if (kernel.axes() == 0) return 1;
    return static_cast<int>(
        std::bit_floor<std::uint64_t>(std::clamp<Int>(kernel.extents.back().range().high, 1, target.lanes)));
  }

  void walk(BodyEmitter emitter, int axis) {
    if (last_ < 0) return emitter.store();
    if (axis == last_) return combine_row(emitter);
    const Operand extent = emitter.index(kernel_.extents[axis]);
    f_.loop(0, extent, 1, [&](const Operand& i) {
      if (owners_ != 1 && axis + 1 == last_)
        prefetch_row(emitter.with(kernel_.coordinate(axis), f_.min(f_.add(i, rows_ahead), f_.sub(extent, 1))));
      walk(emitter.with(kernel_.coordinate(axis), i), axis + 1);
    });
  }

  /// Finds the row's place once, for all its groups.
  Operand is_owned(BodyEmitter& row) {
    const lir::Store& store = body_.kernel.only_store();
    BodyEmitter start = row.with(body_.group, 0);
    const Operand offset = start.index(body_.first_lane(store.access.offset));
    for (const int id : store.access.dependencies()) row.set(id, start.value(id));
    if (store.condition) row.set(*store.condition, start.value(*store.condition));
    const auto narrow = [&](const Operand& x) { return f_.convert("trunc", x, "i32"); };
    const Operand share = narrow(f_.binary("udiv", offset, width_ * rows_per_share));
    return f_.compare("icmp eq", f_.binary("urem", share, narrow(row.index(owners_))), narrow(owner_));
  }

  void prefetch_row(BodyEmitter row) {
    const lir::Access& target = body_.kernel.only_store().access;
    const Int bytes =
        std::min(width_ * static_cast<Int>(size_of(kernel_.buffers[target.buffer])), max_prefetched_bytes);
    const Operand is_mine = is_owned(row);
    const Operand start = f_.select(is_mine, row.with(body_.group, 0).address(target), f_.zeros(bytes));
    for (Int line = 0; line < bytes; line += 64) f_.prefetch(f_.address(start, i8, line));
  }

  void combine_row(BodyEmitter row) {
    const auto combine = [&] {
      for_each_group(f_, row, body_.group, kernel_.extents[last_], lanes_, 0,
                     BodyEmitter(row).index(body_.kernel.extents[last_]),
                     [](BodyEmitter& group, const Operand&) { group.store(); });
    };
    if (owners_ == 1) return combine();
    f_.when(is_owned(row), combine);
  }

  const Kernel& kernel_;
  const int last_;
  const Int width_;
  const int lanes_;
  const lir::Vectorized body_;
  const Expr owners_;
  const int task_axes_;
  Function f_;
  Operand owner_;
};

}  // namespace

Schedule schedule_combining(const Kernel& kernel, const Target& target) {
  return CombiningSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
