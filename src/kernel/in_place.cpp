// The passes that have a kernel write over memory that is no longer needed. Until they have run, each has one store.
#include <algorithm>
#include <set>

#include "kernel/passes.hpp"

namespace ferrule::lir {
namespace {

using enum Buffer::Kind;

std::optional<int> copied_buffer(const Task& task, const std::vector<Buffer>& buffers) {
  const Kernel& kernel = task.kernel;
  if (kernel.body.size() != 1 || kernel.body[0].kind != Instruction::Kind::load) return std::nullopt;
  // Even if a scatter's updates cover all of its result, the data has been written there first.
  const auto is_update = [](const Group* group) {
    return group->owner && group->owner->is(ir::op::scatter) && group->part == 1;
  };
  if (std::ranges::any_of(task.groups, is_update)) return std::nullopt;
  const Access& read = kernel.body[0].access;
  const Buffer& source = buffers[task.buffers[read.buffer]];
  const Buffer& target = buffers[task.written().front()];
  const bool is_copy = read.offset == kernel.only_store().access.offset && read.guards.empty() &&
                       source.dtype == target.dtype && source.elements == target.elements &&
                       sym::product(kernel.extents) == target.elements;
  return is_copy ? std::optional(task.buffers[read.buffer]) : std::nullopt;
}

/// Whether each element of `buffer` is read only by the iteration that stores to the same offset.
bool reads_only_what_it_writes(const Task& task, int buffer) {
  if (task.host_step) return false;
  const Kernel& kernel = task.kernel;
  const Store& store = kernel.only_store();
  const auto is_buffer = [&](const Access& access) { return task.buffers[access.buffer] == buffer; };
  const auto is_in_step = [&](const Access& access) {
    return !is_buffer(access) || access.offset == store.access.offset;
  };
  return store.is_plain() && store.access.dependencies().empty() &&
         std::ranges::none_of(operands_of(kernel), is_buffer) && std::ranges::all_of(accesses_of(kernel), is_in_step);
}

class CopyRemover {
 public:
  explicit CopyRemover(TaskList& list)
      : tasks_(list.tasks), buffers_(list.buffers), touched_by_(buffers_.size()), is_written_(buffers_.size()) {
    for (std::size_t i = 0; i < tasks_.size(); ++i) {
      for (const int buffer : tasks_[i].buffers) touched_by_[buffer].insert(i);
      for (const int buffer : tasks_[i].written()) is_written_[buffer] = true;
    }
  }

  /// Makes the two buffers of a copy one, if that changes no result.
  bool try_to_remove(std::size_t copy, int source, int target) {
    if (source == target) return true;
    if (buffers_[target].kind == temporary && can_take_over(copy, source, target)) {
      rename(target, source);
      return true;
    }
    if (buffers_[target].kind == state && buffers_[source].kind == temporary && can_write_early(copy, source, target)) {
      rename(source, target);
      return true;
    }
    if (buffers_[target].kind == output && buffers_[source].kind == temporary && stay_equal(copy, source, target)) {
      rename(source, target);
      return true;
    }
    return false;
  }

 private:
  bool stay_equal(std::size_t copy, int source, int target) const {
    const auto is_written_later = [&](int buffer) {
      return std::ranges::any_of(touched_by_[buffer],
                                 [&](std::size_t i) { return i > copy && tasks_[i].writes(buffer); });
    };
    return !is_written_later(source) && !is_written_later(target);
  }

  /// Whether the target can live in the source's memory.
  bool can_take_over(std::size_t copy, int source, int target) const {
    auto last_read = touched_by_[source].rbegin();
    if (buffers_[source].kind == temporary) return *last_read == copy;
    // A state may be overwritten early only if it is overwritten in the end. That last write does not read it.
    if (buffers_[source].kind != state || !is_written_[source]) return false;
    const std::size_t last_use = *last_read;
    if (last_use != copy && tasks_[last_use].writes(source)) ++last_read;
    // A copy that is read after its state has been overwritten must stay a copy.
    return *last_read == copy && *touched_by_[target].rbegin() <= last_use;
  }

  /// Whether the producer of a state's next value can write it straight to the state.
  bool can_write_early(std::size_t copy, int next, int current) const {
    const std::size_t producer = *touched_by_[next].begin();
    return std::ranges::all_of(touched_by_[current], [&](std::size_t other) {
      return other < producer || other == copy ||
             (other == producer && reads_only_what_it_writes(tasks_[other], current));
    });
  }

