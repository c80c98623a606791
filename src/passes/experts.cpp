// Sorts the rows of each expert product by their choices, so that a kernel reads an expert's weights once for all of
// its rows. The rows stay where they are: a kernel finds them through the order.
#include "ops/experts.hpp"

#include <numeric>

#include "ops/selection.hpp"
#include "ops/shorthand.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// So few rows are those of one token, whose experts all differ.
constexpr Int few_rows = 16;

/// A gather, so that a choice out of range fails the run.
Value checked(Builder& b, Value choices, Int experts) {
  const Tensor numbers(DType::i32, {experts});
  std::iota(numbers.values<std::int32_t>().begin(), numbers.values<std::int32_t>().end(), 0);
  return take(b, constant(b, numbers), choices, 0);
}

}  // namespace

Graph sort_by_expert(const Graph& graph, const Traits& traits) {
  if (std::ranges::count(graph.nodes(), &op::expert_product, &Node::op) == 0) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::expert_product) || inputs.size() > order_operand || inputs[1]->rank() != 3) return nullptr;
    const auto sizes = fixed_sizes(inputs[1]->shape());
    const bool has_kernel = (old.dtype() == DType::f32 || is_half(old.dtype())) && sizes && inputs[1]->elements() != 0;
    if (!has_kernel || old.is_static() || traits.is_decomposed(old)) return old.op->decompose(b, *b.add(*old.op, inputs));
    if (old.extent(0).constant().value_or(few_rows + 1) <= few_rows) return nullptr;

    const Value choices = checked(b, inputs[choices_operand], sizes->front());
    const Value is_before = less(b, choices, unsqueeze(b, arange(b, sizes->front() + 1, DType::i32), 1));
    const Value starts = reduce(b, Scalar::add, cast(b, is_before, DType::i32), {1});
    return b.add(*old.op, joined(inputs, {argsort(b, choices, false), cast(b, starts, DType::i64)}));
  });
}

}  // namespace ferrule::passes
