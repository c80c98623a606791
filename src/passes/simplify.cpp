#include <algorithm>
#include <array>

#include "interpreter/interpreter.hpp"
#include "ops/blocks.hpp"
#include "ops/params.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// The interpreter is slow. Larger constants are computed by compiled code, once, before the first run.
constexpr Int max_folded_elements = 16;

Value simplified(Builder& b, Value value);

bool is_foldable(Value value) { return value->elements().constant().value_or(INT64_MAX) <= max_folded_elements; }

bool is_modest(Int number) { return number > -(Int{1} << 24) && number < Int{1} << 24; }

Value fold_empty(Builder& b, const Node& node) {
  if (node.elements() != 0 || node.op->is_external || uniform_value(&node)) return nullptr;
  return full(b, node.shape(), 0, node.dtype());
}

// A broadcast stays a view, so that its number stays an immediate.
Value fold_constant(Builder& b, const Node& node) {
  if (!node.is_static() || node.is(op::constant) || node.is(op::hoisted) || node.op->decompose || !is_foldable(&node))
    return nullptr;
  if (uniform_value(&node)) return nullptr;
  std::vector<Tensor> operands;
  for (const Value input : node.inputs) {
    const Value source = viewed(input);
    if (!source->is(op::constant) || (source != input && !is_foldable(input))) return nullptr;
    const Tensor& stored = source->get<Tensor>("value");
    operands.push_back(source == input ? stored : evaluate(*input, {&stored, 1}));
  }
  try {
    return constant(b, evaluate(node, operands));
  } catch (const InputError&) {
    // A bad index is an error only if this code runs.
    return nullptr;
  }
}

/// What `fold_constant` has made of a short `arange`, seen through any view.
std::optional<Expr> progression_of(Value value) {
  const Value source = viewed(value);
  if (!source->is(op::constant) || !is_foldable(source) || source->elements() == 0 || !view_of(value).guards.empty())
    return std::nullopt;
  // A model's own bytes may be misaligned.
  const Tensor aligned = copy_of(source->get<Tensor>("value"));
  const std::span numbers = aligned.values<Int>();
  if (numbers.size() < 2 || !std::ranges::all_of(numbers, is_modest)) return std::nullopt;
  const Int step = numbers[1] - numbers[0];
  if (std::ranges::adjacent_find(numbers, [&](Int a, Int b) { return b - a != step; }) != numbers.end())
    return std::nullopt;
  return flatten(view_of(value).index, source->shape()) * step + numbers[0];
}

/// The expression that gives each element, if there is one that cannot overflow.
std::optional<Expr> index_of(Value value) {
  if (value->dtype() != DType::i64) return std::nullopt;
  std::optional<Expr> e = progression_of(value);
  if (value->is(op::index)) e = value->get<Exprs>("value").front();
  if (const auto number = uniform_value(value)) e = number->integer;
  const auto is_small = [](const sym::Term& term) { return is_modest(term.coefficient) && term.factors.size() <= 3; };
  return e && e->terms().size() <= 8 && std::ranges::all_of(e->terms(), is_small) ? e : std::nullopt;
}

Value fold_index_arithmetic(Builder& b, const Node& node) {
  if (!node.is(op::map) || node.inputs.size() != 2) return nullptr;
  const auto x = index_of(node.input(0));
  const auto y = index_of(node.input(1));
  if (!x || !y) return nullptr;
  const auto decided = [&](Expr margin) -> Value {
    if (sym::known_nonnegative(margin)) return full(b, node.shape(), 1, DType::boolean);
    return sym::known_nonnegative(-margin - 1) ? full(b, node.shape(), 0, DType::boolean) : nullptr;
  };
  switch (node.get<Scalar>("op")) {
    case Scalar::add: return index(b, node.shape(), *x + *y);
    case Scalar::sub: return index(b, node.shape(), *x - *y);
    case Scalar::mul: return index(b, node.shape(), *x * *y);
    case Scalar::le: return decided(*y - *x);
    case Scalar::lt: return decided(*y - *x - 1);
    default: return nullptr;
  }
}

// Only what holds for every value, NaN and -0 included.
Value apply_identity(Builder& b, const Node& node) {
  if (!node.is(op::map)) return nullptr;
  const Value x = node.inputs.front();
  const Value y = node.inputs.back();
  const auto other_than = [&](double neutral) {
    return is_number(y, neutral) ? x : is_number(x, neutral) ? y : nullptr;
  };
  switch (node.get<Scalar>("op")) {
    case Scalar::add: return is_float(node.dtype()) ? nullptr : other_than(0);
    case Scalar::mul: return other_than(1);
    case Scalar::div: return is_number(y, 1) ? x : nullptr;
    case Scalar::bit_or: return other_than(0);
    case Scalar::bit_and: return node.dtype() == DType::boolean ? other_than(1) : nullptr;
    case Scalar::select: return is_number(x, 1) || node.input(1) == y ? node.input(1) : is_number(x, 0) ? y : nullptr;
    case Scalar::pow:
      if (is_number(y, 1)) return x;
      if (is_number(y, 2)) return mul(b, x, x);
      return is_number(y, 3) ? mul(b, mul(b, x, x), x) : nullptr;
    case Scalar::cast: {
      if (x->dtype() == node.dtype()) return node.find<Int>("recomputed") ? nullptr : x;
      const bool returns = is_map(x, Scalar::cast) && x->input(0)->dtype() == node.dtype();
      return returns && is_half(node.dtype()) && x->dtype() == DType::f32 ? x->input(0) : nullptr;
    }
    default: return nullptr;
  }
}