  void rename(int from, int to) {
    for (const std::size_t i : touched_by_[from]) std::ranges::replace(tasks_[i].buffers, from, to);
    touched_by_[to].merge(touched_by_[from]);
  }

  std::vector<Task>& tasks_;
  const std::vector<Buffer>& buffers_;
  std::vector<std::set<std::size_t>> touched_by_;
  std::vector<bool> is_written_;
};

}  // namespace

void remove_copies(TaskList& list, bool overwrites_states) {
  CopyRemover remover(list);
  std::vector<bool> is_removed;
  for (const Task& task : list.tasks) {
    const std::optional<int> source = copied_buffer(task, list.buffers);
    const auto is_kept_whole = [&](int buffer) {
      return list.buffers[buffer].kind == state && !overwrites_states && !list.is_loop_body;
    };
    is_removed.push_back(source && std::ranges::none_of(task.buffers, is_kept_whole) &&
                         remover.try_to_remove(is_removed.size(), *source, task.written().front()));
  }
  std::vector<Task> kept;
  for (std::size_t i = 0; i < list.tasks.size(); ++i) {
    if (!is_removed[i]) kept.push_back(std::move(list.tasks[i]));
  }
  list.tasks = std::move(kept);
}

void overwrite_spent_rows(TaskList& list) {
  const std::vector<Buffer>& buffers = list.buffers;
  std::vector<Task>& tasks = list.tasks;
  std::vector<std::size_t> first_use(buffers.size(), tasks.size());
  std::vector<std::size_t> last_use(buffers.size());
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    for (const int buffer : tasks[i].buffers) {
      first_use[buffer] = std::min(first_use[buffer], i);
      last_use[buffer] = i;
    }
  }
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    const Task& task = tasks[i];
    if (!task.kernel.is<Row>() || task.kernel.has(Instruction::Kind::scan)) continue;
    const int target = task.written().front();
    const Buffer& result = buffers[target];
    if (!is_float(result.dtype) || result.kind != temporary || first_use[target] != i ||
        sym::product(task.kernel.extents) != result.elements) {
      continue;
    }
    const auto is_spent = [&](int source) {
      return source != target && last_use[source] == i && buffers[source].kind == temporary &&
             buffers[source].dtype == result.dtype && buffers[source].elements == result.elements &&
             reads_only_what_it_writes(task, source);
    };
    const auto found = std::ranges::find_if(task.buffers, is_spent);
    if (found == task.buffers.end()) continue;
    const int source = *found;
    last_use[source] = last_use[target];
    for (std::size_t later = i; later <= last_use[source]; ++later)
      std::ranges::replace(tasks[later].buffers, target, source);
  }
}

void find_donors(TaskList& list, const std::vector<std::string>& donated) {
  const auto can_donate = [&](int source, int target) {
    const auto reads_source = [&](const Task& task) { return task.touches(source); };
    const auto writer = std::ranges::find_if(list.tasks, [&](const Task& task) { return task.writes(target); });
    if (writer == list.tasks.end() || std::any_of(writer + 1, list.tasks.end(), reads_source)) return false;
    return !reads_source(*writer) || reads_only_what_it_writes(*writer, source);
  };
  for (int position = 0; position < std::ssize(list.inputs); ++position) {
    if (std::ranges::count(donated, list.inputs[position].name) == 0) continue;
    const int source = runtime::buffer_of(list.buffers, input, position);
    for (int result = 0; result < std::ssize(list.outputs); ++result) {
      const int target = runtime::buffer_of(list.buffers, output, result);
      if (list.donors.contains(target) || list.outputs[result].type != list.inputs[position].type) continue;
      if (!can_donate(source, target)) continue;
      list.donors[target] = source;
      break;
    }
  }
}

void double_buffer_carried(TaskList& list) {
  if (!list.is_loop_body) return;
  std::erase_if(list.tasks, [&](const Task& task) {
    if (!task.is_state_copy()) return false;
    const int next = task.buffers.front();
    const auto is_taken = [&](const auto& entry) { return entry.second == next; };
    if (list.buffers[next].kind != temporary || std::ranges::any_of(list.next_buffers, is_taken)) return false;
    list.next_buffers[task.written().front()] = next;
    return true;
  });
}

}  // namespace ferrule::lir
