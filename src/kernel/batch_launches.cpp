// Horizontal fusion. On a GPU, a small kernel costs little more than its launch, as do those that turn a decoder's
// queries and write its keys and values. So independent ones whose rows have one length share a launch, which has as
// many rows as the longer. The other's accesses are guarded.
#include <algorithm>

#include "kernel/merger.hpp"
#include "kernel/passes.hpp"

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;

constexpr double most_elements = 1 << 18;
// Every thread runs both bodies.
constexpr double most_imbalance = 16;
// The tasks that one may move past.
constexpr Int most_distance = 6;

Expr row_length_of(const Kernel& kernel) { return kernel.axes() == 0 ? 1 : kernel.extents.back(); }
Exprs leading_extents_of(const Kernel& kernel) { return ir::part(kernel.extents, 0, std::max(kernel.axes() - 1, 0)); }
Expr rows_of(const Kernel& kernel) { return sym::product(leading_extents_of(kernel)); }

bool is_small(const Task& task, const FusionRules& rules) {
  const Kernel& kernel = task.kernel;
  if (!may_merge(task, rules) || !kernel.is<Elementwise>() || kernel.is_atomic() || !row_length_of(kernel).constant())
    return false;
  // A transpose has a schedule of its own, and a check against nothing would fail in the spare rows.
  const auto strides = [&](const Access& access) {
    const Expr last = kernel.axes() == 0 ? 0 : kernel.coordinate(kernel.axes() - 1);
    const std::optional<Expr> stride = last == 0 ? 0 : sym::stride_along(access.offset, last);
    return stride && *stride != 0 && *stride != 1;
  };
  const auto may_fail = [](const Instruction& x) { return x.kind == Kind::check && x.access.offset.range().low < 1; };
  return sym::estimate(sym::product(kernel.extents)) <= most_elements &&
         std::ranges::none_of(accesses_of(kernel), strides) && std::ranges::none_of(kernel.body, may_fail);
}

bool are_independent(const TaskList& list, const Task& first, const Task& second) {
  const auto writes_what_is_touched = [&](const Task& writer, const Task& other) {
    return std::ranges::any_of(writer.written(), [&](int written) {
      return std::ranges::any_of(other.buffers, [&](int x) { return list.memory_of(x) == list.memory_of(written); });
    });
  };
  return !first.host_step && !second.host_step && !writes_what_is_touched(first, second) &&
         !writes_what_is_touched(second, first);
}

/// The same work on axes [rows, length], of which it may have fewer rows.
Kernel with_rows(const Kernel& kernel, Expr rows) {
  const Exprs extents{rows, row_length_of(kernel)};
  const Exprs position = ir::coordinates_of(extents);
  Kernel moved = kernel;
  const Exprs old_position = joined(ir::unflatten(position[0], leading_extents_of(kernel)), {position[1]});
  for_each_expression(moved, [&](Expr& e) { e = sym::recombine(sym::substitute(e, sym::at(old_position))); });
  moved.extents = extents;
  moved.outer_axes = 2;
  if (rows == rows_of(kernel)) return moved;

  const Expr room = rows_of(kernel) - 1 - position[0];
  const Body old_body = std::exchange(moved.body, {});
  const auto emit = [&](const Instruction& instruction) { return add_once(moved.body, instruction); };
  const int zero = emit({.kind = Kind::constant, .dtype = DType::i64});
  const int is_inside = emit({Kind::scalar,
                              DType::boolean,
                              Scalar::le,
                              {zero, emit({.kind = Kind::index, .dtype = DType::i64, .access = {.offset = room}})}});
  std::vector<int> numbers;
  for (const Instruction& old : old_body) {
    Instruction instruction = renumbered(old, numbers);
    if (instruction.kind == Kind::load) instruction.access.guards.push_back(room);
    if (instruction.kind == Kind::check)
      instruction.operands = {
          emit({Kind::scalar, DType::i64, Scalar::select, {is_inside, instruction.operands[0], zero}})};
    numbers.push_back(emit(instruction));
  }
  for (Store& store : moved.stores) {
    store = renumbered(store, numbers);
    store.condition = store.condition
                          ? emit({Kind::scalar, DType::boolean, Scalar::bit_and, {is_inside, *store.condition}})
                          : is_inside;
  }
  return moved;
}

std::optional<Task> batched(const TaskList& list, const Task& first, const Task& second, const FusionRules& rules) {
  if (!is_small(first, rules) || !is_small(second, rules)) return std::nullopt;
  const auto [fewer, more] = std::minmax({sym::estimate(rows_of(first.kernel)), sym::estimate(rows_of(second.kernel))});
  if (row_length_of(first.kernel) != row_length_of(second.kernel) || more > fewer * most_imbalance) return std::nullopt;
  const Expr rows = sym::max(rows_of(first.kernel), rows_of(second.kernel));
  const Kernel host = with_rows(first.kernel, rows);
  Merger merger(list, host);
  merger.append(first, host);
  merger.append(second, with_rows(second.kernel, rows));
  return merger.result(rules);
}

}  // namespace

// The earlier task is put off until the later one.
void batch_launches(TaskList& list, const FusionRules& rules) {
  std::vector<Task> done;
  for (Task& task : list.tasks) {
    for (Int at = std::ssize(done) - 1; at >= std::max<Int>(std::ssize(done) - most_distance, 0); --at) {
      const auto can_pass = [&](const Task& later) { return are_independent(list, done[at], later); };
      if (!can_pass(task) || !std::all_of(done.begin() + at + 1, done.end(), can_pass)) continue;
      if (std::optional<Task> both = batched(list, done[at], task, rules)) {
        task = std::move(*both);
        done.erase(done.begin() + at);
      }
    }
    done.push_back(std::move(task));
  }
  list.tasks = std::move(done);
}

}  // namespace ferrule::lir