/// The expressions through which a value depends on its position, if it is a view or an index.
std::optional<Exprs> position_uses(Value value) {
  if (value->is(op::index)) return value->get<Exprs>("value");
  if (value->is(op::view)) return joined(value->get<Exprs>("index"), value->get<Exprs>("guards"));
  return std::nullopt;
}

// f(broadcast(x), broadcast(y)) -> broadcast(f(x, y)). It keeps a padding mask at [batch, keys].
Value compute_before_broadcast(Builder& b, const Node& node) {
  if (!node.is(op::map) && !node.is(op::contiguous)) return nullptr;
  Exprs uses;
  for (const Value input : node.inputs) {
    const auto through = position_uses(input);
    if (!through) return nullptr;
    uses = joined(std::move(uses), *through);
  }
  Shape small = node.shape();
  const Exprs position = coordinates_of(small);
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (std::ranges::none_of(uses, [&](Expr e) { return e.depends_on(position[axis]); })) small[axis] = 1;
  }
  if (small == node.shape()) return nullptr;
  Values inputs;
  for (const Value input : node.inputs)
    inputs.push_back(view(b, input, {.shape = small, .index = coordinates_of(small)}));
  const Value computed = simplified(b, b.add(*node.op, inputs, node.attributes));
  return view(b, computed, {.shape = node.shape(), .index = coordinates_of(small)});
}

Value gather_to_view(Builder& b, const Node& node) {
  if (!node.is(op::gather)) return nullptr;
  const auto& extents = node.get<Exprs>("extents");
  Exprs values;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    const auto given = index_of(node.input(i + 1));
    if (!given) return nullptr;
    const Expr at = given->range().high < 0 ? *given + extents[i] : *given;
    // The builder has required the axis not to be empty.
    const bool is_at_an_end = at == 0 || at == extents[i] - 1;
    if (!is_at_an_end && !(sym::known_nonnegative(at) && sym::known_at_most(at, extents[i] - 1))) return nullptr;
    values.push_back(at);
  }
  const Exprs index = sym::substitute(node.get<Exprs>("index"), [&](const sym::Atom& leaf) {
    return leaf.kind == sym::Atom::Kind::variable ? std::optional(values[leaf.number]) : std::nullopt;
  });
  return view(b, node.input(0), {.shape = node.shape(), .index = index});
}

Value view_of_one_piece(Builder& b, const Node& node) {
  if (!node.is(op::view) || !node.input(0)->is(op::concat)) return nullptr;
  View how = view_of(&node);
  how.inverse.reset();
  const Int axis = node.input(0)->get<Int>("axis");
  for (const Value piece : node.input(0)->inputs) {
    if (!sym::known_nonnegative(how.index[axis])) break;
    if (sym::known_at_most(how.index[axis], piece->extent(axis) - 1)) return view(b, piece, how);
    how.index[axis] += -piece->extent(axis);
  }
  return nullptr;
}

Value reduce_one_element(Builder& b, const Node& node) {
  if (!node.is(op::reduce) || sym::product(part(node.input(0)->shape(), node.rank(), node.input(0)->rank())) != 1) {
    return nullptr;
  }
  return reshape(b, node.input(0), node.shape());
}

Value simplified(Builder& b, Value value) {
  if (value->is(op::view)) value = view(b, value->input(0), view_of(value));
  constexpr std::array rules{fold_empty,     fold_constant,     fold_index_arithmetic,    apply_identity,
                             gather_to_view, view_of_one_piece, compute_before_broadcast, reduce_one_element};
  for (const auto rule : rules) {
    if (const Value better = rule(b, *value); better && better != value) return simplified(b, better);
  }
  return value;
}

}  // namespace

Graph unfold_constants(const Graph& graph) {
  return rewrite(graph, [](Builder& b, const Node& old, const Values& inputs) -> Value {
    // Moving a weight is part of packing it.
    if (!old.is_static() || inputs.empty() || old.is(op::view) || old.is(op::contiguous) || old.is(op::pack))
      return nullptr;
    return b.add(*old.op, inputs, joined(old.attributes, {{"in_every_run", Int{1}}}));
  });
}

Graph simplify(const Graph& graph) {
  return rewrite(graph, [](Builder& b, const Node& old, const Values& inputs) {
    return simplified(b, b.add(*old.op, inputs, old.attributes));
  });
}

}  // namespace ferrule::passes
