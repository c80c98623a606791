#include "kernel/kernel.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "graph/graph.hpp"

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;

Exprs expressions_of(const Access& access) { return joined(access.guards, {access.offset}); }

/// `MaybeConstKernel` decides whether `visit` may change them.
template <class MaybeConstKernel, class Visit>
void for_each_operand(MaybeConstKernel& kernel, const Visit& visit) {
  if (auto* product = std::get_if<Product>(&kernel.kind)) {
    if (product->prologue) {
      for (auto& instruction : product->prologue->body) visit(instruction.access);
    } else {
      visit(product->lhs);
    }
    visit(product->rhs);
    if (product->rhs_scales) visit(*product->rhs_scales);
    if (product->runs) visit(product->runs->starts);
  } else if (auto* attention = std::get_if<Attention>(&kernel.kind)) {
    for (auto& [queries, keys] : attention->scores) {
      visit(queries.access);
      visit(keys.access);
      if (keys.scales) visit(*keys.scales);
    }
    visit(attention->values.access);
    if (attention->values.scales) visit(*attention->values.scales);
  } else if (auto* winograd = std::get_if<Winograd>(&kernel.kind)) {
    for (auto* access : {&winograd->tiles, &winograd->transformed_kernels, &winograd->plain_kernels}) visit(*access);
  } else if (auto* recurrence = std::get_if<Recurrence>(&kernel.kind)) {
    visit(recurrence->weights);
    visit(recurrence->exchange);
  }
}

}  // namespace

std::vector<int> Access::dependencies() const {
  std::vector<int> checks;
  for (const Expr& e : expressions_of(*this)) {
    for (const sym::Atom* leaf : e.leaves()) {
      if (leaf->kind == sym::Atom::Kind::variable) checks.push_back(leaf->number);
    }
  }
  return checks;
}

std::vector<int> Instruction::dependencies() const { return joined(operands, access.dependencies()); }

std::vector<int> Store::dependencies() const {
  return joined({value, condition.value_or(value)}, access.dependencies());
}

const Store& Kernel::only_store() const {
  ensure(stores.size() == 1, "a schedule for one store has met several");
  return stores.front();
}

bool Kernel::is_atomic() const {
  return std::ranges::any_of(stores, [](const Store& store) { return store.combine.has_value(); });
}

int Kernel::find(Instruction::Kind wanted) const {
  return static_cast<int>(std::ranges::find(body, wanted, &Instruction::kind) - body.begin());
}

std::string_view kind_name(const Kernel& kernel) {
  if (const auto* algorithm = std::get_if<Algorithm>(&kernel.kind)) {
    const ir::Op* op = algorithm->op;
    if (op == &ir::op::sort_runs || op == &ir::op::merge_runs) return "sort";
    return op == &ir::op::pack_flags || op == &ir::op::flag_offsets ? "compact" : op->name;
  }
  return std::array{"loop", "row", "contract", "attention", "winograd", "recurrence"}.at(kernel.kind.index());
}

void for_each_access(Kernel& kernel, const std::function<void(Access&)>& visit) {
  for_each_operand(kernel, visit);
  std::ranges::for_each(kernel.body, visit, &Instruction::access);
  std::ranges::for_each(kernel.stores, visit, &Store::access);
}

void for_each_expression(Kernel& kernel, const std::function<void(Expr&)>& visit) {
  for_each_access(kernel, [&](Access& access) {
    visit(access.offset);
    std::ranges::for_each(access.guards, visit);
  });
}

std::vector<Access> operands_of(const Kernel& kernel) {
  std::vector<Access> operands;
  for_each_operand(kernel, [&](const Access& access) {
    if (access.buffer >= 0) operands.push_back(access);
  });
  return operands;
}

std::vector<Access> loads_of(const Body& body) {
  std::vector<Access> loads;
  for (const Instruction& instruction : body) {
    if (instruction.kind == Kind::load) loads.push_back(instruction.access);
  }
  return loads;
}

std::vector<Access> accesses_of(const Kernel& kernel) {
  std::vector<Access> stored;
  for (const Store& store : kernel.stores) stored.push_back(store.access);
  return joined(stored, loads_of(kernel.body));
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

Kernel prologue_of(const Kernel& kernel) {
  const auto& product = kernel.as<Product>();
  Kernel prologue = kernel;
  prologue.kind = Row{};
  prologue.stores.clear();
  prologue.body = product.prologue ? part(product.prologue->body, 0, product.prologue->value + 1)
                                   : Body{{.kind = Kind::load, .dtype = product.element, .access = product.lhs}};
  return prologue;
}

std::vector<bool> varies_with(const Kernel& kernel, std::span<const Expr> coordinates) {
  const bool has_outer =
      std::ranges::any_of(coordinates, [&](Expr e) { return e.atom() && e.atom()->number < kernel.outer_axes; });
  std::vector<bool> varies;
  for (const Instruction& instruction : kernel.body) {
    const auto is_used = [&](Expr coordinate) {
      return std::ranges::any_of(expressions_of(instruction.access), [&](Expr e) { return e.depends_on(coordinate); });
    };
    const bool follows = std::ranges::any_of(coordinates, is_used) ||
                         std::ranges::any_of(instruction.dependencies(), [&](int id) { return varies[id]; });
    const bool always_varies =
        instruction.kind == Kind::scan || instruction.kind == Kind::product || instruction.kind == Kind::score;
    varies.push_back(instruction.kind == Kind::reduce ? has_outer : follows || always_varies);
  }
  return varies;
}

int add_once(Body& body, const Instruction& instruction) {
  const auto key = [](const Instruction& each) {
    return std::tuple(each.kind, each.dtype, each.op, each.site, each.pair, std::bit_cast<Int>(each.number.real),
                      each.number.integer);
  };
  const auto is_same = [&](const Instruction& other) {
    return key(other) == key(instruction) && other.operands == instruction.operands &&
           other.access == instruction.access;
  };
  const auto number = static_cast<int>(std::ranges::find_if(body, is_same) - body.begin());
  if (number == std::ssize(body)) body.push_back(instruction);
  return number;
}

int complexity_of(Kernel kernel) {
  int total = 0;
  for_each_expression(kernel, [&](const Expr& e) { total += sym::complexity(e); });
  return total;
}

int cost_of(const Body& body) {
  int cost = 1;
  for (const Instruction& instruction : body)
    cost += instruction.kind == Kind::scalar ? info_of(instruction.op).cost : 1;
  return cost;
}

}  // namespace ferrule::lir
