// The two passes that move one kernel's body into another: to share its walk over memory, or as a product's prologue.
#include <algorithm>

#include "kernel/body.hpp"
#include "kernel/merger.hpp"
#include "kernel/passes.hpp"

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;

// A row kernel may compute a value again in each of its walks.
constexpr int max_cost_in_row = 24;
constexpr double least_run = 16;
// Every block of a product computes the whole prologue.
constexpr int max_prologue_cost = 80;
constexpr std::size_t max_prologue_loads = 4;
constexpr int max_prologue_reductions = 2;

Expr flat_position(const Kernel& kernel) { return ir::flatten(ir::coordinates_of(kernel.extents), kernel.extents); }

/// The same work, over the axes of `host`. Nothing unless that walks as many elements, or rows of the same length.
std::optional<Kernel> on_axes_of(const Kernel& guest, const Kernel& host) {
  if (guest.extents == host.extents && (guest.is<Elementwise>() || guest.outer_axes == host.outer_axes)) return guest;
  const Exprs coordinates = ir::coordinates_of(host.extents);
  const Expr row = ir::flatten(std::span(coordinates).first(host.outer_axes), host.outer_extents());
  const Expr column = ir::flatten(std::span(coordinates).subspan(host.outer_axes), host.inner_extents());
  const bool has_same_rows = sym::product(guest.outer_extents()) == sym::product(host.outer_extents());
  Exprs position;
  if (guest.is<Elementwise>() && sym::product(guest.extents) == sym::product(host.extents)) {
    position = ir::unflatten(flat_position(host), guest.extents);
  } else if (guest.is<Row>() && has_same_rows &&
             sym::product(guest.inner_extents()) == sym::product(host.inner_extents())) {
    position = joined(ir::unflatten(row, guest.outer_extents()), ir::unflatten(column, guest.inner_extents()));
  } else {
    return std::nullopt;
  }
  Kernel moved = guest;
  for_each_expression(moved, [&](Expr& e) { e = sym::recombine(sym::substitute(e, sym::at(position))); });
  moved.extents = host.extents;
  moved.outer_axes = host.outer_axes;
  return complexity_of(moved) <= complexity_of(guest) ? std::optional(moved) : std::nullopt;
}

/// Whether each access runs through memory along the last axis, or stays where it is. Other kernels have schedules of
/// their own, which a merge would take from them.
bool is_dense(const Kernel& kernel) {
  const Expr last = kernel.axes() > 0 ? kernel.coordinate(kernel.axes() - 1) : 0;
  return std::ranges::all_of(accesses_of(kernel), [&](const Access& access) {
    const std::optional<Expr> stride = last == 0 ? 0 : sym::stride_along(access.offset, last);
    return access.guards.empty() && (stride == 0 || stride == 1);
  });
}

/// Whether two row kernels on the same axes reduce the same elements. Any layout then suits both alike.
bool have_same_terms(const Task& first, const Task& second) {
  const Kernel& kernel = first.kernel;
  if (!kernel.is<Row>() || !second.kernel.is<Row>() || kernel.extents != second.kernel.extents ||
      kernel.outer_axes != second.kernel.outer_axes)
    return false;
  const auto reads_row = [&](const Access& load) {
    const auto is_same = [&](const Access& other) {
      return second.buffers[other.buffer] == first.buffers[load.buffer] && other.offset == load.offset &&
             other.guards.empty();
    };
    const auto is_used = [&](Expr along) { return along == 0 || load.offset.depends_on(along); };
    return load.guards.empty() && load.dependencies().empty() &&
           std::ranges::all_of(ir::coordinates_of(kernel.extents), is_used) &&
           std::ranges::any_of(loads_of(second.kernel.body), is_same);
  };
  return std::ranges::any_of(loads_of(kernel.body), reads_row);
}

/// Whether its last axis fills a vector, or is all that it has.
bool has_long_runs(Kernel kernel) {
  merge_axes(kernel);
  return kernel.axes() <= 1 || sym::estimate(kernel.extents.back()) >= least_run;
}

bool is_simple(const Task& task, const FusionRules& rules) {
  const auto writes_a_part = [](const Group* group) {
    return group->owner && (group->owner->is(ir::op::concat) || group->owner->is(ir::op::scatter));
  };
  return may_merge(task, rules) && std::ranges::none_of(task.groups, writes_a_part);
}

/// The accesses of a task's kernel, with the memory that they reach in place of their buffers.
std::vector<Access> in_memory(std::vector<Access> accesses, const Task& task, const TaskList& list) {
  for (Access& access : accesses) access.buffer = list.memory_of(task.buffers[access.buffer]);
  return accesses;
}

