// Elementwise kernels and reductions.
//
// Lanes run along the last outer axis or the last inner one, whichever is contiguous. Along an outer axis, each lane
// has a reduction of its own, as pooling and depthwise convolution want. Along an inner one, the lanes share a
// reduction and are combined at its end, as softmax and the norms want.
#include <algorithm>
#include <map>

#include "codegen/cpu/lanes.hpp"
#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"
#include "kernel/register_tile.hpp"

namespace ferrule::cpu {
namespace {

using lir::Instruction;
using lir::Kernel;

// Small enough to balance the threads, large enough that finding a task's position costs nothing.
constexpr Int task_elements = 2048;
// Windows with no more taps than this are unrolled, which lets their guards be hoisted.
constexpr Int max_unrolled_taps = 9;
// A longer row's values are computed again, not kept: they would no longer be in the cache.
constexpr Int max_kept_elements = 1 << 16;
// Each lane of a long sum adds this many terms in f32 before it pays for an addition in f64.
constexpr Int block_terms = 16;
// A shorter row is mostly border, so a second copy of the body for its interior is not worth compiling.
constexpr Int least_groups_for_interior = 4;

// A result of this size would have left every cache before it is read. Writing past them saves reading its old value.
constexpr Int streamed_bytes = 64 << 20;
constexpr Int streamed_alignment = 32;
constexpr Int prefetch_distance = 4096;

/// A reduction waits for its last addition, so it is given several registers' worth of lanes to work on.
int lanes_for(const Kernel& kernel, std::optional<int> axis, bool is_tiled, const Target& target) {
  if (!axis) return 1;
  const Expr extent = kernel.extents[*axis];
  if (extent.range().high < target.lanes)
    return static_cast<int>(std::bit_floor<std::uint64_t>(std::max<Int>(extent.range().high, 1)));
  const bool scans_lanes = kernel.has(Instruction::Kind::scan) && *axis >= kernel.outer_axes;
  const bool is_light = kernel.is<lir::Row>() && cost_of(kernel.body) < 64 && !scans_lanes && !is_tiled;
  for (const int registers : {4, 2}) {
    if (is_light && extent.divisor() % (registers * target.lanes) == 0) return registers * target.lanes;
  }
  // A lone polynomial waits for each of its steps too, and is too long for the processor to overlap with the next.
  const auto polynomials = std::ranges::count_if(kernel.body, [](const Instruction& each) {
    return each.kind == Instruction::Kind::scalar && each.op >= Scalar::exp && each.op <= Scalar::atanh &&
           each.dtype != DType::f64;
  });
  const bool takes_pairs = kernel.is<lir::Elementwise>() && polynomials == 1 && target.registers >= 32 &&
                           extent.divisor() % (2 * target.lanes) == 0;
  return takes_pairs ? 2 * target.lanes : target.lanes;
}

class LoopSchedule {
 public:
  LoopSchedule(const Kernel& kernel, std::optional<int> axis, bool is_tiled, const Target& target)
      : kernel_(kernel),
        axis_(axis),
        lanes_(lanes_for(kernel, axis_, is_tiled, target)),
        body_(lir::vectorize(kernel, axis_, lanes_)),
        phases_(lir::phases_of(kernel)),
        lanes_are_outer_(axis_ && *axis_ < kernel.outer_axes),
        f_(target) {}

