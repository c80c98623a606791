#include "ops/training.hpp"

#include <algorithm>

#include "ops/rules.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

Type infer_dropout(const Node& node) {
  expect_operands(node, 1);
  const double ratio = node.get<double>("ratio");
  if (!(ratio >= 0 && ratio <= 1)) fail("the ratio of dropout must be from 0 to 1, not {}", ratio);
  if (!contains(Domain::floats, node.input(0)->dtype()))
    fail("dropout is not defined for {}", to_string(node.input(0)->type));
  return node.input(0)->type;
}

Type infer_batch_norm(const Node& node) {
  expect_operands(node, node.inputs.size() > 3 ? 5 : 3);
  node.get<double>("epsilon");
  node.get<double>("momentum");
  const Value x = node.input(0);
  for (const Value each : std::span(node.inputs).subspan(1)) {
    if (x->rank() < 2 || !contains(Domain::floats, x->dtype()) || each->type != Type{x->dtype(), {x->extent(1)}})
      fail("cannot normalise the channels of {} with {}", to_string(x->type), to_string(each->type));
  }
  return x->type;
}

Value decompose_batch_norm(Builder& b, const Node& node) {
  const Channels channels(b, node.input(0));
  const bool is_running = node.inputs.size() > 3;
  const Value variance = is_running ? node.input(4) : channels.variance();
  const Value factor = div(b, node.input(1), sqrt(b, add(b, variance, node.get<double>("epsilon"))));
  const Value centered = is_running ? sub(b, channels.x, channels.spread(node.input(3))) : channels.centered();
  return add(b, mul(b, centered, channels.spread(factor)), channels.spread(node.input(2)));
}

Type infer_cross_entropy(const Node& node) {
  expect_operands(node, 2);
  const Value logits = node.input(0);
  if (logits->rank() == 0 || !contains(Domain::floats, logits->dtype()) ||
      node.input(1)->type != Type{DType::i64, part(logits->shape(), 0, logits->rank() - 1)}) {
    fail("the labels {} do not fit the logits {}", to_string(node.input(1)->type), to_string(logits->type));
  }
  return {logits->dtype(), node.input(1)->shape()};
}

Value decompose_cross_entropy(Builder& b, const Node& node) {
  const Value logits = node.input(0);
  const Value labels = where(b, less(b, node.input(1), 0), index(b, {}, logits->extent(-1)), node.input(1));
  const Value picked = squeeze(b, take_along(b, logits, unsqueeze(b, labels, -1), -1), -1);
  const Value peak = reduce(b, Scalar::max, logits, {-1});
  const Value total = reduce(b, Scalar::add, exp(b, sub(b, logits, unsqueeze(b, peak, -1))), {-1});
  return add(b, sub(b, peak, picked), log(b, total));
}

Type infer_pair(const Node& node) {
  expect_operands(node, 2);
  if (node.input(0)->type != node.input(1)->type)
    fail("{} cannot take {} and {}", node.op->name, to_string(node.input(0)->type), to_string(node.input(1)->type));
  return node.input(0)->type;
}

}  // namespace

const Op op::dropout_factors{"dropout_factors", infer_dropout,
                             [](Builder& b, const Node& node) { return full(b, node.shape(), 1, node.dtype()); }};
const Op op::batch_norm{"batch_norm", infer_batch_norm, decompose_batch_norm};
const Op op::cross_entropy{"cross_entropy", infer_cross_entropy, decompose_cross_entropy};
const Op op::straight_through{"straight_through", infer_pair, [](Builder&, const Node& node) { return node.input(0); }};
const Op op::times_slope{"times_slope", infer_pair, [](Builder& b, const Node& node) {
                           return where(b, recomputed(b, equal(b, node.input(0), 0)), 0,
                                        mul(b, node.input(0), node.input(1)));
                         }};

Value dropout_factors(Builder& b, Value x, double ratio) {
  if (ratio == 0) return full(b, x->shape(), 1, x->dtype());
  return b.add(op::dropout_factors, {x}, {{"ratio", ratio}, {"stream", Int{std::ssize(b.graph().nodes())}}});
}

Value cross_entropy(Builder& b, Value logits, Value labels) {
  if (!is_integer(labels->dtype())) fail("labels must be integers, not {}", to_string(labels->type));
  const std::string complaint =
      fmt::format("the labels {} do not fit the logits {}", to_string(labels->type), to_string(logits->type));
  if (labels->rank() + 1 != logits->rank()) fail("{}", complaint);
  for (int axis = 0; axis < labels->rank(); ++axis) b.unify(labels->extent(axis), logits->extent(axis), complaint);
  const Value wide = widened(b, logits);
  const Value fitted = with_shape(b, cast(b, labels, DType::i64), part(logits->shape(), 0, labels->rank()));
  return cast(b, b.add(op::cross_entropy, {wide, fitted}), logits->dtype());
}

Value sum_in_steps(Builder& b, Value x, Ints axes) {
  std::ranges::sort(axes);
  const bool has_steps = axes.size() > 1 && axes[0] == 0 && x->extent(0) != 1;
  if (!has_steps) return reduce(b, Scalar::add, x, axes);
  return reduce(b, Scalar::add, reduce(b, Scalar::add, x, part(axes, 1, std::ssize(axes))), {0});
}

Value recomputed(Builder& b, const Node& map, const Values& operands) {
  const Attributes mark = map.find<Int>("recomputed") ? Attributes{} : Attributes{{"recomputed", Int{1}}};
  return b.add(*map.op, operands, joined(map.attributes, mark));
}

Value Channels::spread(Value per_channel) const {
  return reshape(b, per_channel, joined({x->extent(1)}, Shape(x->rank() - 2, 1)));
}

Value Channels::sum(Value terms) const {
  Ints axes{0};
  for (int axis = 2; axis < x->rank(); ++axis) axes.push_back(axis);
  return sum_in_steps(b, terms, axes);
}

Value Channels::count() const { return number(b, x->extent(0) * sym::product(axes_from(x, 2)), x->dtype()); }

}  // namespace ferrule::ir