/// Whether each of the two may do its work at one position before the other has done any at the next, and whether that
/// saves reading something.
bool can_share_walk(const TaskList& list, const Task& first, const Kernel& before, const Task& second,
                    const Kernel& after) {
  const std::vector<Access> early = in_memory(accesses_of(before), first, list);
  const std::vector<Access> late = in_memory(accesses_of(after), second, list);
  const Expr each = flat_position(before);
  bool saves_reading = have_same_terms(first, second);
  for (std::size_t i = 0; i < early.size(); ++i) {
    for (std::size_t j = 0; j < late.size(); ++j) {
      if (early[i].buffer != late[j].buffer) continue;
      const bool is_stored_first = i < before.stores.size();
      const bool is_in_step = early[i].offset == late[j].offset && early[i].dependencies().empty();
      if ((is_stored_first || j < after.stores.size()) && !is_in_step) return false;
      saves_reading |= is_in_step && (is_stored_first || early[i].offset == each);
    }
  }
  return saves_reading;
}

std::optional<Task> merged(const TaskList& list, const Task& first, const Task& second, const FusionRules& rules) {
  if (!is_simple(first, rules) || !is_simple(second, rules)) return std::nullopt;
  // The user, or an earlier pass, has asked for that one's result in memory.
  if (first.groups.back()->value->is(ir::op::contiguous)) return std::nullopt;
  for (const auto& [host, guest] : {std::pair(&second.kernel, &first.kernel), {&first.kernel, &second.kernel}}) {
    const bool joins_row = host->is<Row>() && guest->is<Elementwise>();
    if (joins_row ? cost_of(guest->body) > max_cost_in_row : host->kind.index() != guest->kind.index()) continue;
    const std::optional<Kernel> moved = on_axes_of(*guest, *host);
    if (!moved || !((is_dense(*moved) && is_dense(*host)) || have_same_terms(first, second))) continue;
    const Kernel& before = host == &first.kernel ? *host : *moved;
    const Kernel& after = host == &first.kernel ? *moved : *host;
    if (!can_share_walk(list, first, before, second, after)) continue;
    Merger merger(list, *host);
    merger.append(first, before);
    merger.append(second, after);
    if (std::optional<Task> task = merger.result(rules); task && has_long_runs(task->kernel)) return task;
  }
  return std::nullopt;
}

/// The tasks that have their places, and for each memory the last of them to use it.
class Sequence {
 public:
  explicit Sequence(const TaskList& list) : list_(list), last_read_(list.buffers.size(), -1), last_write_(last_read_) {}

  void append(Task task) {
    const Int place = std::ssize(tasks_);
    if (task.host_step) last_host_step_ = place;
    for (const int buffer : task.buffers)
      (task.writes(buffer) ? last_write_ : last_read_)[list_.memory_of(buffer)] = place;
    tasks_.emplace_back(std::move(task));
  }

  /// The places of those that `next` may merge with: the last, and loops whose outputs it is the first to read, if they
  /// can be moved to the end. An optimizer that works on whole trees computes all moments before any weight.
  std::vector<Int> partners_of(const Task& next) {
    Int last = std::ssize(tasks_) - 1;
    while (last >= 0 && !tasks_[last]) --last;
    if (last < 0) return {};
    std::vector<Int> places{last};
    if (next.host_step || !next.kernel.is<Elementwise>()) return places;
    for (const int buffer : next.buffers) {
      const Int place = last_write_[list_.memory_of(buffer)];
      if (list_.buffers[buffer].kind == Buffer::Kind::output && place > last_host_step_ && place != last &&
          tasks_[place] && can_sink(place))
        places.push_back(place);
    }
    return places;
  }

  const Task& at(Int place) const { return *tasks_[place]; }
  void remove(Int place) { tasks_[place].reset(); }

  std::vector<Task> take() {
    std::vector<Task> all;
    for (std::optional<Task>& task : tasks_) {
      if (task) all.push_back(std::move(*task));
    }
    return all;
  }

 private:
  bool can_sink(Int place) const {
    const Task& task = at(place);
    return task.kernel.is<Elementwise>() && std::ranges::all_of(task.buffers, [&](int buffer) {
             const int memory = list_.memory_of(buffer);
             return last_write_[memory] <= place && (!task.writes(buffer) || last_read_[memory] <= place);
           });
  }

  const TaskList& list_;
  std::vector<std::optional<Task>> tasks_;
  std::vector<Int> last_read_;
  std::vector<Int> last_write_;
  Int last_host_step_ = -1;
};

