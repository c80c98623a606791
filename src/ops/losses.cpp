#include "ops/losses.hpp"

#include "ops/shorthand.hpp"

namespace ferrule::ir {

Value negative_log_likelihood(Builder& b, Value log_probabilities, Value labels, Value weights,
                              std::optional<Int> ignored_label, LossReduction reduction) {
  if (!is_integer(labels->dtype())) fail("labels must be integers, not {}", to_string(labels->type));
  labels = cast(b, labels, DType::i64);
  const Value counts =
      ignored_label ? differ(b, labels, number(b, *ignored_label)) : full(b, labels->shape(), 1, DType::boolean);
  labels = where(b, counts, labels, 0);
  const Value chosen = widened(b, squeeze(b, take_along(b, log_probabilities, unsqueeze(b, labels, 1), 1), 1));
  const Value weight = weights ? take(b, widened(b, weights), labels, 0) : scalar(b, 1, chosen->dtype());
  Value loss = where(b, counts, neg(b, mul(b, chosen, weight)), 0);
  const Ints all = axes_between(0, labels->rank());
  if (reduction != LossReduction::none) loss = reduce(b, Scalar::add, loss, all);
  if (reduction == LossReduction::mean) loss = div(b, loss, reduce(b, Scalar::add, where(b, counts, weight, 0), all));
  return cast(b, loss, log_probabilities->dtype());
}

}  // namespace ferrule::ir