  Schedule build() {
    Exprs task_extents = ir::part(body_.kernel.extents, 0, kernel_.outer_axes);
    Int groups_per_task = 1;
    if (lanes_are_outer_) {
      groups_per_task =
          std::max<Int>(task_elements / lanes_ / std::max<Int>(static_cast<Int>(sym::estimate(inner_size())), 1), 1);
      task_extents.back() = sym::ceil_div(task_extents.back(), groups_per_task);
    }
    plan_kept_values();
    plan_streaming();

    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter emitter(f_, body_, lanes_);
      const Operands position = split_task(f_, emitter, task, task_extents);
      const int fixed_axes = kernel_.outer_axes - (lanes_are_outer_ ? 1 : 0);
      const BodyEmitter outside =
          emitter.with(ir::coordinates_of(std::span(kernel_.extents).first(fixed_axes)), position);
      if (!lanes_are_outer_) return compute(outside);
      const Operand first = f_.mul(position.back(), groups_per_task);
      const Operand limit = f_.min(f_.add(first, groups_per_task), emitter.index(body_.kernel.extents[*axis_]));
      compute_groups(outside, first, limit);
    });
    if (streams_) f_.when(*streams_, [&] { f_.fence(); });
    const Expr groups = lanes_are_outer_ ? sym::min(body_.kernel.extents[*axis_], groups_per_task) : 1;
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task = groups * inner_size() * cost_of(kernel_.body) * std::max(lanes_ / 16, 1) + 20,
            .scratch_bytes = kept_row_bytes_ * Int{std::ssize(kept_)}};
  }

 private:
  Expr inner_size() const { return sym::product(std::span(body_.kernel.extents).subspan(kernel_.outer_axes)); }

  void plan_kept_values() {
    if (lanes_are_outer_ || !axis_ || kernel_.axes() != kernel_.outer_axes + 1 ||
        kernel_.extents.back().range().low > max_kept_elements)
      return;
    for (std::size_t walk = 0; walk < phases_.reused.size(); ++walk) {
      for (const int id : phases_.reused[walk]) {
        const Instruction& instruction = kernel_.body[id];
        if (instruction.kind == Instruction::Kind::scalar && register_type(instruction.dtype) == f32)
          kept_.emplace_back(id, walk);
      }
    }
    kept_row_bytes_ = body_.kernel.extents.back() * (lanes_ * 4);
  }

  bool can_stream(const lir::Store& store) const {
    const auto element_bytes = static_cast<Int>(size_of(kernel_.buffers[store.access.buffer]));
    return store.is_plain() && lanes_ * element_bytes >= streamed_alignment &&
           body_.stride_of(store.access.offset) == 1 &&
           body_.first_lane(store.access.offset).divisor() * element_bytes % streamed_alignment == 0;
  }

  void plan_streaming() {
    const bool stores_each = kernel_.is<lir::Elementwise>() || (!phases_.inner_stores.empty() && !lanes_are_outer_);
    if (!f_.target.is_x86() || !stores_each) return;
    Expr bytes = 0;
    for (int number = 0; const lir::Store& store : body_.kernel.stores) {
      if (can_stream(store)) {
        streamed_stores_.push_back(number);
        bytes += sym::product(kernel_.extents) * static_cast<Int>(size_of(kernel_.buffers[store.access.buffer]));
      }
      ++number;
    }
    if (bytes.range().high < streamed_bytes) return;
    streams_ = f_.compare("icmp sge", BodyEmitter(f_, body_, lanes_).index(bytes), streamed_bytes);
    for (const int number : streamed_stores_) {
      const Operand start = f_.argument(kernel_.stores[number].access.buffer, pointer);
      const Operand misalignment = f_.binary("and", f_.convert("ptrtoint", start, "i64"), streamed_alignment - 1);
      streams_ = f_.binary("and", *streams_, f_.compare("icmp eq", misalignment, 0));
    }
  }

  /// In a row's second walk, this keeps memory busy while what is in the cache is worked on.
  void prefetch_ahead(BodyEmitter& emitter) {
    if (!streams_ || kernel_.has(Instruction::Kind::check)) return;
    for (const lir::Access& access : loads_of(body_.kernel.body)) {
      if (body_.stride_of(access.offset) != 1 || kernel_.constant_bytes[access.buffer] > 0) continue;
      const Int bytes = lanes_ * static_cast<Int>(size_of(kernel_.buffers[access.buffer]));
      for (Int line = 0; line < bytes; line += 64)
        f_.prefetch(f_.address(emitter.address(access), i8, prefetch_distance + line));
    }
  }

  void store(BodyEmitter& emitter, const std::vector<int>& stores) {
    // One may write over what another has yet to load.
    for (const int number : stores) emitter.value(kernel_.stores[number].value);
    for (const int number : stores) {
      const lir::Store& store = body_.kernel.stores[number];
      if (!streams_ || emitter.mask() || std::ranges::count(streamed_stores_, number) == 0) {
        emitter.store(store);
        continue;
      }
      const Operand lanes = emitter.stored_lanes(store);
      const Operand to = emitter.address(store.access);
      f_.when(*streams_, [&] { f_.stream(lanes, to); }, [&] { f_.store(lanes, to); });
    }
  }

  Operand kept_address(BodyEmitter& emitter, std::size_t slot) {
    return f_.address(f_.scratch, i8,
                      emitter.index(kept_row_bytes_ * static_cast<Int>(slot) + body_.group * (lanes_ * 4)));
  }

  /// With `end_block`, the lanes' axis is walked in blocks, and that follows each.
  void for_each_inner(const BodyEmitter& outside, int axis, const std::function<void(BodyEmitter&)>& visit,
                      const std::function<void()>& end_block) {
    BodyEmitter emitter = outside;
    if (axis == kernel_.axes()) return visit(emitter);
    if (axis == axis_) {
      const Operand groups = emitter.index(body_.kernel.extents[axis]);
      const auto visit_groups = [&](const Operand& first, const Operand& limit) {
        for_each_group(f_, emitter, body_.group, kernel_.extents[axis], lanes_, first, limit,
                       [&](BodyEmitter& group, const Operand&) { visit(group); });
      };
      if (!end_block) return visit_groups(0, groups);
      return f_.loop(0, groups, block_terms, [&](const Operand& first) {
        visit_groups(first, f_.min(f_.add(first, block_terms), groups));
        end_block();
      });
    }
    const auto step = [&](const Operand& i) {
      for_each_inner(emitter.with(kernel_.coordinate(axis), i), axis + 1, visit, end_block);
    };
    const auto taps = sym::product(std::span(kernel_.extents).subspan(axis)).constant();
    if (!taps || *taps == 0 || *taps > max_unrolled_taps || cost_of(kernel_.body) > 64)
      return f_.loop(0, emitter.index(kernel_.extents[axis]), 1, step);
    for (Int i = 0; i < *kernel_.extents[axis].constant(); ++i) step(i);
  }

  /// One walk over the inner axes, which updates an accumulator for each of `combined`.
  Operands walk(const BodyEmitter& outside, std::size_t number, const std::vector<int>& combined, bool stores) {
    const auto start = [&](Scalar op, DType dtype) {
      return f_.splat(constant(identity_of(op, dtype), dtype), lanes_);
    };
    std::vector<Variable> totals;
    std::map<std::size_t, Variable> block_sums;
    for (const int id : combined) {
      const Instruction& instruction = kernel_.body[id];
      const bool is_long = is_long_sum(instruction, inner_size());
      if (is_long && axis_ && !lanes_are_outer_ && !stores)
        block_sums.emplace(totals.size(), f_.variable(start(Scalar::add, DType::f32)));
      totals.push_back(f_.variable(start(instruction.op, is_long ? DType::f64 : instruction.dtype)));
    }
    const std::function<void()> add_block_sums = [&] {
      for (const auto& [i, sum] : block_sums) {
        f_.set(totals[i], f_.binary("fadd", f_.get(totals[i]), f_.convert("fpext", f_.get(sum), "double")));
        f_.set(sum, start(Scalar::add, DType::f32));
      }
    };
    const auto in_own_type = [&](std::size_t i, const Operand& total) {
      return f_.convert("fptrunc", total, register_type(kernel_.body[combined[i]].dtype).element);
    };
    const auto visit = [&](BodyEmitter& emitter) {
      for (std::size_t slot = 0; slot < kept_.size(); ++slot) {
        const auto [id, computed_in] = kept_[slot];
        if (computed_in < number) emitter.set(id, f_.load(f32.times(lanes_), kept_address(emitter, slot)));
      }
      for (std::size_t slot = 0; slot < kept_.size(); ++slot) {
        const auto [id, computed_in] = kept_[slot];
        if (computed_in == number) f_.store(f_.splat(emitter.value(id), lanes_), kept_address(emitter, slot));
      }
      for (std::size_t i = 0; i < combined.size(); ++i) {
        const Variable& total = block_sums.contains(i) ? block_sums.at(i) : totals[i];
        const Operand before = f_.get(total);
        if (stores && !lanes_are_outer_) {
          const Operand running = emitter.scan_lanes(combined[i], before);
          f_.set(total, f_.extract(running, lanes_ - 1));
          emitter.set(combined[i], in_own_type(i, running));
          continue;
        }
        const Operand after = emitter.accumulate(combined[i], before);
        f_.set(total, emitter.mask() && !lanes_are_outer_ ? f_.select(*emitter.mask(), after, before) : after);
        emitter.set(combined[i], in_own_type(i, after));
      }
      if (number == 1) prefetch_ahead(emitter);
      if (stores) store(emitter, phases_.inner_stores);
    };
    for_each_inner(outside, kernel_.outer_axes, visit, block_sums.empty() ? nullptr : add_block_sums);
    Operands results;
    for (std::size_t i = 0; i < totals.size(); ++i) results.push_back(in_own_type(i, f_.get(totals[i])));
    return results;
  }

  /// Everything for one position along the outer axes.
  void compute(BodyEmitter emitter) {
    std::vector<int> scans;
    for (int id = 0; id < std::ssize(kernel_.body); ++id) {
      if (kernel_.body[id].kind == Instruction::Kind::scan) scans.push_back(id);
    }
    for (std::size_t number = 0; number <= phases_.reductions.size(); ++number) {
      // What a row shares is computed before its walk.
      for (const int id : lir::row_values(kernel_, phases_, number)) emitter.value(id);
      if (number == phases_.reductions.size()) break;
      const std::vector<int>& reductions = phases_.reductions[number];
      const Operands totals = walk(emitter, number, reductions, false);
      for (std::size_t i = 0; i < totals.size(); ++i) {
        const Instruction& reduction = kernel_.body[reductions[i]];
        emitter.set(reductions[i],
                    lanes_are_outer_ ? totals[i] : across_lanes(f_, reduction.op, reduction.dtype, totals[i]));
      }
    }
    if (kernel_.is<lir::Elementwise>()) prefetch_ahead(emitter);
    if (!phases_.inner_stores.empty()) walk(emitter, phases_.reductions.size(), scans, true);
    store(emitter, phases_.outer_stores);
  }

  /// Groups `first` to `limit` of the last outer axis.
  void compute_groups(const BodyEmitter& outside, const Operand& first, const Operand& limit) {
    const Expr extent = kernel_.extents[*axis_];
    const bool is_wide = lanes_ > 1 && extent.range().high >= least_groups_for_interior * lanes_;
    std::optional<Interior> interior = is_wide ? interior_of(body_) : std::nullopt;
    if (!interior) {
      return for_each_group(f_, outside, body_.group, extent, lanes_, first, limit,
                            [&](BodyEmitter& group, const Operand&) { compute(group); });
    }
    // A last, short group shares the border's code.
    const Expr lanes_left = extent - body_.group * lanes_;
    const bool has_short_group = sym::mod(extent, lanes_) != 0;
    if (has_short_group) interior->guards.push_back(lanes_left - lanes_);
    f_.loop(first, limit, 1, [&](const Operand& number) {
      BodyEmitter group = outside.with(body_.group, number);
      f_.when(
          *group.passes(interior->guards), [&] { compute(group.for_body(interior->body)); },
          [&] { compute(has_short_group ? group.with_lanes(BodyEmitter(group).index(lanes_left)) : group); });
    });
  }

  const Kernel& kernel_;
  const std::optional<int> axis_;
  const int lanes_;
  const lir::Vectorized body_;
  const lir::Phases phases_;
  const bool lanes_are_outer_;
  /// Values that one walk leaves in scratch memory for later ones, each with that walk's number.
  std::vector<std::pair<int, std::size_t>> kept_;
  Expr kept_row_bytes_ = 0;
  std::optional<Operand> streams_;  ///< Whether this run writes past the caches, if any could.
  std::vector<int> streamed_stores_;
  Function f_;
};

}  // namespace

