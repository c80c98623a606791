// Statistics, and the norms that are composed of them or of `layer_norm`.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

struct Moments {
  Value mean;
  Value variance;  ///< Of the population.
};
Moments moments(Builder& b, Value x, const Ints& axes, bool keep_axes);
Value log_sum_exp(Builder& b, Value x, const Ints& axes, bool keep_axes);
/// As `softmax`, but a row of minus infinity gives zeros. The search for attention knows this form.
Value safe_softmax(Builder& b, Value x, Int axis);

/// Normalises each group of the channels of [batch, channels, positions...]. Scale and shift the result yourself.
Value group_norm(Builder& b, Value x, Expr groups, double epsilon);
/// A batch norm whose statistics never change, as one factor and one offset. All operands broadcast.
Value frozen_batch_norm(Builder& b, Value x, Value gain, Value bias, Value mean, Value variance, double epsilon);
/// x / (bias + alpha * the mean of the squares in `size` neighbouring channels) ^ beta
Value local_response_norm(Builder& b, Value x, Int size, double alpha, double beta, double bias);

}  // namespace ferrule::ir
