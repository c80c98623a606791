// Reading and writing at places, each of which is either computed from the coordinates or read from data.
#pragma once

#include <variant>

#include "ferrule/op_modes.hpp"
#include "ops/ops.hpp"

namespace ferrule::ir {

/// Where to go along one axis: an expression of the coordinates, or a tensor of indices that broadcasts.
using Place = std::variant<Expr, Value>;
using Places = std::vector<Place>;
inline Places places_of(const Exprs& position) { return {position.begin(), position.end()}; }

/// Some elements of a tensor: one for each position in `shape`.
struct Selection {
  Shape shape;
  Places places;
};
/// NumPy's `data[i, j]`, with tensors that index the first axes.
Selection select_leading(Builder& b, Value data, const Values& position);
/// As in `numpy.take_along_axis`, with no broadcasting.
Selection select_along(Builder& b, Value data, Value indices, Int axis);

Value gather_at(Builder& b, Value data, const Shape& shape, const Places& places);
/// `places` are over the coordinates of `updates`.
Value scatter_at(Builder& b, Value data, Value updates, const Places& places, Combine combine = Combine::replace);
/// Each element that is written becomes the mean of its updates, and with `counts_data` of itself. Integers round down.
Value scatter_mean(Builder& b, Value data, Value updates, const Places& places, bool counts_data);

}  // namespace ferrule::ir
