// Matrix products and attention.
#include <cmath>

#include "ops/movement.hpp"
#include "ops/normalization.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

constexpr double masked = -infinity;

[[noreturn]] void mismatch(const Node& node) {
  fail("{} cannot multiply {} by {}", node.op->name, to_string(node.input(0)->type), to_string(node.input(1)->type));
}

Shape squares_of(Value matrix) {
  return {sym::ceil_div(matrix->extent(0), scaled_square), sym::ceil_div(matrix->extent(1), scaled_square)};
}

Type infer_contract(const Node& node) {
  const bool may_have_scales = node.input(1)->dtype() == DType::f8e4m3 && node.input(1)->rank() == 2;
  const bool has_scales =
      may_have_scales && node.inputs.size() == 3 && node.input(2)->type == Type{DType::f32, squares_of(node.input(1))};
  if (!has_scales) expect_operands(node, 2);
  const Value lhs = node.input(0);
  const Value rhs = node.input(1);
  const int batch = axis_count(node, "batch_axes", lhs->rank());
  const int rows_end = lhs->rank() - axis_count(node, "depth", lhs->rank() - batch);
  const auto* sums = node.find<DType>("dtype");
  const auto fits = [&](Value operand) {
    const DType dtype = operand->dtype();
    if (!sums) return dtype == lhs->dtype() && contains(Domain::numbers, dtype);
    return *sums == DType::i32 ? is_integer(dtype) && size_of(dtype) <= 2
                               : *sums == DType::f32 && dtype == DType::f8e4m3;
  };
  if (!fits(lhs) || !fits(rhs) || rhs->rank() == 0 || rows_end == lhs->rank() ||
      part(rhs->shape(), 0, rhs->rank() - 1) !=
          joined(part(lhs->shape(), 0, batch), part(lhs->shape(), rows_end, lhs->rank()))) {
    mismatch(node);
  }
  return {sums ? *sums : lhs->dtype(), joined(part(lhs->shape(), 0, rows_end), {rhs->extent(-1)})};
}

/// The left operand's last axis meets axis `meeting` of the right one, which is -1 or -2. The other one remains.
Type infer_batched(const Node& node, int meeting) {
  expect_operands(node, 2);
  const Value lhs = node.input(0);
  const Value rhs = node.input(1);
  const int rank = lhs->rank();
  if (rank < 2 || rhs->rank() != rank || part(lhs->shape(), 0, rank - 2) != part(rhs->shape(), 0, rank - 2) ||
      lhs->extent(-1) != rhs->extent(meeting) || !is_float(lhs->dtype()) || !is_float(rhs->dtype())) {
    mismatch(node);
  }
  return {meeting == -1 ? lhs->dtype() : rhs->dtype(),
          joined(part(lhs->shape(), 0, rank - 1), {rhs->extent(-3 - meeting)})};
}

Value share_heads(Builder& b, Value x, Value q) {
  if (q->rank() < 3 || x->rank() != q->rank() || x->extent(-3) == q->extent(-3)) return x;
  const Expr group = sym::floor_div(q->extent(-3), x->extent(-3));
  b.unify(group * x->extent(-3), q->extent(-3), "the query heads must be a multiple of the key and value heads");
  return with_shape(b, repeat(b, x, group, -3), with_extent(x->shape(), -3, q->extent(-3)));
}

}  // namespace

const Op op::contract{"contract", infer_contract};
const Op op::scores{"scores", [](const Node& node) { return infer_batched(node, -1); }};
const Op op::attend{
    "attend", [](const Node& node) {
      axis_count(node, "zeroing", 2);
      if (node.find<Int>("weighing") && axis_count(node, "weighing", 2) == 2 && node.input(1)->extent(-1) != 2)
        mismatch(node);
      return infer_batched(node, -2);
    }};

