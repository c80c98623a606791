#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Value loss_of(Call& call, Value log_probabilities) {
  std::optional<Int> ignored;
  if (call.has_attribute("ignore_index")) ignored = call.integer("ignore_index");
  const auto reduction = mode_named<LossReduction>(call.choice("reduction", {"mean", "sum", "none"}));
  const Value loss =
      negative_log_likelihood(call.b, log_probabilities, call.input(1), call.optional(2), ignored, reduction);
  return cast(call.b, loss, call.input(0)->dtype());
}

Item softmax_cross_entropy(Call& call) {
  const Value log_probabilities = log_softmax(call.b, widened(call.b, call.input(0)), 1);
  call.set(1, cast(call.b, log_probabilities, call.input(0)->dtype()));
  return loss_of(call, log_probabilities);
}

}  // namespace

OpRows loss_ops() {
  return {
      {"NegativeLogLikelihoodLoss", [](Call& call) -> Item { return loss_of(call, call.input(0)); }},
      {"SoftmaxCrossEntropyLoss", softmax_cross_entropy},
  };
}

}  // namespace ferrule::onnx
