// An index-style kernel is ordinary ops between two kinds of edge, which keep it one kernel. Without the edges,
// `simplify` turns its reads into views, and it fuses like anything else. A sum of products of two views is then a
// contraction.
#include <algorithm>

#include "ops/rules.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

bool moves_along(Value operand, int axis) {
  const View how = view_of(operand);
  const Expr along = coordinates_of(how.shape)[axis];
  return along != 0 && std::ranges::any_of(joined(how.index, how.guards), [&](Expr e) { return e.depends_on(along); });
}

/// Just these axes, in this order. The operand repeats along the others.
Value with_axes(Builder& b, Value operand, const Ints& axes) {
  View how{.index = Exprs(operand->rank(), 0)};
  for (const Int axis : axes) {
    how.index[axis] = sym::coordinate(static_cast<int>(how.shape.size()), operand->extent(axis));
    how.shape.push_back(operand->extent(axis));
  }
  return view(b, operand, how);
}

/// Gives null and a reason if the sum is no matrix product.
Value as_contraction(Builder& b, const Node& sum, Value terms, MissedFusion& why) {
  if (!is_map(viewed(terms), Scalar::mul) || !view_of(terms).guards.empty()) {
    why = {sum.source, "its terms are not products of two factors", "move other factors out of the sum"};
    return nullptr;
  }
  const Value lhs = view(b, viewed(terms)->input(0), view_of(terms));
  const Value rhs = view(b, viewed(terms)->input(1), view_of(terms));
  Ints batch;
  Ints rows;
  Ints columns;
  for (int axis = 0; axis < sum.rank(); ++axis)
    (!moves_along(rhs, axis) ? rows : moves_along(lhs, axis) ? batch : columns).push_back(axis);
  if (columns.empty() ||
      std::ranges::none_of(rows, [&](Int axis) { return moves_along(lhs, static_cast<int>(axis)); })) {
    why = {sum.source,
           "one of its factors changes with every axis of the result, or is read at an index that may be out of range",
           "a matrix product reads each factor at sums of the indices, and leaves an axis out of each"};
    return nullptr;
  }
  const Ints depth{sum.rank()};
  const Ints order = joined(joined(batch, rows), columns);
  Shape shape;
  for (const Int axis : order) shape.push_back(sum.extent(axis));
  const Expr width = sym::product(std::span(shape).last(columns.size()));
  const Value matrix = reshape(b, with_axes(b, rhs, joined(joined(batch, depth), columns)),
                               joined(part(shape, 0, std::ssize(batch)), {terms->extent(-1), width}));
  const Value product =
      contract(b, with_axes(b, lhs, joined(joined(batch, rows), depth)), matrix, std::ssize(batch), 1);
  return transpose(b, reshape(b, product, shape), inverse_of(order));
}

}  // namespace

Graph raise_kernels(const Graph& graph, const Names& parts, std::vector<MissedFusion>* missed) {
  const auto is_raised = [&](const Node& node) {
    const auto* part = node.find<std::string>("kernel_edge");
    return part && (std::ranges::count(parts, "all") > 0 || std::ranges::count(parts, *part) > 0);
  };
  if (std::ranges::none_of(graph.nodes(), is_raised)) return graph;
  const Graph opened = rewrite(graph, [&](Builder&, const Node& old, const Values& inputs) {
    return is_raised(old) && old.is(op::contiguous) ? inputs[0] : nullptr;
  });
  if (std::ranges::none_of(opened.nodes(), is_raised)) return opened;
  return rewrite(simplify(opened), [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!is_raised(old) || !old.is(op::reduce) || old.get<Int>("depth") != 1) return nullptr;
    MissedFusion why;
    const Value product = as_contraction(b, old, inputs[0], why);
    if (!product && missed) missed->push_back(why);
    return product;
  });
}

}  // namespace ferrule::passes
