// A run on a GPU must wait until its last index has been checked, and only then can the host prepare the next one. So
// checks that come late, as those of a loss's labels do, are done by launches of their own at the start. That takes
// indices that follow from the inputs alone.
#include <algorithm>
#include <set>

#include "kernel/merger.hpp"
#include "kernel/passes.hpp"

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;

constexpr double most_indices = 1 << 20;

bool is_reported(const Instruction& each) { return each.kind == Kind::check && each.site != no_site; }

/// What the checks of a task need, and no more. It stores the last index, since a kernel must store something.
std::optional<Task> checks_of(const Task& task, TaskList& list) {
  const Kernel& kernel = task.kernel;
  std::vector<bool> is_needed(kernel.body.size());
  for (std::size_t id = kernel.body.size(); id-- > 0;) {
    if (!is_needed[id] && !is_reported(kernel.body[id])) continue;
    is_needed[id] = true;
    for (const int operand : kernel.body[id].dependencies()) is_needed[operand] = true;
  }
  Task checks{.kernel = {.kind = Elementwise{}, .extents = kernel.extents, .outer_axes = kernel.axes()},
              .sources = task.sites,
              .sites = task.sites,
              .groups = task.groups};
  std::vector<int> numbers;
  Exprs expressions;
  for (const Instruction& old : kernel.body) {
    numbers.push_back(static_cast<int>(checks.kernel.body.size()));
    if (!is_needed[numbers.size() - 1]) continue;
    if (old.kind > Kind::check || (old.kind == Kind::check && old.access.offset.range().low < 1)) return std::nullopt;
    Access& access = checks.kernel.body.emplace_back(renumbered(old, numbers)).access;
    if (access.buffer >= 0) access.buffer = checks.slot_of(task.buffers[access.buffer], list.buffers);
    expressions = joined(joined(expressions, access.guards), {access.offset});
  }
  Exprs& extents = checks.kernel.extents;
  for (int axis = 0; axis < kernel.axes(); ++axis) {
    const auto moves = [&](Expr e) { return kernel.extents[axis] != 1 && e.depends_on(kernel.coordinate(axis)); };
    if (std::ranges::none_of(expressions, moves)) extents[axis] = sym::min(extents[axis], 1);
  }
  if (sym::estimate(sym::product(extents)) > most_indices) return std::nullopt;
  list.buffers.push_back({Buffer::Kind::temporary, 0, DType::i64, sym::product(extents)});
  const int slot = checks.slot_of(static_cast<int>(list.buffers.size()) - 1, list.buffers);
  checks.kernel.stores.push_back(
      {{slot, ir::flatten(ir::coordinates_of(extents), extents)}, static_cast<int>(checks.kernel.body.size()) - 1});
  return checks;
}

/// The task still runs after a failed check, and so clamps its indices.
void drop_checks(Task& task) {
  Body& body = task.kernel.body;
  const auto emit = [&](const Instruction& instruction) { return add_once(body, instruction); };
  const auto integer = [&](Expr e) {
    return emit({.kind = Kind::index, .dtype = DType::i64, .access = {.offset = e}});
  };
  const auto apply = [&](Scalar op, const std::vector<int>& operands) {
    return emit({Kind::scalar, op == Scalar::lt ? DType::boolean : DType::i64, op, operands});
  };
  std::vector<int> numbers;
  for (const Instruction& old : std::exchange(body, {})) {
    Instruction instruction = renumbered(old, numbers);
    if (is_reported(instruction)) {
      const int given = instruction.operands.front();
      const Expr extent = instruction.access.offset;
      const int from_end = apply(Scalar::add, {given, integer(extent)});
      const int place = apply(Scalar::select, {apply(Scalar::lt, {given, integer(0)}), from_end, given});
      instruction.operands = {apply(Scalar::min, {apply(Scalar::max, {place, integer(0)}), integer(extent - 1)})};
      instruction.site = no_site;
    }
    numbers.push_back(emit(instruction));
  }
  for (Store& store : task.kernel.stores) store = renumbered(store, numbers);
  task.sites.clear();
}

/// Adds the tasks that make what `reader` loads. Fails unless they can all run first.
bool add_producers(const TaskList& list, const Task& reader, std::set<std::size_t>& leading) {
  return std::ranges::all_of(loads_of(reader.kernel.body), [&](const Access& load) {
    const int buffer = reader.buffers[load.buffer];
    const auto writes = [&](const Task& task) { return task.writes(buffer); };
    const auto writer = std::ranges::find_if(list.tasks, writes);
    if (writer == list.tasks.end()) return true;
    const bool is_plain = writer->kernel.is<Elementwise>() && writer->kernel.has_one_plain_store() &&
                          list.buffers[buffer].kind == Buffer::Kind::temporary;
    if (!is_plain || std::ranges::count_if(list.tasks, writes) > 1) return false;
    return !leading.insert(writer - list.tasks.begin()).second ||
           (leading.size() <= runtime::most_awaited_launches && add_producers(list, *writer, leading));
  });
}

}  // namespace

void check_indices_early(TaskList& list) {
  const auto is_on_host = [](const Task& task) { return task.host_step.has_value(); };
  if (list.tasks.size() < runtime::least_unawaited_launches || std::ranges::any_of(list.tasks, is_on_host)) return;
  // Those that check early anyway stay, with all before them.
  std::set<std::size_t> leading;
  std::vector<std::size_t> late;
  std::vector<Task> checks;
  for (std::size_t i = 0; i < list.tasks.size(); ++i) {
    const Task& task = list.tasks[i];
    if (task.sites.empty()) continue;
    if (i < runtime::most_awaited_launches / 2) {
      for (std::size_t earlier = 0; earlier <= i; ++earlier) leading.insert(earlier);
      continue;
    }
    const std::optional<Task> own = task.kernel.is_heavy() ? std::nullopt : checks_of(task, list);
    if (!own || !add_producers(list, *own, leading)) return;
    late.push_back(i);
    checks.push_back(*own);
    if (leading.size() + checks.size() > runtime::most_awaited_launches) return;
  }
  for (const std::size_t i : late) drop_checks(list.tasks[i]);
  std::vector<Task> first;
  std::vector<Task> rest;
  for (std::size_t i = 0; i < list.tasks.size(); ++i) (leading.contains(i) ? first : rest).push_back(list.tasks[i]);
  list.tasks = joined(joined(std::move(first), checks), rest);
}

}  // namespace ferrule::lir
