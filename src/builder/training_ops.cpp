// The builder's ops that matter only to training.
#include "builder/operation.hpp"
#include "ferrule/ops.hpp"
#include "ops/training.hpp"

namespace ferrule {

using detail::Operation;

Value dropout(const Value& x, double ratio) {
  const Operation operation("dropout", x);
  const ir::Value node = operation.node(x);
  return operation.build([&](ir::Builder& b) { return mul(b, node, dropout_factors(b, node, ratio)); });
}

Value batch_norm(const Value& x, const BatchNormWeights& weights, double epsilon, double momentum) {
  const Operation operation("batch_norm", x);
  ir::Values operands;
  for (const Value& each : {x, weights.gain, weights.bias, weights.mean, weights.variance})
    operands.push_back(operation.node(each));
  return operation.build([&](ir::Builder& b) {
    return b.add(ir::op::batch_norm, operands, {{"epsilon", epsilon}, {"momentum", momentum}});
  });
}

Value cross_entropy(const Value& logits, const Value& labels) {
  const Operation operation("cross_entropy", logits);
  return operation.build(
      [&](ir::Builder& b) { return ir::cross_entropy(b, operation.node(logits), operation.node(labels)); });
}

Value stop_gradient(const Value& x) {
  const Operation operation("stop_gradient", x);
  const ir::Value node = operation.node(x);
  return operation.build(
      [&](ir::Builder& b) { return straight_through(b, node, full(b, node->shape(), 0, node->dtype())); });
}

}  // namespace ferrule
