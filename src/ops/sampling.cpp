#include "ops/sampling.hpp"

#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

/// ONNX and PyTorch both sample grids with this one.
constexpr double grid_cubic_coefficient = -0.75;

Tap tap_at(Builder& b, Value position, Value weight, Expr size) {
  const Value is_inside = between(b, position, 0, number(b, size - 1, position->dtype()));
  return {cast(b, where(b, is_inside, position, 0), DType::i64), weight, is_inside};
}

/// An axis of the image, in pixels. A grid's -1 lies at `edge`, and its 1 lies `width` further.
struct GridAxis {
  Expr size;
  double edge;
  Value width;
};

/// Brings a position into the image, unless what lies outside is zeros. NaN goes to 0.
Value padded_position(Builder& b, Value at, const GridAxis& axis, GridPadding padding) {
  if (padding == GridPadding::zeros) return at;
  if (padding == GridPadding::reflection) {
    const Value period = mul(b, axis.width, 2);
    const Value phase = map(b, Scalar::rem, {abs(b, sub(b, at, axis.edge)), period});
    at = add(b, minimum(b, phase, sub(b, period, phase)), axis.edge);
  }
  const Value last = number(b, axis.size - 1, at->dtype());
  return where(b, less(b, 0, at), where(b, less(b, at, last), at, last), 0);
}

/// The pixel at whole `positions` along the last axes, or 0. One mask serves all of those axes.
Value pixel_at(Builder& b, Value x, const Shape& shape, Places places, const Values& positions) {
  Value is_inside = nullptr;
  for (Int axis = std::ssize(places); const Value at : positions)
    is_inside = both(b, is_inside, between(b, at, 0, number(b, x->extent(axis++) - 1, at->dtype())));
  for (const Value at : positions) places.emplace_back(cast(b, where(b, is_inside, at, 0), DType::i64));
  return where(b, is_inside, gather_at(b, x, shape, places), 0);
}

Taps cubic_taps(Builder& b, Value position, const GridAxis& axis, GridPadding padding) {
  Taps taps;
  for (const int offset : {-1, 0, 1, 2}) {
    const Value pixel = add(b, floor(b, position), offset);
    const Value weight = cubic_weight(b, abs(b, sub(b, pixel, position)), grid_cubic_coefficient);
    taps.push_back(tap_at(b, padded_position(b, pixel, axis, padding), weight, axis.size));
  }
  return taps;
}

}  // namespace

Taps linear_taps(Builder& b, Value position, Expr size) {
  const Value low = floor(b, position);
  const Value fraction = sub(b, position, low);
  return {tap_at(b, low, sub(b, 1, fraction), size), tap_at(b, add(b, low, 1), fraction, size)};
}

Value cubic_weight(Builder& b, Value distance, double coefficient) {
  const Value near = add(b, mul(b, sub(b, mul(b, distance, coefficient + 2), coefficient + 3), square(b, distance)), 1);
  const Value far = mul(b, mul(b, sub(b, distance, 1), square(b, sub(b, distance, 2))), coefficient);
  return where(b, less_equal(b, distance, 1), near, where(b, less(b, distance, 2), far, 0));
}

Value sample(Builder& b, Value x, const Shape& shape, const Places& places, std::span<const Taps> axes,
             Scalar combine) {
  if (axes.empty()) return gather_at(b, x, shape, places);
  Value result = nullptr;
  for (const Tap& tap : axes.front()) {
    const Value pixel = sample(b, x, shape, joined(places, {tap.index}), axes.subspan(1), combine);
    // A tap outside the axis reads some other pixel, which may be infinite. So a weight of 0 would not do.
    result = combine_present(b, combine, result, where(b, tap.is_inside, mul(b, pixel, tap.weight), 0));
  }
  return result;
}

Value grid_sample(Builder& b, Value x, Value grid, Interpolation mode, GridPadding padding, bool align_corners) {
  const int rank = x->rank() - checked_axis(2, x->rank());
  if (grid->rank() != x->rank()) fail("the grid {} does not fit {}", to_string(grid->type), to_string(x->type));
  b.unify(grid->extent(-1), rank, "the grid needs one coordinate for each spatial axis");
  const DType real = real_type_for(x->dtype());
  const Value points = unsqueeze(b, cast(b, grid, real), 1);
  Values nearest;
  std::vector<Taps> axes;
  Value has_no_weights = nullptr;
  for (int i = 0; i < rank; ++i) {
    const Expr size = x->extent(2 + i);
    const GridAxis axis{size, align_corners ? 0 : -0.5, number(b, align_corners ? size - 1 : size, real)};
    const Value from_edge = add(b, pick(b, points, -1, rank - 1 - i), 1);
    Value position = add(b, mul(b, from_edge, mul(b, axis.width, 0.5)), axis.edge);
    if (mode != Interpolation::cubic) position = padded_position(b, position, axis, padding);
    if (mode == Interpolation::nearest) {
      nearest.push_back(round(b, position));
      continue;
    }
    axes.push_back(mode == Interpolation::linear ? linear_taps(b, position, size)
                                                 : cubic_taps(b, position, axis, padding));
    has_no_weights = either(b, has_no_weights, is_nan(b, sub(b, position, floor(b, position))));
  }
  const Shape shape = joined(part(x->shape(), 0, 2), part(grid->shape(), 1, rank + 1));
  const Places channels = places_of(part(coordinates_of(shape), 0, 2));
  if (mode == Interpolation::nearest) return pixel_at(b, x, shape, channels, nearest);
  const Value y = sample(b, cast(b, x, real), shape, channels, axes);
  // A position that is not finite has no tap inside, but its result is not 0.
  return cast(b, where(b, has_no_weights, std::numeric_limits<double>::quiet_NaN(), y), x->dtype());
}

Value affine_grid(Builder& b, Value theta, const Shape& shape, bool align_corners) {
  expect_floats(theta);
  if (theta->rank() != 3) fail("expected matrices [batch, axes, axes + 1], not {}", to_string(theta->type));
  const Value matrices = widened(b, theta);
  const DType real = matrices->dtype();
  const Int rank = std::ssize(shape) - checked_axis(2, std::ssize(shape));
  const auto column = [&](Int i) {
    return reshape(b, pick(b, matrices, 2, i), joined(joined({shape[0]}, Shape(rank, 1)), {rank}));
  };
  Value grid = column(rank);
  for (Int i = 0; i < rank; ++i) {
    const Expr size = shape[2 + i];
    b.require(size, fmt::format("{} cannot be a size", size));
    const Value doubled = add(b, mul(b, arange(b, size, real), 2), align_corners ? 0 : 1);
    const Value base = sub(b, div(b, doubled, number(b, align_corners ? sym::max(size - 1, 1) : size, real)), 1);
    grid = add(b, grid, mul(b, along(b, base, 1 + i, rank + 2), column(rank - 1 - i)));
  }
  return cast(b, grid, theta->dtype());
}

}  // namespace ferrule::ir
