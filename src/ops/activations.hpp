// Activations that are one formula each. At a kink, the gradient is PyTorch's.
#pragma once

#include "ops/shorthand.hpp"

namespace ferrule::ir {

/// `x` where it is positive. 0 counts as negative, and NaN stays.
inline Value rectified(Builder& b, Value x, Value if_negative) { return where(b, less_equal(b, x, 0), if_negative, x); }

inline Value leaky_relu(Builder& b, Value x, double slope) {
  expect_floats(x);
  return rectified(b, x, mul(b, x, slope));
}

inline Value elu(Builder& b, Value x, double alpha, double input_scale = 1) {
  return rectified(b, x, mul(b, expm1(b, input_scale == 1 ? x : mul(b, x, input_scale)), alpha));
}

inline Value hard_sigmoid(Builder& b, Value x, double slope, double offset) {
  expect_floats(x);
  return clamp(b, add(b, mul(b, x, slope), offset), 0, 1);
}

inline Value hard_swish(Builder& b, Value x) { return mul(b, x, hard_sigmoid(b, x, 1.0 / 6, 0.5)); }

inline Value mish(Builder& b, Value x) { return mul(b, x, tanh(b, softplus(b, x))); }

inline Value softsign(Builder& b, Value x) {
  expect_floats(x);
  return div(b, x, add(b, abs(b, x), 1));
}

}  // namespace ferrule::ir