void for_each_group(Function& f, const BodyEmitter& outside, Expr group, Expr extent, int lanes, const Operand& first,
                    const Operand& limit, const std::function<void(BodyEmitter&, const Operand&)>& body) {
  BodyEmitter emitter = outside;
  const Operand whole = emitter.index(sym::floor_div(extent, lanes));
  const Expr left_over = sym::mod(extent, lanes);
  if (sym::floor_div(extent, lanes) != 0) {
    f.loop(first, left_over == 0 ? limit : f.min(limit, whole), 1, [&](const Operand& number) {
      BodyEmitter inside = emitter.with(group, number);
      body(inside, number);
    });
  }
  if (left_over == 0) return;
  f.when(f.less(whole, limit), [&] {
    BodyEmitter inside = emitter.with(group, whole).with_lanes(BodyEmitter(emitter).index(left_over));
    body(inside, whole);
  });
}

Operands split_task(Function& f, BodyEmitter& emitter, Operand task, const Exprs& extents) {
  Operands position(extents.size(), 0);
  for (std::size_t axis = extents.size(); axis-- > 0;) {
    if (extents[axis] == 1) continue;
    const bool is_leading = sym::product(std::span(extents).first(axis)) == 1;
    const Operand extent = emitter.index(extents[axis]);
    position[axis] = is_leading ? task : f.binary("urem", task, extent);
    if (!is_leading) task = f.binary("udiv", task, extent);
  }
  return position;
}

