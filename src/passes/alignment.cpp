#include "passes/alignment.hpp"

#include <algorithm>

#include "ops/movement.hpp"
#include "ops/ops.hpp"
#include "passes/layouts.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// A cache line of 16-bit elements.
constexpr Int line = 64;
constexpr Int least_padded_axis = 1024;
// With fewer rows, columns or terms, a copy takes too large a share of the time.
constexpr Int least_axis = 512;

Expr aligned(Expr extent) {
  const Int size = extent.constant().value_or(0);
  return size >= least_padded_axis && size % 8 != 0 ? sym::round_up(extent, line) : extent;
}

/// Whether a matrix lies in memory column by column.
bool is_turned(Value matrix) {
  const auto innermost = matrix->rank() == 2 ? layout_for_streaming(matrix, 0) : std::nullopt;
  return innermost && is_row_major(viewed(matrix)->shape(), *innermost);
}

/// In the order in which it lies, so that the two gradients of a layer share one copy.
Value padded(Builder& b, Value x, Expr rows, Expr columns) {
  if (rows == x->extent(-2) && columns == x->extent(-1)) return x;
  if (is_turned(x) && !x->is_static()) return move_axis(b, padded(b, move_axis(b, x, 0, 1), columns, rows), 0, 1);
  const Value larger = pad_axis(b, pad_axis(b, x, -2, 0, rows - x->extent(-2)), -1, 0, columns - x->extent(-1));
  return x->is_static() ? larger : contiguous(b, larger);
}

}  // namespace

Graph align_products(const Graph& graph, const Traits& traits) {
  const auto rows_for = [](const Node& product) {
    return is_turned(product.input(0)) ? aligned(product.extent(-2)) : product.extent(-2);
  };
  const auto is_odd = [&](const Node& node) {
    if (!node.is(op::contract) || node.is_static() || multiplies_codes(node) || node.get<Int>("batch_axes") != 0 ||
        node.get<Int>("depth") != 1 || node.rank() < 2 ||
        !is_half(traits.activation_storage(traits.type_of(node, false))))
      return false;
    const Expr depth = node.input(0)->extent(-1);
    return std::min({row_count(node).range().low, node.extent(-1).range().low, depth.range().low}) >= least_axis &&
           (rows_for(node) != node.extent(-2) || aligned(node.extent(-1)) != node.extent(-1) ||
            aligned(depth) != depth);
  };
  if (traits.panel_for || std::ranges::none_of(graph.nodes(), is_odd)) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!is_odd(old)) return nullptr;
    const Expr depth = aligned(old.input(0)->extent(-1));
    const Values operands{padded(b, inputs[0], rows_for(old), depth),
                          padded(b, inputs[1], depth, aligned(old.extent(-1)))};
    return view(b, b.add(op::contract, operands, old.attributes),
                {.shape = old.shape(), .index = coordinates_of(old.shape())});
  });
}

}  // namespace ferrule::passes
