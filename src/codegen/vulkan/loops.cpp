// Elementwise kernels and reductions, in the forms that `gpu/loops.hpp` chooses.
#include "codegen/gpu/loops.hpp"

#include "codegen/vulkan/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::vulkan {
namespace {

using lir::Instruction, lir::Kernel;

// Of the square that a workgroup transposes.
constexpr int square_side = 32;

/// A thread's part of a reduction, for each lane.
class Total {
 public:
  Total(Shader& shader, const Instruction& reduction, Expr terms, int lanes)
      : reduction_(&reduction),
        parts_(variables(lanes, literal(shader, identity_of(reduction.op, reduction.dtype), reduction.dtype))) {
    if (is_long_sum(reduction, terms)) lost_ = variables(lanes, shader.number(0, DType::f32));
  }

  void accumulate(Body& body, const Value& exists) const {
    for (const int term : reduction_->operands) {
      for (int lane = 0; const Variable& part : parts_) {
        const Value old = part.get();
        if (lost_.empty()) {
          part.set(select(exists, body.with_term(*reduction_, term, old, lane), old));
        } else {
          part.set(add_compensated(old, select(exists, body.value(term, lane), 0), lost_[lane]));
        }
        ++lane;
      }
    }
  }
  Values values() const { return values_of(parts_); }

 private:
  const Instruction* reduction_;
  Variables parts_;
  Variables lost_;
};

class LoopSchedule {
 public:
  LoopSchedule(const gpu::LoopForm& form, const Settings& settings)
      : form_(form),
        kernel_(form.kernel),
        settings_(settings),
        body_(lir::vectorize(kernel_, form.axis, form.lanes)),
        phases_(lir::phases_of(kernel_)),
        outer_(part(body_.kernel.extents, 0, kernel_.outer_axes)),
        inner_(part(body_.kernel.extents, kernel_.outer_axes, kernel_.axes())) {}

  Schedule build() const {
    if (shares_rows(form_)) return share_rows();
    const gpu::Crossing crossing = crossing_of(form_);
    return crossing.loads.empty() ? one_thread_each() : through_shared_memory(crossing);
  }

 private:
  using Visit = std::function<void(Body&, const Value& exists)>;

  /// What the whole row has in common at a level, so that no walk computes it again.
  void compute_row_values(Body& row, std::size_t level) const {
    for (const int id : lir::row_values(kernel_, phases_, level)) row.value(id);
  }

  std::map<int, Total> start_totals(Shader& shader, std::size_t level, Expr terms) const {
    std::map<int, Total> totals;
    for (const int id : phases_.reductions[level])
      totals.emplace(id, Total(shader, kernel_.body[id], terms, form_.lanes));
    return totals;
  }

  /// Visits the groups `first`, `first + step` and so on of a row.
  void walk(KernelShader& shader, Body row, const Value& first, Int step, const std::vector<int>& reductions,
            const Visit& visit) const {
    const Expr count = sym::product(inner_);
    std::optional<Value> furthest;
    for (const int id : gpu::bounds_of(body_, reductions))
      furthest = furthest ? max(*furthest, row.value(id)) : row.value(id);
    const Value end = furthest ? max(min(*furthest, row.index(count)), 0) : row.index(count);
    const Value limit = convert(end, count.range().high < INT32_MAX / 2 ? DType::i32 : DType::i64);
    shader.loop(
        first, limit, step,
        [&](const Value& at) {
          Body group = row.at_offset(at, inner_, kernel_.outer_axes);
          visit(group, 1);
        },
        Unrolling::allowed);
  }

  void compute_alone(KernelShader& shader, Body row) const {
    for (std::size_t level = 0; level < phases_.reductions.size(); ++level) {
      compute_row_values(row, level);
      const std::map<int, Total> totals = start_totals(shader, level, sym::product(inner_));
      walk(shader, row, 0, 1, phases_.reductions[level], [&](Body& group, const Value& exists) {
        for (const auto& [id, total] : totals) total.accumulate(group, exists);
      });
      for (const auto& [id, total] : totals) row.set(id, total.values());
    }
    compute_row_values(row, phases_.reductions.size());
    if (!phases_.inner_stores.empty())
      walk(shader, row, 0, 1, {}, [&](Body& group, const Value&) { group.store_all(phases_.inner_stores); });
    row.store_all(phases_.outer_stores);
  }

  Schedule one_thread_each() const {
    KernelShader shader(kernel_, settings_, kernel_.is<lir::Elementwise>() ? max_threads : max_threads / 2);
    Body sizes(shader, body_, form_.lanes);
    const Expr count = sym::product(outer_);
    const Value own = shader.first_of_workgroup(shader.threads, count) + shader.thread;
    shader.when(own < sizes.index(count), [&] { compute_alone(shader, sizes.at_offset(own, outer_, 0)); });
    return shader.finish({.name = "loops", .workgroups = sym::ceil_div(count, shader.threads)});
  }

