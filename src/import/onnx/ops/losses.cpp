#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Value negative_log_likelihood(Call& call, Value log_probabilities) {
  Builder& b = call.b;
  Value labels = cast(b, call.input(1), DType::i64);
  Value counts = full(b, labels->shape(), 1, DType::boolean);
  if (call.has_attribute("ignore_index")) counts = differ(b, labels, number(b, call.integer("ignore_index")));
  labels = where(b, counts, labels, 0);
  const Value chosen = widened(b, squeeze(b, take_along(b, log_probabilities, unsqueeze(b, labels, 1), 1), 1));
  const Value weight = call.has(2) ? take(b, widened(b, call.input(2)), labels, 0) : scalar(b, 1, chosen->dtype());
  Value loss = where(b, counts, neg(b, mul(b, chosen, weight)), 0);
  const Text reduction = call.choice("reduction", {"mean", "sum", "none"});
  const Ints all = axis_range(0, labels->rank());
  if (reduction != "none") loss = reduce(b, Scalar::add, loss, all);
  if (reduction == "mean") loss = div(b, loss, reduce(b, Scalar::add, where(b, counts, weight, 0), all));
  return cast(b, loss, call.input(0)->dtype());
}

Item cross_entropy(Call& call) {
  const Value log_probabilities = log_softmax(call.b, widened(call.b, call.input(0)), 1);
  call.set(1, cast(call.b, log_probabilities, call.input(0)->dtype()));
  return negative_log_likelihood(call, log_probabilities);
}

}  // namespace

OpRows loss_ops() {
  return {
      {"NegativeLogLikelihoodLoss", [](Call& call) -> Item { return negative_log_likelihood(call, call.input(0)); }},
      {"SoftmaxCrossEntropyLoss", cross_entropy},
  };
}

}  // namespace ferrule::onnx
