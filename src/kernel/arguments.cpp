#include "kernel/arguments.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "kernel/passes.hpp"

namespace ferrule::lir {
namespace {

constexpr std::size_t max_unshared_launches = 8;
// No schedule cares for a coarser alignment, in elements.
constexpr Int widest_alignment = 64;

std::vector<Access*> accesses_in(Kernel& kernel) {
  std::vector<Access*> accesses;
  for (Store& store : kernel.stores) accesses.push_back(&store.access);
  for (Instruction& instruction : kernel.body) {
    if (instruction.kind == Instruction::Kind::load) accesses.push_back(&instruction.access);
  }
  return accesses;
}

/// The terms of an offset that hold no position. An argument is never negative, so 0 if they may be.
Expr start_of(const Access& access) {
  std::vector<sym::Term> terms;
  for (const sym::Term& term : access.offset.terms()) {
    const Expr part = Expr::of(term);
    const auto is_symbol = [](const sym::Atom* leaf) { return leaf->kind == sym::Atom::Kind::symbol; };
    if (std::ranges::all_of(part.leaves(), is_symbol)) terms.push_back(term);
  }
  const Expr start = Expr::sum_of(std::move(terms));
  return start.range().low >= 0 ? start : 0;
}

/// The terms of a store's offset that step over whole rows of the result.
Expr across_rows(const Kernel& kernel) {
  const Access& access = kernel.stores.front().access;
  return access.offset - start_of(access) - kernel.coordinate(kernel.axes() - 1);
}

/// For a piece of a concatenation along the innermost axis: the length of the result's rows. Otherwise 0.
Int row_length_of(const Task& task) {
  const ir::Value owner = task.host_step || task.is_state_copy() ? nullptr : task.groups.front()->owner;
  const Kernel& kernel = task.kernel;
  if (!owner || !owner->is(ir::op::concat) || !kernel.is<Elementwise>() || kernel.axes() < 2) return 0;
  const Int length = owner->extent(owner->get<Int>("axis")).constant().value_or(0);
  const bool is_innermost = length > 0 && !across_rows(kernel).depends_on(kernel.coordinate(kernel.axes() - 1));
  return is_innermost && across_rows(kernel).divisor() % length == 0 ? length : 0;
}

/// Concatenations of different lengths, as a DenseNet's are, then copy their pieces with the same kernels.
void pass_row_lengths_as_arguments(TaskList& list) {
  std::set<Int> lengths;
  for (const Task& task : list.tasks) lengths.insert(row_length_of(task));
  if (lengths.size() <= max_unshared_launches) return;
  for (Task& task : list.tasks) {
    const Int length = row_length_of(task);
    if (length == 0) continue;
    const Int unit = std::gcd(length, Int{16});
    const Expr rows = across_rows(task.kernel);
    task.kernel.stores.front().access.offset +=
        sym::floor_div(rows, length) * sym::symbol("(row length)") * unit - rows;
    task.offsets.emplace("(row length)", length / unit);
  }
}

std::string text_without_starts(const Task& task) {
  Kernel kernel = task.kernel;
  for (Access* access : accesses_in(kernel)) access->offset += -start_of(*access);
  std::ranges::fill(kernel.constant_bytes, 0);
  return to_string(Arguments(task).renamed(std::move(kernel)));
}

void pass_starts_as_arguments(const std::vector<Task*>& alike) {
  for (std::size_t which = 0; which < accesses_in(alike.front()->kernel).size(); ++which) {
    Exprs starts;
    for (Task* task : alike) starts.push_back(start_of(*accesses_in(task->kernel)[which]));
    if (std::ranges::count(starts, starts.front()) == std::ssize(starts)) continue;
    Int unit = widest_alignment;
    for (const Expr& start : starts) unit = std::gcd(unit, start.divisor());
    const std::string name = fmt::format("(offset {})", which);
    for (std::size_t i = 0; Task * task : alike) {
      const Expr& start = starts[i++];
      accesses_in(task->kernel)[which]->offset += sym::symbol(name) * unit - start;
      task->offsets.emplace(name, sym::floor_div(start, unit));
    }
  }
}

}  // namespace

void share_offsets(TaskList& list) {
  if (list.tasks.size() <= max_unshared_launches) return;
  pass_row_lengths_as_arguments(list);
  std::map<std::string, std::vector<Task*>> alike;
  for (Task& task : list.tasks) {
    // Winograd kernels take longest to compile, and a DenseNet's differ only in where they write.
    if (!task.host_step && (!task.kernel.is_heavy() || task.kernel.is<Winograd>()))
      alike[text_without_starts(task)].push_back(&task);
  }
  for (const auto& [text, group] : alike) {
    std::set<std::string> distinct;
    for (Task* task : group) {
      std::string starts;
      for (const Access* access : accesses_in(task->kernel)) starts += to_string(start_of(*access)) + ',';
      if (distinct.insert(starts); distinct.size() > max_unshared_launches) break;
    }
    if (distinct.size() > max_unshared_launches) pass_starts_as_arguments(group);
  }
}

Kernel Arguments::renamed(Kernel kernel) {
  const Exprs extents = sym::substitute(kernel.extents, renaming());
  kernel = substituted(std::move(kernel), renaming());
  kernel.extents = extents;
  return kernel;
}

sym::Substitution Arguments::renaming() {
  return [this](const sym::Atom& atom) -> std::optional<Expr> {
    if (atom.is_derived_size) return in_place_of_derived(atom);
    if (atom.kind != sym::Atom::Kind::symbol) return std::nullopt;
    return parameter_for(Expr::of(&atom));
  };
}

Expr Arguments::parameter_for(const Expr& value) {
  const auto number = std::ranges::find(keys_, value) - keys_.begin();
  if (number == std::ssize(keys_)) {
    keys_.push_back(value);
    const auto offset = value.atom() ? offsets_.find(value.atom()->name) : offsets_.end();
    values.push_back(offset == offsets_.end() ? value : offset->second);
  }
  return parameter(static_cast<int>(number));
}

/// A parameter is never negative, and the schedules must know no less of the size's range than the passes did.
Expr Arguments::in_place_of_derived(const sym::Atom& size) {
  const Expr value = Expr::of(&size);
  const auto [low, high] = size.range;
  if (low < INT32_MIN) {
    const Expr positive = parameter_for(sym::max(value, 0));
    return positive - parameter_for(sym::max(-value, 0));
  }
  const Expr shifted = parameter_for(value - low) + low;
  return high <= INT32_MAX ? sym::min(shifted, high) : shifted;
}

}  // namespace ferrule::lir