  // A workgroup reads a square along one axis and writes it along the other, so that both move whole cache lines.
  Schedule through_shared_memory(const gpu::Crossing& crossing) const {
    KernelShader shader(kernel_, settings_, max_threads);
    const lir::Vectorized scalar = lir::vectorize(kernel_, std::nullopt, 1);
    Exprs squares = kernel_.extents;
    for (const int axis : {crossing.axis, *form_.axis}) squares[axis] = sym::ceil_div(squares[axis], square_side);
    Body square = Body(shader, scalar).at_offset(shader.workgroup, squares, 0);
    Values corner;
    for (const Expr& place : ir::coordinates_of(squares)) corner.push_back(square.index(place));

    // Neighbouring threads are neighbours along `along`.
    const auto walk_square = [&](int along, int other, const std::function<void(Body&, const Value&)>& visit) {
      shader.loop(shader.thread / square_side, square_side, shader.threads / square_side, [&](const Value& far) {
        const Value near = shader.thread % square_side;
        Body element(shader, scalar);
        Value exists = 1;
        for (int axis = 0; axis < kernel_.axes(); ++axis) {
          Value place = corner[axis];
          if (axis == along || axis == other) {
            const Value extent = element.index(kernel_.extents[axis]);
            place = convert(place, DType::i64) * square_side + (axis == along ? near : far);
            exists = both(exists, place < extent);
          }
          element = element.with(kernel_.coordinate(axis), place);
        }
        const Value slot = along == crossing.axis ? far * (square_side + 1) + near : near * (square_side + 1) + far;
        shader.when(exists, [&] { visit(element, slot); });
      });
    };
    const auto type_of = [&](int id) { return register_type(kernel_.body[id].dtype); };
    std::map<int, Shared> held;
    for (const int id : crossing.loads)
      held.emplace(id, shader.allocate_shared(square_side * (square_side + 1) * words_in(type_of(id))));
    walk_square(crossing.axis, *form_.axis, [&](Body& element, const Value& slot) {
      for (const auto& [id, memory] : held) memory.store(slot * words_in(type_of(id)), element.value(id));
    });
    shader.barrier();
    walk_square(*form_.axis, crossing.axis, [&](Body& element, const Value& slot) {
      for (const auto& [id, memory] : held) element.set(id, {memory.load(slot * words_in(type_of(id)), type_of(id))});
      element.store_all(phases_.outer_stores);
    });
    return shader.finish({.name = "transposing", .workgroups = sym::product(squares)});
  }

  Values combined(const Instruction& reduction, Values parts, const gpu::RowSharing& sharing) const {
    const Combine combine = combining_by(reduction.op, reduction.dtype);
    for (; sharing.lanes_are_inner && parts.size() > 1; parts.pop_back()) parts[0] = combine(parts[0], parts.back());
    return across_row(parts, {sharing.threads, sharing.abreast}, combine);
  }

  Schedule share_rows() const {
    const gpu::RowSharing sharing = row_sharing_of(form_, outer_, inner_, max_threads);
    const auto [threads, abreast, rows_per_workgroup, is_held, lanes_are_inner] = sharing;
    KernelShader shader(kernel_, settings_, threads * rows_per_workgroup);
    const Expr rows = sym::product(outer_);
    const Expr groups = sym::product(inner_);

    // Spare threads repeat the last row and the last group, since they must take part in the shuffles.
    Body sizes(shader, body_, form_.lanes);
    const Value member = convert(shader.thread / abreast % threads, DType::i32);
    const Value number = shader.first_of_workgroup(rows_per_workgroup, rows) +
                         (shader.thread / (threads * abreast) * abreast + shader.thread % abreast);
    Body row = sizes.at_offset(min(number, sizes.index(rows - 1)), outer_, 0);
    compute_row_values(row, 0);
    std::vector<Body> held;
    for (Int first = 0; is_held && first < *groups.constant(); first += threads)
      held.push_back(row.at_offset(min(member + first, *groups.constant() - 1), inner_, kernel_.outer_axes));
    const auto walk_row = [&](const std::vector<int>& reductions, const Visit& visit) {
      if (!sharing.is_held) return walk(shader, row, member, sharing.threads, reductions, visit);
      for (Int left = *groups.constant(); Body & group : held) {
        visit(group, left >= sharing.threads ? 1 : member < left);
        left -= sharing.threads;
      }
    };

    for (std::size_t level = 0; level < phases_.reductions.size(); ++level) {
      const std::map<int, Total> totals = start_totals(shader, level, sym::ceil_div(groups, threads));
      walk_row(phases_.reductions[level], [&](Body& group, const Value& exists) {
        for (const auto& [id, total] : totals) total.accumulate(group, exists);
      });
      for (const auto& [id, total] : totals) row.set(id, combined(kernel_.body[id], total.values(), sharing));
      compute_row_values(row, level + 1);
      for (int id = 0; id < std::ssize(kernel_.body); ++id) {
        if (phases_.is_inner[id] || phases_.level[id] != static_cast<int>(level) + 1) continue;
        for (Body& group : held) group.set(id, row.values(id));
      }
    }

    shader.when(number < sizes.index(rows), [&] {
      for (Body& group : held) group.prepare(phases_.inner_stores);
      if (!phases_.inner_stores.empty()) {
        walk_row({}, [&](Body& group, const Value& exists) {
          shader.when(exists, [&] { group.store_all(phases_.inner_stores); });
        });
      }
      if (!phases_.outer_stores.empty()) shader.when(member == 0, [&] { row.store_all(phases_.outer_stores); });
    });
    return shader.finish({.name = "rows", .workgroups = sym::ceil_div(rows, rows_per_workgroup)});
  }

  const gpu::LoopForm& form_;
  const Kernel& kernel_;
  const Settings& settings_;
  const lir::Vectorized body_;
  const lir::Phases phases_;
  const Exprs outer_;
  const Exprs inner_;
};

}  // namespace

Schedule schedule_loops(const Kernel& kernel, const Settings& settings) {
  const gpu::LoopForm form = gpu::loop_form_of(kernel);
  return LoopSchedule(form, settings).build();
}

}  // namespace ferrule::vulkan
