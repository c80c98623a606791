// Sorts the rows of each expert product by their choices, so that a kernel reads an expert's weights once for all of
// its rows. The rows stay where they are: a kernel finds them through the order.
#include "ops/experts.hpp"

#include <numeric>

#include "ops/shorthand.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// So few rows are those of one token, whose experts all differ.
constexpr Int few_rows = 16;

/// The rows in the order of their choices, and where each expert's start.
Values counting_sort(Builder& b, Value given, Int experts) {
  const Expr rows = given->extent(0);
  // A gather, so that a choice out of range fails the run.
  const Tensor numbers(DType::i32, {experts});
  std::iota(numbers.values<std::int32_t>().begin(), numbers.values<std::int32_t>().end(), 0);
  const Value choices = take(b, constant(b, numbers), given, 0);
  const auto each_expert = [&](Int count) { return unsqueeze(b, arange(b, count, DType::i32), 1); };
  const Value starts = reduce(b, Scalar::add, cast(b, less(b, choices, each_expert(experts + 1)), DType::i32), {1});
  const Value so_far = cumulative(b, Scalar::add, cast(b, equal(b, choices, each_expert(experts)), DType::i32), 1);
  const Value rank = reshape(b, take_along(b, so_far, unsqueeze(b, choices, 0), 0), {rows});
  const Value places = sub(b, add(b, take(b, starts, choices, 0), rank), 1);
  return {put(b, full(b, {rows}, 0, DType::i64), places, arange(b, rows, DType::i64)), cast(b, starts, DType::i64)};
}

}  // namespace

Graph sort_by_expert(const Graph& graph, const Traits& traits) {
  if (std::ranges::count(graph.nodes(), &op::expert_product, &Node::op) == 0) return graph;
  Value sorted = nullptr;
  Values order;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::expert_product) || inputs.size() > order_operand || inputs[1]->rank() != 3) return nullptr;
    const auto sizes = fixed_sizes(inputs[1]->shape());
    const bool has_kernel = (old.dtype() == DType::f32 || is_half(old.dtype())) && sizes && inputs[1]->elements() != 0;
    if (!has_kernel || old.is_static() || traits.is_decomposed(old))
      return old.op->decompose(b, *b.add(*old.op, inputs));
    if (old.extent(0).constant().value_or(few_rows + 1) <= few_rows) return nullptr;

    // The products of one layer have the same choices.
    const Value choices = inputs[choices_operand];
    const View how = view_of(choices);
    const bool is_new = !sorted || viewed(sorted) != viewed(choices) || sorted->shape() != how.shape ||
                        view_of(sorted).index != how.index || !how.guards.empty() ||
                        order.back()->extent(0) != sizes->front() + 1;
    if (is_new) order = counting_sort(b, choices, sizes->front());
    sorted = how.guards.empty() ? choices : nullptr;
    return b.add(*old.op, joined(inputs, order));
  });
}

}  // namespace ferrule::passes
