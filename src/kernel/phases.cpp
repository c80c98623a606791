#include "kernel/phases.hpp"

#include <algorithm>

#include "graph/graph.hpp"

namespace ferrule::lir {

using Kind = Instruction::Kind;

namespace {

/// From 1 for lanes that are neighbours in memory, to -1 for those that each have a cache line of their own.
double merit_of(Expr offset, Expr along) {
  if (sym::stride_along(offset, along) == 1) return 1;
  constexpr Int steps = 8;
  const auto at = [&](Int position) { return sym::substitute(offset, sym::replacing(along, position)); };
  const auto distance = (at(steps) - at(0)).constant();
  return distance && std::abs(*distance) <= 3 * steps && offset.depends_on(along) ? 0.5 : -1;
}

}  // namespace

Phases phases_of(const Kernel& kernel) {
  const Exprs inner = ir::part(ir::coordinates_of(kernel.extents), kernel.outer_axes, kernel.axes());
  Phases phases{.is_inner = varies_with(kernel, inner)};
  const int count = static_cast<int>(kernel.body.size());
  for (int id = 0; id < count; ++id) {
    int level = 0;
    for (const int operand : kernel.body[id].dependencies()) level = std::max(level, phases.level[operand]);
    if (kernel.body[id].kind == Kind::reduce) {
      phases.reductions.resize(std::max<std::size_t>(phases.reductions.size(), level + 1));
      phases.reductions[level++].push_back(id);
    }
    phases.level.push_back(level);
  }
  std::vector<int> stored;
  for (int number = 0; const Store& store : kernel.stores) {
    const bool is_inner =
        std::ranges::any_of(inner, [&](Expr along) { return store.access.offset.depends_on(along); }) ||
        std::ranges::any_of(store.dependencies(), [&](int id) { return phases.is_inner[id]; });
    (is_inner ? phases.inner_stores : phases.outer_stores).push_back(number++);
    stored = joined(stored, store.dependencies());
  }

  // Each value is computed in the first walk that needs it.
  const int last = static_cast<int>(phases.reductions.size());
  std::vector<int> first_walk(count, last);
  std::vector<int> last_walk(count, 0);
  for (const int id : stored) last_walk[id] = last;
  for (int id = count; id-- > 0;) {
    const int walk = kernel.body[id].kind == Kind::reduce ? phases.level[id] - 1 : first_walk[id];
    for (const int operand : kernel.body[id].dependencies()) {
      first_walk[operand] = std::min(first_walk[operand], walk);
      last_walk[operand] = std::max(last_walk[operand], walk);
    }
  }
  phases.reused.resize(last + 1);
  for (int id = 0; id < count; ++id) {
    if (phases.is_inner[id] && last_walk[id] > first_walk[id]) phases.reused[first_walk[id]].push_back(id);
  }
  return phases;
}

bool is_long_sum(const Instruction& reduction, Expr terms) {
  const bool is_held_in_f32 = reduction.dtype == DType::f32 || is_half(reduction.dtype);
  if (reduction.pair != 0) return is_held_in_f32 && is_long_depth(terms * Int{std::ssize(reduction.operands)});
  return reduction.op == Scalar::add && is_held_in_f32 &&
         terms.range().high > max_plain_terms / std::ssize(reduction.operands);
}

bool is_long_depth(Expr terms) { return terms.range().high > 16 * max_plain_terms; }

std::vector<int> row_values(const Kernel& kernel, const Phases& phases, std::size_t level) {
  std::vector<int> values;
  for (int id = 0; id < std::ssize(kernel.body) && kernel.is<Row>(); ++id) {
    if (!phases.is_inner[id] && phases.level[id] == static_cast<int>(level)) values.push_back(id);
  }
  return values;
}

std::optional<int> bound_of(const Kernel& kernel, const Instruction& reduction) {
  const auto operand_of = [&](const Instruction& user, int position) { return kernel.body[user.operands[position]]; };
  const auto is = [](const Instruction& x, Scalar op) { return x.kind == Kind::scalar && x.op == op; };
  if (reduction.op != Scalar::add || kernel.axes() != kernel.outer_axes + 1) return std::nullopt;
  const Instruction term = operand_of(reduction, 0);
  if (reduction.operands.size() > 1 || !is(term, Scalar::select) || !is(operand_of(term, 0), Scalar::lt))
    return std::nullopt;
  const Instruction test = operand_of(term, 0);
  const Instruction otherwise = operand_of(term, 2);
  const Expr along = kernel.coordinate(kernel.outer_axes);
  const bool is_bounded = otherwise.kind == Kind::constant && to_double(otherwise.number, otherwise.dtype) == 0 &&
                          operand_of(test, 0).kind == Kind::index && operand_of(test, 0).access.offset == along &&
                          !varies_with(kernel, {&along, 1})[test.operands[1]];
  return is_bounded ? std::optional(test.operands[1]) : std::nullopt;
}

std::optional<Int> combined_row_width(const Kernel& kernel) {
  if (!kernel.is_atomic() || kernel.axes() == 0) return std::nullopt;
  const Store& store = kernel.only_store();
  const Expr column = kernel.coordinate(kernel.axes() - 1);
  const Expr start = store.access.offset - column;
  const Int width = kernel.extents.back().constant().value_or(0);
  const std::vector<bool> varies = varies_with(kernel, {&column, 1});
  const auto moves = [&](int id) { return id != store.value && varies[id]; };
  const bool has_rows = width > 1 && !start.depends_on(column) && start.divisor() % width == 0 &&
                        std::ranges::none_of(store.dependencies(), moves);
  return has_rows ? std::optional(width) : std::nullopt;
}

std::optional<int> vector_axis_of(const Kernel& kernel) {
  if (kernel.is_atomic()) return std::nullopt;
  const std::vector<bool> is_walked =
      varies_with(kernel, ir::coordinates_of(kernel.inner_extents(), kernel.outer_axes));
  const auto merit = [&](int axis) {
    const Expr along = kernel.coordinate(axis);
    const std::vector<bool> moves = varies_with(kernel, {&along, 1});
    double total = 0;
    for (const Access& access : accesses_of(kernel)) {
      const auto looks_up = [&](const std::vector<bool>& varies) {
        return std::ranges::any_of(access.dependencies(), [&](int check) { return varies[check]; });
      };
      // An access outside the inner loop happens far less often.
      const bool is_inner =
          looks_up(is_walked) || std::ranges::any_of(access.offset.leaves(), [&](const sym::Atom* leaf) {
            return leaf->kind == sym::Atom::Kind::coordinate && leaf->number >= kernel.outer_axes;
          });
      const double weight = is_inner ? 1 : 0.25;
      if (looks_up(moves)) {
        total -= weight;
      } else if (sym::stride_along(access.offset, along) != 0) {
        total += merit_of(access.offset, along) * weight;
      }
    }
    // Short rows leave lanes empty, in however many accesses.
    return sym::estimate(kernel.extents[axis]) < 8 ? std::min(total, 2.5) - 2.5 : total;
  };
  std::optional<int> best;
  if (kernel.outer_axes > 0) best = kernel.outer_axes - 1;
  const int last = kernel.axes() - 1;
  if (last >= kernel.outer_axes && (!best || merit(last) >= merit(*best))) best = last;
  return best;
}

bool Vectorized::varies_in(Expr e) const {
  return std::ranges::any_of(e.leaves(), [&](const sym::Atom* leaf) {
    return leaf == lane.atom() || (leaf->kind == sym::Atom::Kind::variable && varies[leaf->number]);
  });
}

std::optional<Expr> Vectorized::stride_of(Expr e) const {
  const auto stride = sym::stride_along(e, lane);
  return stride && !varies_in(*stride) && !varies_in(e - *stride * lane) ? stride : std::nullopt;
}

Vectorized vectorize(const Kernel& kernel, std::optional<int> axis, Int width) {
  if (!axis) return {kernel, 0, 0, std::vector<bool>(kernel.body.size())};
  const Expr along = kernel.coordinate(*axis);
  const Expr groups = sym::ceil_div(kernel.extents[*axis], width);
  Vectorized result{.group = sym::coordinate(*axis, groups), .lane = sym::coordinate(kernel.axes(), width)};
  result.kernel = substituted(kernel, sym::replacing(along, result.group * width + result.lane));
  result.kernel.extents[*axis] = groups;
  // Coordinates of extent 1 have vanished, so the question is put with one that stands for the axis.
  const Exprs moving{along, sym::coordinate(*axis, 2)};
  result.varies = width > 1 ? varies_with(kernel, moving) : std::vector<bool>(kernel.body.size());
  return result;
}

}  // namespace ferrule::lir
