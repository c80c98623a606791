// Reductions and scans down the columns of a wide matrix, and so one row times a row-major matrix.
//
// Walking down one column at a time would take a cache line from each of many pages, which no prefetcher follows. So a
// task takes a wide strip of columns, keeps its totals in scratch memory, and reads a few rows of it at a time. Each
// column still meets its terms in order, so the width of the strips does not change the result.
#include <algorithm>
#include <map>

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

using lir::Instruction;
using lir::Kernel;

// The totals stay in the first-level cache.
constexpr Int max_total_bytes = 16 << 10;
constexpr Int least_columns = 128;
// With fewer rows, the hardware follows each of them.
constexpr double least_rows = 32;
constexpr int rows_at_once = 4;
constexpr int max_cost = 64;

class StripSchedule {
 public:
  StripSchedule(const Kernel& kernel, const lir::Phases& phases, const Target& target)
      : kernel_(kernel),
        phases_(phases),
        axis_(kernel.outer_axes - 1),
        lanes_(target.lanes),
        body_(lir::vectorize(kernel, axis_, lanes_)),
        inner_(ir::part(kernel.extents, kernel.outer_axes, kernel.axes())),
        f_(target) {
    for (int id = 0; id < std::ssize(kernel.body); ++id) {
      const Instruction::Kind kind = kernel.body[id].kind;
      if (kind == Instruction::Kind::reduce || kind == Instruction::Kind::scan) combined_.push_back(id);
    }
  }