Value attention_weights(Builder& b, Value logits, Zeroing zeroing) {
  if (zeroing == Zeroing::masked) return safe_softmax(b, logits, -1);
  const Value weights = softmax(b, logits, -1);
  return zeroing == Zeroing::nan ? where(b, is_nan(b, weights), 0, weights) : weights;
}

Value attend(Builder& b, Value logits, Value values, Weighing weighing) {
  return b.add(op::attend, {logits, values}, {{"zeroing", Int{0}}, {"weighing", static_cast<Int>(weighing)}});
}

Value contract(Builder& b, Value lhs, Value rhs, Int batch_axes, Int depth, std::optional<DType> sums) {
  Attributes attributes{{"batch_axes", batch_axes}, {"depth", depth}};
  if (sums) attributes.emplace_back("dtype", *sums);
  return b.add(op::contract, {lhs, rhs}, std::move(attributes));
}

Value matmul(Builder& b, Value lhs, Value rhs) {
  const std::string complaint = fmt::format("cannot multiply {} by {}", to_string(lhs->type), to_string(rhs->type));
  if (lhs->rank() == 0 || rhs->rank() == 0 || lhs->dtype() != rhs->dtype()) fail("{}", complaint);
  const Expr depth = b.unify(lhs->extent(-1), rhs->extent(rhs->rank() == 1 ? 0 : -2), complaint);
  if (rhs->rank() == 1) return squeeze(b, matmul(b, lhs, unsqueeze(b, rhs, -1)), -1);
  if (lhs->rank() == 1) return squeeze(b, matmul(b, unsqueeze(b, lhs, 0), rhs), -2);
  const Shape lhs_batch = part(lhs->shape(), 0, lhs->rank() - 2);
  const Shape rhs_batch = part(rhs->shape(), 0, rhs->rank() - 2);
  const Shape left{lhs->extent(-2), depth};
  const Shape right{depth, rhs->extent(-1)};
  lhs = with_shape(b, lhs, joined(lhs_batch, left));
  rhs = with_shape(b, rhs, joined(rhs_batch, right));
  if (rhs_batch.empty()) return contract(b, lhs, rhs, 0, 1);
  const Shape batch = broadcast_shapes(b, lhs_batch, rhs_batch);
  return contract(b, broadcast_to(b, lhs, joined(batch, left)), broadcast_to(b, rhs, joined(batch, right)),
                  std::ssize(batch), 1);
}

Value attention_logits(Builder& b, Value q, Value k, const AttentionOptions& options) {
  Value logits = matmul(b, q, move_axis(b, share_heads(b, k, q), -1, -2));
  logits = options.scale ? mul(b, logits, *options.scale)
                         : mul(b, logits, div(b, 1, sqrt(b, number(b, q->extent(-1), q->dtype()))));
  if (options.soft_cap != 0) logits = mul(b, tanh(b, mul(b, logits, 1 / options.soft_cap)), options.soft_cap);
  if (options.mask) {
    const Value mask = broadcast_to(b, options.mask, logits->shape());
    logits = mask->dtype() == DType::boolean ? where(b, mask, logits, masked) : add(b, logits, mask);
  }
  if (options.causal) {
    const Shape& shape = logits->shape();
    const Value seen = add(b, iota(b, shape, -2), index(b, {}, logits->extent(-1) - logits->extent(-2)));
    logits = where(b, less_equal(b, iota(b, shape, -1), seen), logits, masked);
  }
  return logits;
}

Value attention(Builder& b, Value q, Value k, Value v, const AttentionOptions& options) {
  if (q->rank() < 2 || k->rank() < 2 || v->rank() < 2) fail("attention needs operands with at least 2 axes");
  // A query that sees no key gives zeros, as in PyTorch.
  const Zeroing zeroing = options.mask != nullptr || options.causal ? Zeroing::masked : Zeroing::none;
  return matmul(b, attention_weights(b, attention_logits(b, q, k, options), zeroing), share_heads(b, v, q));
}

}  // namespace ferrule::ir