/// Merges `task` with one of those before it, if it can.
bool absorb_partner(Sequence& done, Task& task, const TaskList& list, const FusionRules& rules) {
  for (const Int place : done.partners_of(task)) {
    if (std::optional<Task> both = merged(list, done.at(place), task, rules)) {
      task = std::move(*both);
      done.remove(place);
      return true;
    }
  }
  return false;
}

/// The producer's kernel on the axes of a product, if it can be that one's prologue.
std::optional<Kernel> as_prologue(const Task& producer, const Task& reader, int buffer) {
  const Kernel& product = reader.kernel;
  const Access& lhs = product.as<Product>().lhs;
  const auto reads_it = [&](const Access& access) { return reader.buffers[access.buffer] == buffer; };
  if (lhs.buffer < 0 || !reads_it(lhs) ||
      std::ranges::count_if(joined(operands_of(product), accesses_of(product)), reads_it) > 1) {
    return std::nullopt;
  }
  // One column stands for all, since the left operand is the same for each.
  Kernel rows{.kind = Row{}, .extents = product.extents, .outer_axes = product.outer_axes};
  rows.extents[Product::column_axis] = 1;
  std::optional<Kernel> moved = on_axes_of(producer.kernel, rows);
  const bool fits = moved && is_dense(*moved) && lhs.guards.empty() && lhs.offset == flat_position(rows) &&
                    moved->only_store().access.offset == lhs.offset;
  return fits ? moved : std::nullopt;
}

void set_prologue(Task& reader, const Task& producer, const Kernel& prologue, const TaskList& list) {
  const std::vector<int> old_buffers = std::exchange(reader.buffers, {});
  reader.kernel.buffers.clear();
  reader.kernel.constant_bytes.clear();
  auto& product = std::get<Product>(reader.kernel.kind);
  product.lhs = {};
  for_each_access(reader.kernel, [&](Access& access) {
    if (access.buffer >= 0) access.buffer = reader.slot_of(old_buffers[access.buffer], list.buffers);
  });
  product.prologue = {prologue.body, prologue.only_store().value};
  for (Instruction& instruction : product.prologue->body) {
    int& buffer = instruction.access.buffer;
    if (buffer >= 0) buffer = reader.slot_of(producer.buffers[buffer], list.buffers);
  }
  reader.add_sources_of(producer);
}

bool is_light(const Task& task, const TaskList& list, const FusionRules& rules) {
  const Body& body = task.kernel.body;
  // A later read of a state could keep that from being updated in place.
  const auto is_state = [&](int buffer) { return list.buffers[buffer].kind == Buffer::Kind::state; };
  return is_simple(task, rules) && list.buffers[task.written().front()].kind == Buffer::Kind::temporary &&
         !task.kernel.has(Kind::check) && std::ranges::none_of(task.buffers, is_state) &&
         cost_of(body) <= max_prologue_cost && loads_of(body).size() <= max_prologue_loads &&
         std::ranges::count(body, Kind::reduce, &Instruction::kind) <= max_prologue_reductions;
}

}  // namespace

void merge_kernels(TaskList& list, const FusionRules& rules) {
  Sequence done(list);
  for (Task& task : list.tasks) {
    while (absorb_partner(done, task, list, rules)) {
    }
    done.append(std::move(task));
  }
  list.tasks = done.take();
}

void absorb_prologues(TaskList& list, const FusionRules& rules,
                      const std::function<bool(const Kernel&)>& takes_prologue) {
  const auto accepts = [&](const Task* task) { return task->kernel.is<Product>() && takes_prologue(task->kernel); };
  std::vector<std::vector<Task*>> touched_by(list.buffers.size());
  for (Task& task : list.tasks) {
    for (const int buffer : task.buffers) touched_by[buffer].push_back(&task);
  }
  std::vector<bool> is_absorbed(list.buffers.size());
  for (int buffer = 0; buffer < std::ssize(list.buffers); ++buffer) {
    if (touched_by[buffer].size() < 2) continue;
    const Task& producer = *touched_by[buffer].front();
    const std::span readers = std::span(touched_by[buffer]).subspan(1);
    if (!std::ranges::all_of(readers, accepts) || !producer.writes(buffer) || !is_light(producer, list, rules))
      continue;
    std::vector<Kernel> prologues;
    for (const Task* reader : readers) {
      if (auto prologue = as_prologue(producer, *reader, buffer)) prologues.push_back(std::move(*prologue));
    }
    if (prologues.size() < readers.size()) continue;
    for (std::size_t i = 0; i < readers.size(); ++i) set_prologue(*readers[i], producer, prologues[i], list);
    is_absorbed[buffer] = true;
  }
  std::erase_if(list.tasks, [&](const Task& task) { return !task.host_step && is_absorbed[task.written().front()]; });
}

}  // namespace ferrule::lir
