#include "ops/experts.hpp"

#include "ops/blocks.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

/// Of the weights, packed or not.
Type matrices_of(const Node& node) {
  const auto layout = layout_of(node);
  if (!layout) return node.input(1)->type;
  const Int depth = node.input(0)->extent(-1).constant().value_or(0);
  const Int count = node.get<Int>("matrices");
  const Int columns = node.get<Int>("columns");
  if (std::min({depth, count, columns}) <= 0 || depth % layout->format.size != 0 ||
      node.input(1)->type != Type{DType::u8, {Expr(count) * packed_bytes(*layout, columns, depth)}}) {
    fail("{} are not {} packed matrices of {} by {}", to_string(node.input(1)->type), count, depth, columns);
  }
  return {DType::f32, {count, depth, columns}};
}

Type infer_expert_product(const Node& node) {
  if (node.inputs.size() != order_operand) expect_operands(node, starts_operand + 1);
  const Value x = node.input(0);
  if (x->rank() != 2) fail("expert_product needs a matrix of rows, not {}", to_string(x->type));
  const Type weights = matrices_of(node);
  if (weights.shape.size() != 3 || weights.shape[1] != x->extent(1) || weights.dtype != x->dtype() ||
      !contains(Domain::numbers, x->dtype())) {
    fail("cannot multiply {} by the experts {}", to_string(x->type), to_string(weights));
  }
  for (std::size_t i = choices_operand; i < node.inputs.size(); ++i) {
    const Type wanted{DType::i64, {i == starts_operand ? weights.shape[0] + 1 : x->extent(0)}};
    if (node.input(i)->type != wanted)
      fail("operand {} of expert_product must be {}, not {}", i, to_string(wanted), to_string(node.input(i)->type));
  }
  return {x->dtype(), {x->extent(0), weights.shape[2]}};
}

Value decompose_expert_product(Builder& b, const Node& node) {
  Value weights = node.input(1);
  if (const auto layout = layout_of(node)) {
    const Ints sizes = *fixed_sizes(matrices_of(node).shape);
    const Expr padded = sym::round_up(sizes[2], layout->width);
    const Shape lines{sizes[0], sizes[2]};
    const Value rows = index(b, lines, flatten(coordinates_of(lines), Shape{sizes[0], padded}));
    weights = move_axis(b, unpack_rows(b, weights, *layout, sizes[0] * *padded.constant(), sizes[1], rows), 1, 2);
  }
  return squeeze(b, matmul(b, unsqueeze(b, node.input(0), 1), take(b, weights, node.input(choices_operand), 0)), 1);
}

}  // namespace

const Op op::expert_product{"expert_product", infer_expert_product, decompose_expert_product};

Value expert_matmul(Builder& b, Value x, Value weights, Value choices) {
  const std::string complaint =
      fmt::format("cannot multiply {} by the experts {}", to_string(x->type), to_string(weights->type));
  if (x->rank() == 0 || weights->rank() != 3) fail("{}", complaint);
  if (!is_integer(choices->dtype())) fail("the choices must be integers, not {}", to_string(choices->type));
  const Expr depth = b.unify(x->extent(-1), weights->extent(1), complaint);
  b.require(sym::max(weights->extent(0) - 1, -choices->elements()), "there are no experts to choose from");
  const Value spread = broadcast_to(b, x, joined(choices->shape(), {x->extent(-1)}));
  const Value product = b.add(op::expert_product, {reshape(b, spread, {choices->elements(), depth}),
                                                   with_shape(b, weights, with_extent(weights->shape(), 1, depth)),
                                                   flattened(b, cast(b, choices, DType::i64))});
  return reshape(b, product, joined(choices->shape(), {weights->extent(2)}));
}

}  // namespace ferrule::ir
