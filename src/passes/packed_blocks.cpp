// Has each product whose weights can stay in their blocks read them there.
#include <algorithm>

#include "ops/blocks.hpp"
#include "ops/experts.hpp"
#include "ops/rules.hpp"
#include "ops/shorthand.hpp"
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
    blocks = joined(std::move(blocks), piece->inputs);
  }
  return b.add(op::decode, blocks, pieces[0]->attributes);
}

/// Whether the columns of [matrices..., depth, columns] are the rows of the matrix that it views, in their order.
bool is_transposed(Value value) {
  const View how = view_of(value);
  const int depth = value->rank() - 2;
  const Exprs at = coordinates_of(how.shape);
  const Shape lines = joined(part(how.shape, 0, depth), {how.shape.back()});
  return viewed(value)->shape() == Shape{sym::product(lines), how.shape[depth]} && how.guards.empty() &&
         how.index == Exprs{flatten(joined(part(at, 0, depth), {at.back()}), lines), at[depth]};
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
  return pick(b, inputs[1], -1, Expr(0));
}

}  // namespace

Graph keep_blocks_packed(const Graph& graph, const Traits& traits) {
  if (std::ranges::count(graph.nodes(), &op::decode, &Node::op) == 0) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (old.is(op::concat)) return joined_decodes(b, old, inputs);
    const bool has_experts = old.is(op::expert_product);
    const bool is_product =
        (has_experts || has_one_matrix(old)) && is_transposed(inputs[1]) && !traits.is_decomposed(old);
    if (!is_product && (!old.is(op::gather) || old.is_static())) return nullptr;
    const Value matrix = is_product ? viewed(inputs[1]) : inputs[0];
    if (!matrix->is(op::decode)) return nullptr;

    const BlockLayout layout = traits.block_layout(block_format_named(matrix->get<std::string>("format")));
    Attributes attributes = attributes_of(layout);
    if (has_experts) attributes.emplace_back("matrices", *inputs[1]->extent(0).constant());
    const Value packed = b.add(op::pack, matrix->inputs, attributes);
    if (is_product) {
      Values operands = inputs;
      operands[1] = packed;
      return b.add(
          has_experts ? op::expert_product : op::linear, operands,
          joined(attributes, {{"columns", *old.extent(-1).constant()}, {"rounds", matrix->get<Int>("rounds")}}));
    }
    const Int rows = *matrix->extent(0).constant();
    const Value indices = row_indices(b, old, inputs);
    return indices ? unpack_rows(b, packed, layout, rows, *matrix->extent(1).constant(), indices) : nullptr;
  });
}

}  // namespace ferrule::passes
