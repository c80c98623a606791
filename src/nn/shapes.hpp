// This folder is written on the public builder, as a user could have written it.
#pragma once

#include "base/check.hpp"
#include "ferrule/nn.hpp"

namespace ferrule::nn {

/// A negative axis counts from the end.
inline Dim extent(const Value& x, int axis) {
  const std::vector<Dim> shape = x.shape();
  const int rank = static_cast<int>(shape.size());
  if (axis < -rank || axis >= rank) fail("a value with {} axes has no axis {}", rank, axis);
  return shape[axis < 0 ? axis + rank : axis];
}

inline std::int64_t fixed_extent(const Value& x, int axis, std::string_view what) {
  const Dim size = extent(x, axis);
  if (!size.size()) fail("{} must be a fixed size, not {}", what, size.text());
  return *size.size();
}

inline void expect_axes(const Value& x, std::size_t rank, const std::string& label, std::string_view expectation) {
  if (x.shape().size() != rank) fail("{}: {}, and has {} axes", label, expectation, x.shape().size());
}

}  // namespace ferrule::nn
