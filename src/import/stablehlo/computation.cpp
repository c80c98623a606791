#include "import/stablehlo/computation.hpp"

#include <ranges>
#include <set>

#include "ops/host.hpp"
#include "ops/training.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

// So few elements are combined one after another, in one kernel.
constexpr Int most_in_sequence = 32;

Values each(const Values& values, const std::function<Value(Value)>& change) {
  Values changed;
  for (const Value x : values) changed.push_back(change(x));
  return changed;
}

/// Combines neighbours. An odd last element stays as it is.
Values halved(Builder& b, const Values& operands, Int length, const Combiner& combine) {
  const auto every_other = [&](Int start) {
    return each(operands, [&](Value x) { return slice(b, x, -1, start, length / 2, 2); });
  };
  Values pairs = combine(b, every_other(0), every_other(1));
  for (std::size_t i = 0; i < pairs.size(); ++i)
    pairs[i] = concat(b, {pairs[i], slice(b, operands[i], -1, length - length % 2, length % 2)}, -1);
  return pairs;
}

}  // namespace

Computation::Computation(const Call& call, const Items& like, std::size_t position) {
  Builder& b = call.b;
  for (const Value x : parts_of(like)) {
    const std::string name = fmt::format("placeholder{}", b.graph().nodes().size());
    parameters.push_back(b.add(op::input, {}, {{"name", name}, {"dtype", x->dtype()}, {"shape", Shape()}}));
  }
  if (parameters.empty()) fail("it has no operands");
  for (const Value result : parts_of(call.computation(position)(grouped_like(like, parameters)))) {
    if (result->rank() > 0) fail("its region must give single elements, not {}", to_string(result->type));
    results.push_back(b.local(result));
  }
  std::set<Value> dependent(parameters.begin(), parameters.end());
  for (const Node& node : b.graph().nodes() | std::views::drop(parameters.back()->id)) {
    if (std::ranges::none_of(node.inputs, [&](Value input) { return dependent.contains(input); })) continue;
    if (!node.is(op::map) && !node.is(op::straight_through))
      fail("its region must be elementwise, and {} is not", node.source);
    dependent.insert(nodes_.emplace_back(&node));
  }
}

Values Computation::applied(Builder& b, const Values& wanted, const Values& arguments) const {
  ensure(arguments.size() == parameters.size(), "a region is given too many or too few values");
  std::map<Value, Value> replaced;
  for (std::size_t i = 0; i < parameters.size(); ++i) replaced[parameters[i]] = arguments[i];
  const Shape shape = arguments.front()->shape();
  const auto spread = [&](Value x) { return broadcast_to(b, replaced.contains(x) ? replaced[x] : x, shape); };
  for (const Value node : nodes_) replaced[node] = b.add(*node->op, each(node->inputs, spread), node->attributes);
  return each(wanted, spread);
}

std::optional<Scalar> Computation::op_of(std::size_t i) const {
  const Value left = parameters[i];
  const Value right = parameters[parameters.size() / 2 + i];
  const Value result = results[i];
  if (!result->is(op::map)) return std::nullopt;
  const Scalar scalar = result->get<Scalar>("op");
  const bool commutes = scalar == Scalar::add || scalar == Scalar::mul || scalar == Scalar::min ||
                        scalar == Scalar::max || scalar == Scalar::bit_and || scalar == Scalar::bit_or;
  if (result->inputs != Values{left, right} && !(commutes && result->inputs == Values{right, left}))
    return std::nullopt;
  if (result->dtype() != DType::boolean) return scalar;
  if (scalar == Scalar::bit_and) return Scalar::min;
  return scalar == Scalar::bit_or ? Scalar::max : scalar;
}

void Computation::expect_combination() const {
  const Values left = part(parameters, 0, std::ssize(parameters) / 2);
  if (!std::ranges::equal(results, left, {}, &Node::type, &Node::type))
    fail("its region must give the types that it takes");
}

Values reduce_last_axis(Builder& b, Values operands, const Values& initial, const Combiner& combine) {
  const Shape kept = part(operands.front()->shape(), 0, operands.front()->rank() - 1);
  Values totals = each(initial, [&](Value x) { return broadcast_to(b, x, kept); });
  std::optional<Int> length = operands.front()->extent(-1).constant();
  if (!length) {
    // A tree's depth would depend on the size.
    const auto step = [&](Builder& inner, Value i, const Values& carried) {
      return LoopStep{.carried =
                          combine(inner, carried, each(operands, [&](Value x) { return take(inner, x, i, -1); }))};
    };
    return loop(b, number(b, operands.front()->extent(-1)), nullptr, totals, step);
  }
  for (; *length > most_in_sequence; *length -= *length / 2) operands = halved(b, operands, *length, combine);
  for (Int i = 0; i < *length; ++i)
    totals = combine(b, totals, each(operands, [&](Value x) { return pick(b, x, -1, i); }));
  return totals;
}

}  // namespace ferrule::stablehlo