Schedule schedule_loops(const Kernel& given, const Target& target) {
  if (given.is_atomic()) return schedule_combining(given, target);
  for (const auto special : {schedule_window, schedule_interleaved, schedule_transposing}) {
    if (auto schedule = given.stores.size() == 1 ? special(given, target) : std::nullopt) return std::move(*schedule);
  }
  // A few channels cannot fill the lanes, so the pixels do.
  const int last = given.outer_axes - 1;
  const bool has_few_channels =
      last > 0 && given.extents[last].range().high <= 4 && sym::estimate(given.extents[last - 1]) >= target.lanes;
  // Those of a piece of a concatenation would then be stored one by one.
  const bool is_piece = has_few_channels && given.is<lir::Elementwise>() && given.extents[last] == 4 &&
                        sym::stride_along(given.stores.front().access.offset, given.coordinate(last - 1)) != 4;
  const Kernel kernel = has_few_channels && !is_piece ? with_axes_swapped(given, last - 1) : given;
  const std::optional<int> axis = lir::vector_axis_of(kernel);
  const auto tiled = axis ? with_register_tile(kernel, *axis, target.registers / 4) : std::nullopt;
  if (auto schedule = axis == last ? schedule_strips(tiled.value_or(kernel), target) : std::nullopt)
    return std::move(*schedule);
  return LoopSchedule(tiled.value_or(kernel), axis, tiled.has_value(), target).build();
}

}  // namespace ferrule::cpu
