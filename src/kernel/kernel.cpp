#include "kernel/kernel.hpp"

#include <algorithm>
#include <array>

#include "graph/graph.hpp"

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;

Exprs expressions_of(const Access& access) {
  Exprs all = access.guards;
  all.push_back(access.offset);
  return all;
}

std::vector<int> with_variables(std::vector<int> list, const Access& access) {
  for (const Expr& e : expressions_of(access)) {
    for (const sym::Atom* leaf : e.leaves()) {
      if (leaf->kind == sym::Atom::Kind::variable) list.push_back(leaf->number);
    }
  }
  return list;
}

std::string text_of(const Access& access) {
  return fmt::format("@{}[{}]{}", access.buffer, access.offset,
                     access.guards.empty() ? "" : fmt::format(" if {} >= 0", fmt::join(access.guards, ", ")));
}

std::string text_of(const Instruction& instruction) {
  const std::string number = is_float(instruction.dtype) ? fmt::to_string(instruction.number.real)
                                                         : fmt::to_string(instruction.number.integer);
  const std::string operands =
      instruction.operands.empty() ? "" : fmt::format(" %{}", fmt::join(instruction.operands, " %"));
  const std::string_view op = info_of(instruction.op).name;
  switch (instruction.kind) {
    case Kind::constant: return number;
    case Kind::index: return fmt::format("index {}", instruction.access.offset);
    case Kind::load:
      return text_of(instruction.access) + (instruction.access.guards.empty() ? "" : " else " + number) +
             (operands.empty() ? "" : " after" + operands);
    case Kind::scalar: return fmt::format("{}{}", op, operands);
    case Kind::check:
      return fmt::format("check{} below {} site {}", operands, instruction.access.offset, instruction.site);
    case Kind::reduce: return fmt::format("reduce {}{}", op, operands);
    case Kind::scan: return fmt::format("scan {}{}", op, operands);
    case Kind::product: return "product" + operands;
    case Kind::score: return instruction.site == 0 ? "score" : "second score";
  }
  return "";
}

}  // namespace

std::vector<int> Instruction::dependencies() const { return with_variables(operands, access); }

std::vector<int> Store::dependencies() const { return with_variables({value, condition.value_or(value)}, access); }

int Kernel::find(Instruction::Kind wanted) const {
  return static_cast<int>(std::ranges::find(body, wanted, &Instruction::kind) - body.begin());
}

std::string_view name_of(Kernel::Kind kind) {
  return std::array{"loop", "row", "contract", "attention", "winograd"}.at(static_cast<std::size_t>(kind));
}

Expr parameter(int number) { return sym::symbol(fmt::format("s{}", number)); }
int parameter_number(const sym::Atom& symbol) { return std::stoi(symbol.name.substr(1)); }

void for_each_expression(Kernel& kernel, const std::function<void(Expr&)>& visit) {
  const auto visit_access = [&](Access& access) {
    visit(access.offset);
    std::ranges::for_each(access.guards, visit);
  };
  std::ranges::for_each(kernel.streams, visit_access);
  std::ranges::for_each(kernel.body, visit_access, &Instruction::access);
  visit_access(kernel.store.access);
}

Kernel substituted(Kernel kernel, const sym::Substitution& replacement) {
  for_each_expression(kernel, [&](Expr& e) { e = sym::substitute(e, replacement); });
  return kernel;
}

Kernel with_axes_swapped(const Kernel& kernel, int axis) {
  Exprs extents = kernel.extents;
  std::swap(extents[axis], extents[axis + 1]);
  Exprs position = ir::coordinates_of(extents);
  std::swap(position[axis], position[axis + 1]);
  Kernel swapped = substituted(kernel, sym::at(position));
  swapped.extents = extents;
  return swapped;
}

std::vector<Access> accesses_of(const Kernel& kernel) {
  std::vector<Access> accesses{kernel.store.access};
  for (const Instruction& instruction : kernel.body) {
    if (instruction.kind == Kind::load) accesses.push_back(instruction.access);
  }
  return accesses;
}

std::vector<bool> varies_with(const Kernel& kernel, std::span<const Expr> coordinates) {
  const auto any_axis = [&](auto is_wanted) {
    return std::ranges::any_of(coordinates, [&](Expr e) { return e.atom() && is_wanted(e.atom()->number); });
  };
  const bool has_outer = any_axis([&](int axis) { return axis < kernel.outer_axes; });
  std::vector<bool> varies;
  for (const Instruction& instruction : kernel.body) {
    const auto is_used = [&](Expr coordinate) {
      return std::ranges::any_of(expressions_of(instruction.access), [&](Expr e) { return e.depends_on(coordinate); });
    };
    const bool follows = std::ranges::any_of(coordinates, is_used) ||
                         std::ranges::any_of(instruction.dependencies(), [&](int id) { return varies[id]; });
    varies.push_back(instruction.kind == Kind::reduce ? has_outer : follows || instruction.kind > Kind::reduce);
  }
  return varies;
}

std::string to_string(const Kernel& kernel) {
  const std::span extents = kernel.extents;
  std::vector<std::string> types;
  for (std::size_t i = 0; i < kernel.buffers.size(); ++i) {
    const Int bytes = kernel.constant_bytes[i];
    types.push_back(fmt::format("{}{}", name_of(kernel.buffers[i]), bytes > 0 ? fmt::format(" const {}", bytes) : ""));
  }
  std::string text =
      fmt::format("{} [{} | {}] ({}){}\n", name_of(kernel.kind), fmt::join(extents.first(kernel.outer_axes), ", "),
                  fmt::join(extents.subspan(kernel.outer_axes), ", "), fmt::join(types, ", "),
                  std::array{"", " zero_masked_rows", " zero_nan_rows"}.at(static_cast<int>(kernel.zeroing)));
  if (kernel.blocks)
    text += fmt::format("  weights {}{}\n", kernel.blocks->format.name, kernel.rounds_rows ? ", rows rounded" : "");
  if (kernel.weighing != ir::Weighing::softmax)
    text += kernel.weighing == ir::Weighing::as_given ? "  weights as given\n" : "  statistics\n";
  if (kernel.depth_is_outer) text += "  depth is outer\n";
  if (kernel.norm_epsilon) text += fmt::format("  rms_norm {}\n", *kernel.norm_epsilon);
  for (const Access& stream : kernel.streams) text += fmt::format("  stream {}\n", text_of(stream));
  for (std::size_t id = 0; id < kernel.body.size(); ++id) {
    text += fmt::format("  %{}: {} = {}\n", id, name_of(kernel.body[id].dtype), text_of(kernel.body[id]));
  }
  const auto& [access, value, condition, combine] = kernel.store;
  return text + fmt::format("  {} {}= %{}{}\n", text_of(access), combine ? info_of(*combine).name : "", value,
                            condition ? fmt::format(" if %{}", *condition) : "");
}

}  // namespace ferrule::lir
