// The two rewrites that make a `linear`: for weights that stay in their blocks, and for a prologue that a product takes
// in.
#include <algorithm>

#include "ops/blocks.hpp"
#include "ops/rules.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

bool has_one_matrix(const Node& node) {
  return node.is(op::contract) && !node.is_static() && node.dtype() == DType::f32 && !node.find<DType>("dtype") &&
         node.get<Int>("batch_axes") == 0 && node.get<Int>("depth") == 1 && node.input(1)->is_static();
}

/// concat(decode(a), decode(b)) -> decode(a, b)
Value joined_decodes(Builder& b, const Node& concat, const Values& pieces) {
  Values blocks;
  for (const Value piece : pieces) {
    if (!piece->is(op::decode) || concat.get<Int>("axis") != 0 ||
        piece->get<std::string>("format") != pieces[0]->get<std::string>("format") ||
        piece->get<Int>("rounds") != pieces[0]->get<Int>("rounds")) {
      return nullptr;
    }
    blocks = joined(blocks, piece->inputs);
  }
  return b.add(op::decode, blocks, pieces[0]->attributes);
}

bool is_transposed(Value value) {
  const View how = view_of(value);
  const Exprs at = coordinates_of(how.shape);
  return viewed(value)->shape() == Shape{how.shape[1], how.shape[0]} && how.guards.empty() &&
         how.index == Exprs{at[1], at[0]};
}

/// Whether a gather takes whole rows of a matrix. Gives their indices.
Value row_indices(Builder& b, const Node& gather, const Values& inputs) {
  const Shape& shape = gather.shape();
  const Exprs at = coordinates_of(shape);
  if (inputs.size() != 2 || shape.empty() || shape.back() != inputs[0]->extent(1) ||
      gather.get<Exprs>("index") != Exprs{sym::variable(0, inputs[0]->extent(0)), at.back()} ||
      std::ranges::any_of(view_of(inputs[1]).index, [&](Expr e) { return e.depends_on(at.back()); }) ||
      !view_of(inputs[1]).guards.empty()) {
    return nullptr;
  }
  return squeeze(b, slice(b, inputs[1], -1, 0, 1), -1);
}

/// The gain that `value` repeats for every row, if that is all it does.
Value gain_of(Value value) {
  const View how = view_of(value);
  const bool is_gain = value->is_static() && viewed(value)->shape() == Shape{value->extent(-1)} && how.guards.empty() &&
                       how.index == Exprs{coordinates_of(how.shape).back()};
  return is_gain ? viewed(value) : nullptr;
}

}  // namespace

Graph keep_blocks_packed(const Graph& graph, const Traits& traits) {
  if (std::ranges::count(graph.nodes(), &op::decode, &Node::op) == 0) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (old.is(op::concat)) return joined_decodes(b, old, inputs);
    const bool is_product = has_one_matrix(old) && is_transposed(inputs[1]) && !traits.is_decomposed(old);
    const Value matrix = is_product ? viewed(inputs[1]) : old.is(op::gather) && !old.is_static() ? inputs[0] : nullptr;
    if (!matrix || !matrix->is(op::decode)) return nullptr;

    const BlockLayout layout = traits.block_layout(block_format_named(matrix->get<std::string>("format")));
    const Value packed = b.add(op::pack, matrix->inputs, attributes_of(layout));
    const Int rows = *matrix->extent(0).constant();
    if (is_product) {
      return b.add(op::linear, {inputs[0], packed},
                   joined(packed->attributes, {{"columns", rows}, {"rounds", matrix->get<Int>("rounds")}}));
    }
    const Value indices = row_indices(b, old, inputs);
    return indices ? unpack_rows(b, packed, layout, rows, *matrix->extent(1).constant(), indices) : nullptr;
  });
}

Graph absorb_prologues(const Graph& graph, const Traits& traits) {
  if (!traits.takes_prologue) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::linear) && !(has_one_matrix(old) && !traits.is_decomposed(old))) return nullptr;
    const Value lhs = inputs[0];
    if (inputs.size() > 2 || old.elements() == 0 || !is_map(lhs, Scalar::mul) ||
        !traits.takes_prologue(sym::floor_div(lhs->elements(), lhs->extent(-1)), lhs->extent(-1)))
      return nullptr;
    const Attributes product =
        old.is(op::linear) ? old.attributes : Attributes{{"columns", *old.extent(-1).constant()}};
    const Value first = lhs->input(0);
    const Value second = lhs->input(1);
    if (first->is(op::rms_norm) && first->get<Int>("depth") == 1 && gain_of(second)) {
      return b.add(op::linear, {first->input(0), inputs[1], gain_of(second)},
                   joined(product, {{"epsilon", first->get<double>("epsilon")}}));
    }
    // The halves of one product cannot meet in its epilogue. Equal nodes are one, so building a SiLU finds a SiLU.
    const bool is_gated =
        first->is(op::map) && viewed(first->input(0)) == viewed(second) && first == silu(b, first->input(0));
    return is_gated ? b.add(op::linear, {first->input(0), inputs[1], second}, product) : nullptr;
  });
}

}  // namespace ferrule::passes
