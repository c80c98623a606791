// Checks that several shape rules share, and the named ops that no pass refers to.
#pragma once

#include <algorithm>
#include <numeric>

#include "ops/ops.hpp"

namespace ferrule::ir {

namespace op {
extern const Op conv;
/// {lengths, strides, dilations, before}
extern const Op overlap_add;
extern const Op layer_norm;
extern const Op rms_norm;
}  // namespace op

/// The same value under another spelling of its sizes, which the caller has required to be equal.
inline Value with_shape(Builder& b, Value x, const Shape& shape) {
  return view(b, x, {.shape = shape, .index = coordinates_of(shape), .inverse = coordinates_of(x->shape())});
}

inline Ints axes_between(Int begin, Int end) {
  Ints axes(std::max<Int>(end - begin, 0));
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}
/// The permutation that undoes `order`.
inline Ints inverse_of(const Ints& order) {
  Ints inverse(order.size());
  for (Int i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

void expect_operands(const Node& node, std::size_t count);
/// An attribute that counts axes.
int axis_count(const Node& node, std::string_view attribute, int most);

}  // namespace ferrule::ir