  Schedule build() {
    Exprs task_extents = ir::part(body_.kernel.extents, 0, kernel_.outer_axes);
    const Expr groups = task_extents.back();
    const Expr matrices = sym::max(sym::product(std::span(task_extents).first(axis_)), 1);
    const Int most_groups = std::max<Int>(max_total_bytes / group_bytes(), least_columns / lanes_);
    const Expr threads = thread_count(kernel_);
    const Expr wanted = sym::min(sym::ceil_div(threads, matrices), sym::ceil_div(groups, least_columns / lanes_));
    const Expr strips = task_extents.back() = sym::round_up(sym::ceil_div(groups, most_groups), sym::max(wanted, 1));

    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter sizes(f_, body_, lanes_);
      const Operands position = split_task(f_, sizes, task, task_extents);
      const auto start_of = [&](const Operand& strip) {
        return f_.binary("udiv", f_.mul(strip, sizes.index(groups)), sizes.index(strips));
      };
      first_ = start_of(position.back());
      limit_ = start_of(f_.add(position.back(), 1));
      compute(sizes.with(ir::coordinates_of(std::span(kernel_.extents).first(axis_)), position));
    });
    return {
        .llvm_ir = f_.text(),
        .tasks = sym::product(task_extents),
        .cycles_per_task = sym::ceil_div(groups, sym::max(strips, 1)) * sym::product(inner_) * cost_of(kernel_.body),
        .scratch_bytes = most_groups * group_bytes()};
  }

 private:
  DType held_in(int id) const {
    return is_long_sum(kernel_.body[id], sym::product(inner_)) ? DType::f64 : kernel_.body[id].dtype;
  }
  int storing_walk() const { return static_cast<int>(phases_.reductions.size()); }
  int walk_of(int id) const {
    return kernel_.body[id].kind == Instruction::Kind::scan ? storing_walk() : phases_.level[id] - 1;
  }
  Type total_type(int id) const { return register_type(held_in(id)).times(lanes_); }
  Operand in_own_type(int id, const Operand& total) {
    return f_.convert("fptrunc", total, register_type(kernel_.body[id].dtype).element);
  }
  /// Each total has room for the widest type.
  Int group_bytes() const { return std::ssize(combined_) * lanes_ * 8; }

  void across_strip(const BodyEmitter& outside, const std::function<void(BodyEmitter&, const Operands&)>& visit) {
    // A strip may be empty, and must then leave the short last group to its neighbour.
    f_.when(f_.less(first_, limit_), [&] {
      for_each_group(f_, outside, body_.group, kernel_.extents[axis_], lanes_, first_, limit_,
                     [&](BodyEmitter& group, const Operand& number) {
                       const Operand start = f_.address(f_.scratch, i8, f_.mul(f_.sub(number, first_), group_bytes()));
                       Operands places;
                       for (Int i = 0; i < std::ssize(combined_); ++i)
                         places.push_back(f_.address(start, i64, i * lanes_));
                       visit(group, places);
                     });
    });
  }

  void store(BodyEmitter& emitter, const std::vector<int>& stores) {
    // One may write over what another has yet to load.
    for (const int number : stores) emitter.value(kernel_.stores[number].value);
    for (const int number : stores) emitter.store(body_.kernel.stores[number]);
  }

  /// Gives a group what the walks before this one have found.
  void recall(BodyEmitter& group, const Operands& places, int walk) {
    for (std::size_t i = 0; i < combined_.size(); ++i) {
      const int id = combined_[i];
      if (walk_of(id) < walk) group.set(id, in_own_type(id, f_.load(total_type(id), places[i])));
    }
    for (int id = 0; id < std::ssize(kernel_.body) && walk > 0; ++id) {
      if (!phases_.is_inner[id] && phases_.level[id] <= walk && phases_.level[id] > 0) group.value(id);
    }
  }

  void add_rows(BodyEmitter outside, int walk, const Operand& first, int count) {
    std::vector<Operands> rows;
    for (int i = 0; i < count; ++i) rows.push_back(split_task(f_, outside, f_.add(first, i), inner_));
    across_strip(outside, [&](BodyEmitter& group, const Operands& places) {
      recall(group, places, walk);
      std::map<std::size_t, Operand> totals;
      for (std::size_t i = 0; i < combined_.size(); ++i) {
        if (walk_of(combined_[i]) == walk) totals[i] = f_.load(total_type(combined_[i]), places[i]);
      }
      for (const Operands& row : rows) {
        BodyEmitter element = group.with(ir::coordinates_of(inner_, kernel_.outer_axes), row);
        for (auto& [i, total] : totals) {
          total = element.accumulate(combined_[i], total);
          element.set(combined_[i], in_own_type(combined_[i], total));
        }
        if (walk == storing_walk()) store(element, phases_.inner_stores);
      }
      for (const auto& [i, total] : totals) f_.store(total, places[i]);
    });
  }

  void compute(BodyEmitter outside) {
    across_strip(outside, [&](BodyEmitter&, const Operands& places) {
      for (std::size_t i = 0; const int id : combined_)
        f_.store(f_.splat(constant(identity_of(kernel_.body[id].op, held_in(id)), held_in(id)), lanes_), places[i++]);
    });
    const Expr rows = sym::product(inner_);
    const Operand whole = outside.index(rows - sym::mod(rows, rows_at_once));
    for (int walk = 0; walk < storing_walk() + (phases_.inner_stores.empty() ? 0 : 1); ++walk) {
      f_.loop(0, whole, rows_at_once, [&](const Operand& row) { add_rows(outside, walk, row, rows_at_once); });
      if (sym::mod(rows, rows_at_once) != 0)
        f_.loop(whole, outside.index(rows), 1, [&](const Operand& row) { add_rows(outside, walk, row, 1); });
    }
    if (phases_.outer_stores.empty()) return;
    across_strip(outside, [&](BodyEmitter& group, const Operands& places) {
      recall(group, places, storing_walk());
      store(group, phases_.outer_stores);
    });
  }

  const Kernel& kernel_;
  const lir::Phases& phases_;
  const int axis_;
  const int lanes_;
  const lir::Vectorized body_;
  const Exprs inner_;
  std::vector<int> combined_;  ///< The reductions, or the scan.
  Function f_;
  Operand first_;  ///< The strip's groups of lanes.
  Operand limit_;
};

}  // namespace

std::optional<Schedule> schedule_strips(const Kernel& kernel, const Target& target) {
  if (!kernel.is<lir::Row>() || kernel.outer_axes == 0 || cost_of(kernel.body) > max_cost ||
      sym::estimate(sym::product(kernel.inner_extents())) < least_rows ||
      kernel.extents[kernel.outer_axes - 1].range().high < least_columns) {
    return std::nullopt;
  }
  const lir::Phases phases = lir::phases_of(kernel);
  const auto crosses_rows = [&](const lir::Access& load) {
    const Expr across = kernel.coordinate(kernel.outer_axes - 1);
    const auto step = sym::stride_along(load.offset, kernel.coordinate(kernel.axes() - 1));
    return load.guards.empty() && sym::stride_along(load.offset, across) == 1 && step &&
           std::abs(step->constant().value_or(least_columns)) >= least_columns;
  };
  if (std::ranges::none_of(loads_of(kernel.body), crosses_rows)) return std::nullopt;
  return StripSchedule(kernel, phases, target).build();
}

}  // namespace ferrule::cpu
