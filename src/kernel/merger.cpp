#include "kernel/merger.hpp"

#include <algorithm>

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;

// Each is one more stream for the hardware to follow, and one more vector to hold.
constexpr std::size_t max_stores = 6;
constexpr std::size_t max_buffers = 16;

bool is_within_limits(const Task& merged, const FusionRules& rules) {
  int steps = 0;
  int long_functions = 0;
  for (const Group* group : merged.groups) {
    steps += group->size;
    long_functions += group->long_functions;
  }
  return steps <= rules.max_steps && long_functions <= FusionRules::max_long_functions &&
         merged.kernel.stores.size() <= max_stores && merged.buffers.size() <= max_buffers &&
         std::ssize(loads_of(merged.kernel.body)) <= rules.max_inputs;
}

Access renumbered(Access access, const std::vector<int>& numbers) {
  const auto of_variable = [&](const sym::Atom& leaf) {
    return leaf.kind == sym::Atom::Kind::variable ? std::optional(sym::variable(numbers[leaf.number], leaf.extent()))
                                                  : std::nullopt;
  };
  access.offset = sym::substitute(access.offset, of_variable);
  access.guards = sym::substitute(access.guards, of_variable);
  return access;
}

}  // namespace

Instruction renumbered(Instruction instruction, const std::vector<int>& numbers) {
  for (int& operand : instruction.operands) operand = numbers[operand];
  instruction.access = renumbered(instruction.access, numbers);
  return instruction;
}

Store renumbered(Store store, const std::vector<int>& numbers) {
  store.access = renumbered(store.access, numbers);
  store.value = numbers[store.value];
  if (store.condition) store.condition = numbers[*store.condition];
  return store;
}

Merger::Merger(const TaskList& list, const Kernel& host) : list_(list) {
  merged_.kernel = {.kind = host.kind, .extents = host.extents, .outer_axes = host.outer_axes};
}

void Merger::append(const Task& task, const Kernel& kernel) {
  std::vector<int> numbers;
  const auto take_buffer = [&](Access& access) {
    if (access.buffer >= 0) access.buffer = merged_.slot_of(task.buffers[access.buffer], list_.buffers);
  };
  for (const Instruction& old : kernel.body) {
    Instruction instruction = renumbered(old, numbers);
    take_buffer(instruction.access);
    if (instruction.kind == Kind::check && instruction.site != no_site)
      instruction.site += static_cast<int>(merged_.sites.size());
    numbers.push_back(emit_or_forward(instruction));
  }
  for (const Store& old : kernel.stores) {
    Store store = renumbered(old, numbers);
    take_buffer(store.access);
    // A buffer that is written over keeps only its later value.
    std::erase_if(merged_.kernel.stores, [&](const Store& earlier) { return earlier.access == store.access; });
    merged_.kernel.stores.push_back(store);
  }
  Task earlier{.sources = std::exchange(merged_.sources, task.sources)};
  merged_.add_sources_of(earlier);
  merged_.sites = joined(merged_.sites, task.sites);
  merged_.groups = joined(merged_.groups, task.groups);
}

std::optional<Task> Merger::result(const FusionRules& rules) {
  return is_within_limits(merged_, rules) ? std::optional(std::move(merged_)) : std::nullopt;
}

/// Store-to-load forwarding. The value is rounded as memory would have, since other kernels may compare with it.
int Merger::emit_or_forward(const Instruction& instruction) {
  const auto store = std::ranges::find(merged_.kernel.stores, instruction.access, &Store::access);
  if (instruction.kind != Kind::load || store == merged_.kernel.stores.end()) return emit(instruction);
  const auto cast = [&](int value, DType to) { return emit({.kind = Kind::scalar, .dtype = to, .operands = {value}}); };
  const auto as = [&](int value, DType dtype) {
    return merged_.kernel.body[value].dtype == dtype ? value : cast(value, dtype);
  };
  const DType stored = merged_.kernel.buffers[store->access.buffer];
  return as(is_half(stored) ? cast(as(store->value, DType::f32), stored) : store->value, instruction.dtype);
}

bool may_merge(const Task& task, const FusionRules& rules) {
  const auto is_apart = [&](const Group* group) { return rules.keeps_apart && rules.keeps_apart(*group->value); };
  return !task.host_step && !task.is_state_copy() && !task.kernel.is_heavy() && !task.kernel.has(Kind::scan) &&
         std::ranges::none_of(task.groups, is_apart);
}

}  // namespace ferrule::lir
