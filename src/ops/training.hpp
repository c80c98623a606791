// Named ops that matter to gradients or to training. Each decomposes to what it means in inference.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

namespace op {
/// (x) {ratio, stream}: what dropout multiplies `x` by. That is 1 until a trainer replaces it.
extern const Op dropout_factors;
/// (x[batch, channels, positions...], gain, bias, mean, variance) {epsilon, momentum}. Without the last two operands
/// it uses the moments of the batch. `momentum` is the share that those have in the next running statistics.
extern const Op batch_norm;
/// (logits[..., classes], labels i64[...]): minus the logarithm of each label's softmax. A negative label fails the
/// run.
extern const Op cross_entropy;
/// (value, surrogate): the first, with the gradient of the second.
extern const Op straight_through;
/// (cotangent, slope): their product, but 0 wherever the cotangent is. So an infinite slope in the side of a select
/// that was not taken does no harm.
extern const Op times_slope;
}  // namespace op

Value dropout_factors(Builder& b, Value x, double ratio);
inline Value dropout(Builder& b, Value x, double ratio) { return mul(b, x, dropout_factors(b, x, ratio)); }
inline Value batch_norm(Builder& b, Value x, Value gain, Value bias, Value mean, Value variance, double epsilon,
                        double momentum) {
  return b.add(op::batch_norm, {x, gain, bias, mean, variance}, {{"epsilon", epsilon}, {"momentum", momentum}});
}
Value cross_entropy(Builder& b, Value logits, Value labels);
inline Value straight_through(Builder& b, Value value, Value surrogate) {
  return b.add(op::straight_through, {value, surrogate});
}
inline Value stop_gradient(Builder& b, Value x) { return straight_through(b, x, full(b, x->shape(), 0, x->dtype())); }

/// The sum over `axes`. Positions are summed before the batch, which keeps each walk in the cache and gives threads
/// more to share.
Value sum_in_steps(Builder& b, Value x, Ints axes);

/// A cheap value that each kernel which reads it computes for itself. It never merges with its unmarked twin.
Value recomputed(Builder& b, const Node& map, const Values& operands);
inline Value recomputed(Builder& b, Value map) { return recomputed(b, *map, map->inputs); }

/// What a `batch_norm` and its gradient are made of.
struct Channels {
  Channels(Builder& builder, Value images) : b(builder), x(images) {}

  /// From [channels] to what broadcasts with `x`.
  Value spread(Value per_channel) const;
  Value sum(Value terms) const;
  Value count() const;
  Value mean() const { return div(b, sum(x), count()); }
  Value centered() const { return recomputed(b, sub(b, x, spread(mean()))); }
  Value variance() const { return div(b, sum(mul(b, centered(), centered())), count()); }

  Builder& b;
  Value x;
};

}  // namespace ferrule::ir
