#include "ops/host.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "ops/rules.hpp"

namespace ferrule::ir {
namespace {

const Type flag_type{DType::boolean, {}};
const Type count_type{DType::i64, {}};

void expect_alike(const Type& given, const Type& expected) {
  if (given.dtype != expected.dtype || given.shape.size() != expected.shape.size()) {
    fail("a subgraph has {} where {} is needed", to_string(given), to_string(expected));
  }
}

void expect_arguments(const Node& node, std::size_t first, std::span<const Value> parameters) {
  for (const Value parameter : parameters) expect_alike(node.input(first++)->type, parameter->type);
}

Type infer_branch(const Node& node) {
  const Graph& taken = *node.get<Subgraph>("then");
  const Graph& skipped = *node.get<Subgraph>("else");
  expect_operands(node, 1 + taken.inputs.size() + skipped.inputs.size());
  expect_alike(node.input(0)->type, flag_type);
  expect_arguments(node, 1, joined(taken.inputs, skipped.inputs));
  if (taken.outputs.size() != skipped.outputs.size())
    fail("the two sides of a branch give different numbers of results");
  return flag_type;
}

Type infer_loop(const Node& node) {
  const Graph& body = *node.get<Subgraph>("body");
  const int carried =
      axis_count(node, "carried", static_cast<int>(std::min(body.inputs.size(), body.outputs.size())) - 1);
  expect_operands(node, body.inputs.size() + 1);
  expect_alike(node.input(0)->type, count_type);
  expect_alike(node.input(1)->type, flag_type);
  expect_alike(body.inputs[0]->type, count_type);
  expect_alike(body.outputs[0].value->type, flag_type);
  expect_arguments(node, 2, std::span(body.inputs).subspan(1));
  for (int i = 1; i <= carried; ++i) expect_alike(body.outputs[i].value->type, body.inputs[i]->type);
  return flag_type;
}

Type declared_type(const Node& node) { return {node.get<DType>("dtype"), node.get<Exprs>("shape")}; }

Type infer_result(const Node& node) {
  expect_operands(node, 1);
  if (!node.input(0)->is(op::branch) && !node.input(0)->is(op::loop)) fail("only a branch or a loop has results");
  if (const Int position = node.get<Int>("position"); position < 0 || position >= result_count(*node.input(0)))
    fail("a {} has no result {}", node.input(0)->op->name, position);
  return declared_type(node);
}

Value parameter(Builder& b, const Type& type) {
  return input(b, fmt::format("argument{}", b.graph().inputs.size()), type);
}

Subgraph finish(Builder& b, const Values& results) {
  for (std::size_t i = 0; i < results.size(); ++i) b.declare_output(fmt::format("result{}", i), results[i]);
  return std::make_shared<Graph>(without_dead_nodes(b.graph()));
}

Value result(Builder& b, Value of, std::size_t position, const Type& type) {
  return b.add(op::result, {of},
               {{"position", static_cast<Int>(position)}, {"dtype", type.dtype}, {"shape", type.shape}});
}

/// A type as it looks from outside a region, whose own symbols are those from `first_inner` on.
Type seen_from_outside(Builder& b, Type type, std::size_t first_inner) {
  for (Expr& extent : type.shape) {
    const std::span inner = std::span(b.fresh_symbols()).subspan(first_inner);
    if (std::ranges::any_of(inner, [&](Expr symbol) { return extent.depends_on(symbol); })) extent = b.fresh_symbol();
  }
  return type;
}

}  // namespace

const Op op::branch{"branch", infer_branch, nullptr, true};
const Op op::loop{"loop", infer_loop, nullptr, true};
const Op op::result{"result", infer_result, nullptr, true};
const Op op::host_call{"host_call", declared_type, nullptr, true};

Int result_count(const Node& node) {
  if (node.is(op::loop)) return std::ssize(node.get<Subgraph>("body")->outputs) - 1;
  return node.is(op::branch) ? std::ssize(node.get<Subgraph>("then")->outputs) : 1;
}

bool controls_flow(const Node& node, std::size_t operand) {
  return node.is(op::loop) ? operand < first_carried_operand : node.is(op::branch) && operand == 0;
}

bool is_carried_in_place(const Node& node, std::size_t operand) {
  if (!node.is(op::loop) || operand < first_carried_operand) return false;
  if (std::cmp_greater_equal(operand - first_carried_operand, node.get<Int>("carried"))) return false;
  const Graph& body = *node.get<Subgraph>("body");
  const Type& type = node.input(operand)->type;
  return body.inputs[operand - 1]->type == type && body.outputs[operand - 1].value->type == type;
}

std::optional<Expr> known_integer(Value scalar) {
  if (const auto number = uniform_value(scalar)) return number->integer;
  return scalar->is(op::index) ? std::optional(scalar->get<Exprs>("value").front()) : std::nullopt;
}

Values branch(Builder& b, Value condition, const Region& then_region, const Region& else_region) {
  const std::size_t first_inner = b.fresh_symbols().size();
  Builder then_builder(b, parameter);
  Builder else_builder(b, parameter);
  const Subgraph taken = finish(then_builder, then_region(then_builder));
  const Subgraph skipped = finish(else_builder, else_region(else_builder));
  const Values operands = joined(joined({reshape(b, condition, {})}, then_builder.captures()), else_builder.captures());
  for (std::size_t i = 0; i < std::min(taken->outputs.size(), skipped->outputs.size()); ++i) {
    const Value one = taken->outputs[i].value;
    const Value other = skipped->outputs[i].value;
    if (one->rank() != other->rank() || one->dtype() != other->dtype()) {
      fail<RankMismatch>("one side gives {} and the other {}", to_string(one->type), to_string(other->type));
    }
  }
  const Value node = b.add(op::branch, operands, {{"then", taken}, {"else", skipped}});
  Values results;
  for (std::size_t i = 0; i < taken->outputs.size(); ++i) {
    Type type = taken->outputs[i].value->type;
    for (int axis = 0; axis < std::ssize(type.shape); ++axis) {
      if (type.shape[axis] != skipped->outputs[i].value->extent(axis)) type.shape[axis] = b.fresh_symbol();
    }
    results.push_back(result(b, node, i, seen_from_outside(b, type, first_inner)));
  }
  return results;
}

Values loop(Builder& b, Value trips, Value condition, const Values& initial, const LoopBody& body) {
  const std::size_t first_inner = b.fresh_symbols().size();
  std::vector<Type> types;
  for (const Value value : initial) types.push_back(value->type);
  while (true) {
    Builder inner(b, parameter);
    const Value iteration = parameter(inner, count_type);
    Values carried;
    for (const Type& type : types) carried.push_back(parameter(inner, type));
    const LoopStep step = body(inner, iteration, carried);
    if (step.carried.size() != types.size())
      fail("the body carries {} values, not {}", step.carried.size(), types.size());

    // An axis that the body changes gets a symbol of its own, and the body is built again.
    bool is_settled = true;
    for (std::size_t i = 0; i < types.size(); ++i) {
      expect_alike(step.carried[i]->type, types[i]);
      for (int axis = 0; axis < initial[i]->rank(); ++axis) {
        Expr& extent = types[i].shape[axis];
        if (extent != initial[i]->extent(axis) || extent == step.carried[i]->extent(axis)) continue;
        extent = b.fresh_symbol();
        is_settled = false;
      }
    }
    if (!is_settled) continue;

    const Value keep_going = step.keep_going ? reshape(inner, step.keep_going, {}) : scalar(inner, 1, DType::boolean);
    const Subgraph graph = finish(inner, joined(joined({keep_going}, step.carried), step.collected));
    const Values limits{trips ? reshape(b, trips, {}) : index(b, {}, std::numeric_limits<Int>::max()),
                        condition ? reshape(b, condition, {}) : scalar(b, 1, DType::boolean)};
    const Value node = b.add(op::loop, joined(joined(limits, initial), inner.captures()),
                             {{"body", graph}, {"carried", Int{std::ssize(initial)}}});
    const auto count = trips && !condition && !step.keep_going ? known_integer(limits[0]) : std::nullopt;
    const Expr iterations = count ? sym::max(*count, 0) : b.fresh_symbol();
    Values results;
    for (const Type& type : types)
      results.push_back(result(b, node, results.size(), seen_from_outside(b, type, first_inner)));
    for (const Value collected : step.collected) {
      const Type each = seen_from_outside(b, collected->type, first_inner);
      results.push_back(result(b, node, results.size(), {each.dtype, joined({iterations}, each.shape)}));
    }
    return results;
  }
}

Exprs read_sizes(Builder& b, Value x) {
  const auto count = x->elements().constant();
  if (!count || !is_integer(x->dtype())) fail("sizes must be a fixed number of integers, not {}", to_string(x->type));
  if (*count >= max_rank) fail("{} sizes are more than a tensor has axes", *count);
  // The result has no elements, and exists for its shape.
  Exprs symbols;
  for (Int i = 0; i < *count; ++i) symbols.push_back(b.fresh_symbol());
  if (*count > 0) {
    b.add(op::host_call, {cast(b, x, DType::i64)},
          {{"function", "read_sizes"}, {"dtype", DType::u8}, {"shape", joined({0}, symbols)}});
  }
  return symbols;
}

Exprs read_integers(Builder& b, Value x) {
  // Far past any size, so that a slice "to INT64_MAX" means the same.
  constexpr double limit = 0x1p40;
  const Value flat = clamp(b, reshape(b, cast(b, x, DType::i64), {x->elements()}), -limit, limit);
  const Exprs parts = read_sizes(b, relu(b, concat(b, {flat, neg(b, flat)}, 0)));
  Exprs integers;
  for (std::size_t i = 0; i < parts.size() / 2; ++i) integers.push_back(parts[i] - parts[i + parts.size() / 2]);
  return integers;
}

}  // namespace ferrule::ir
