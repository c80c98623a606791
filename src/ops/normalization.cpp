#include "ops/normalization.hpp"

#include "ops/movement.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {

Moments moments(Builder& b, Value x, const Ints& axes, bool keep_axes) {
  expect_floats(x);
  const Value wide = widened(b, x);
  const Value center = mean(b, wide, axes, true);
  const Value variance = mean(b, square(b, sub(b, wide, center)), axes, keep_axes);
  return {cast(b, reshape(b, center, variance->shape()), x->dtype()), cast(b, variance, x->dtype())};
}

Value log_sum_exp(Builder& b, Value x, const Ints& axes, bool keep_axes) {
  const Value wide = widened(b, x);
  const Value largest = reduce(b, Scalar::max, wide, axes, true);
  // The shift keeps `exp` from overflowing. An infinite one would turn into NaN.
  const Value shift = where(b, less(b, abs(b, largest), infinity), largest, 0);
  const Value sum = reduce(b, Scalar::add, exp(b, sub(b, wide, shift)), axes, keep_axes);
  return cast(b, add(b, log(b, sum), reshape(b, shift, sum->shape())), x->dtype());
}

Value safe_softmax(Builder& b, Value x, Int axis) {
  const Value weights = softmax(b, x, axis);
  return where(b, equal(b, reduce(b, Scalar::max, x, {axis}, true), -infinity), 0, weights);
}

Value group_norm(Builder& b, Value x, Expr groups, double epsilon) {
  if (groups.range().high < 1) fail("groups must be positive, not {}", groups);
  const Expr width = sym::floor_div(x->extent(checked_axis(1, x->rank())), groups);
  const Value grouped = reshape(b, x, joined({x->extent(0), groups, width}, axes_from(x, 2)));
  return reshape(b, layer_norm(b, grouped, 2, epsilon), x->shape());
}

Value frozen_batch_norm(Builder& b, Value x, Value gain, Value bias, Value mean, Value variance, double epsilon) {
  const Value factor = div(b, gain, sqrt(b, add(b, variance, epsilon)));
  const Value offset = sub(b, bias, mul(b, mean, factor));
  return add(b, mul(b, x, factor), offset);
}

Value local_response_norm(Builder& b, Value x, Int size, double alpha, double beta, double bias) {
  expect_floats(x);
  if (size < 1) fail("the size must be positive, not {}", size);
  const Value wide = widened(b, x);
  const Value squares = pad_axis(b, square(b, wide), 1, (size - 1) / 2, size / 2);
  const Value sum = reduce(b, Scalar::add, unfold(b, squares, 1, size, 1), {-1});
  const Value base = add(b, mul(b, sum, alpha / static_cast<double>(size)), bias);
  return cast(b, div(b, wide, map(b, Scalar::pow, {base, beta})), x->dtype());
}

}  // namespace ferrule::ir
