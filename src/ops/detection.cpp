#include "ops/detection.hpp"

#include "ops/host.hpp"
#include "ops/sampling.hpp"
#include "ops/shorthand.hpp"
#include "ops/special.hpp"

namespace ferrule::ir {
namespace {

void check_regions(Builder& b, Value x, Value boxes, Int bin_axes) {
  const std::string complaint =
      fmt::format("cannot take the regions {} of the images {}", to_string(boxes->type), to_string(x->type));
  if (x->rank() != 4 || boxes->rank() != 2) fail("{}", complaint);
  b.unify(boxes->extent(1), 4, complaint);
  if (bin_axes != 2) fail("the pooled shape must be two sizes, not {}", bin_axes);
}

}  // namespace

// Works in [regions, rows, columns, channels, samples down, samples across].
Value roi_align(Builder& b, Value x, Value boxes, Value images, const RoiAlignment& how) {
  check_regions(b, x, boxes, std::ssize(how.bins));
  const DType given = x->dtype();
  x = widened(b, x);
  const DType real = x->dtype();
  const Value regions = mul(b, cast(b, boxes, real), how.scale);
  const Expr cells = how.is_position_sensitive ? sym::product(how.bins) : 1;
  // Channels share their positions, so with those last each tap is a run of memory.
  Shape shape{regions->extent(0), how.bins[0], how.bins[1], sym::floor_div(x->extent(1), cells)};
  const Value image = move_axis(b, contiguous(b, move_axis(b, x, 1, -1)), -1, 1);
  std::vector<Taps> axes;
  Value is_used = nullptr;
  Value total = scalar(b, 1, real);
  for (const int i : {0, 1}) {
    const auto corner = [&](int column) { return along(b, pick(b, regions, 1, Expr(column)), 0, 6); };
    const Value start = sub(b, corner(1 - i), how.is_centered ? 0.5 : 0);
    const Value length = sub(b, corner(3 - i), corner(1 - i));
    const Value bin = div(b, how.is_centered ? length : maximum(b, length, 1), number(b, shape[1 + i], real));
    // Each region has its own number of samples. All take the largest, and mask the rest.
    const Value count = how.samples > 0 ? number(b, how.samples, real) : relu(b, ceil(b, bin));
    const Value most = reduce(b, Scalar::max, cast(b, count, DType::i64), axes_between(0, count->rank()));
    shape.push_back(how.samples > 0 ? Expr(how.samples) : read_sizes(b, maximum(b, most, 1)).front());
    const Value step = along(b, arange(b, shape.back(), real), 4 + i, 6);
    const Value cell = mul(b, along(b, arange(b, shape[1 + i], real), 1 + i, 6), bin);
    const Value position = add(b, add(b, start, cell), div(b, mul(b, add(b, step, 0.5), bin), maximum(b, count, 1)));
    const Value size = number(b, x->extent(2 + i), real);
    const Value near_image = where(b, between(b, position, -1, size), clamp(b, position, 0, sub(b, size, 1)), -2);
    axes.push_back(linear_taps(b, near_image, x->extent(2 + i)));
    for (Tap& tap : axes.back())
      tap = {contiguous(b, tap.index), contiguous(b, tap.weight), contiguous(b, tap.is_inside)};
    is_used = both(b, is_used, less(b, step, count));
    total = mul(b, total, count);
  }
  const Exprs at = coordinates_of(shape);
  const Places places{along(b, images, 0, 6),
                      how.is_position_sensitive ? at[3] * cells + at[1] * shape[2] + at[2] : at[3]};
  const Scalar combine = how.combine;
  const Value samples =
      where(b, is_used, sample(b, image, shape, places, axes, combine), combine == Scalar::add ? 0 : -infinity);
  const Value pooled = reduce(b, combine, samples, {4, 5}, true);
  const Value y = where(b, less(b, 0, total), combine == Scalar::add ? div(b, pooled, total) : pooled, 0);
  return cast(b, move_axis(b, contiguous(b, reshape(b, y, part(shape, 0, 4))), -1, 1), given);
}

// A masked maximum over each axis in turn.
Value roi_pool(Builder& b, Value x, Value boxes, Value images, const Ints& bins, double scale) {
  check_regions(b, x, boxes, std::ssize(bins));
  if (bins[0] < 1 || bins[1] < 1) fail("the pooled shape {} must be two positive sizes", bins);
  const Value scaled = mul(b, widened(b, boxes), scale);
  const DType real = scaled->dtype();
  const Value corners = round_half_away(b, scaled);
  Value y = take(b, x, images, 0);
  for (const int i : {0, 1}) {
    const auto corner = [&](int column) { return along(b, pick(b, corners, 1, Expr(column)), 0, 5); };
    const Value bin = div(b, maximum(b, add(b, sub(b, corner(3 - i), corner(1 - i)), 1), 1), number(b, bins[i], real));
    const Value cell = along(b, arange(b, bins[i], real), 2 + i, 5);
    const Value pixel = sub(b, along(b, arange(b, y->extent(2 + i), real), 3 + i, 5), corner(1 - i));
    const Value is_inside = both(b, less_equal(b, floor(b, mul(b, cell, bin)), pixel),
                                 less(b, pixel, ceil(b, mul(b, add(b, cell, 1), bin))));
    y = reduce(b, Scalar::max, where(b, is_inside, unsqueeze(b, y, 2 + i), -infinity), {3 + i});
  }
  return where(b, equal(b, y, -infinity), 0, y);
}

// Samples patches [batch, offset groups, their channels, kernel..., positions...], and multiplies them by the weights.
Value deform_conv(Builder& b, Value x, Value weights, Value offsets, Value mask, const Window& window, Expr groups,
                  Expr offset_groups) {
  if (weights->rank() != x->rank()) fail("cannot convolve {} with {}", to_string(x->type), to_string(weights->type));
  const DType given = x->dtype();
  x = widened(b, x);
  weights = widened(b, weights);
  const Shape kernel = axes_from(weights, checked_axis(2, x->rank()));
  const int rank = static_cast<int>(kernel.size());
  const Shape positions = part(windows(b, x, kernel, window, 0)->shape(), 2, 2 + rank);
  const Shape per_tap = joined({x->extent(0), offset_groups, 1}, kernel);
  const Shape shape = with_extent(joined(per_tap, positions), 2, sym::floor_div(x->extent(1), offset_groups));
  b.unify(shape[2] * offset_groups, x->extent(1), "the offset groups must divide the channels");
  offsets = reshape(b, widened(b, offsets), joined(joined(per_tap, {rank}), positions));
  const Exprs at = coordinates_of(shape);
  std::vector<Taps> axes;
  for (int i = 0; i < rank; ++i) {
    const Expr regular = at[3 + rank + i] * window.strides[i] + at[3 + i] * window.dilations[i] - window.before[i];
    const Value position = add(b, cast(b, index(b, shape, regular), x->dtype()), pick(b, offsets, 3 + rank, Expr(i)));
    axes.push_back(linear_taps(b, position, x->extent(2 + i)));
  }
  Value patches = sample(b, x, shape, {at[0], at[1] * shape[2] + at[2]}, axes);
  if (mask) patches = mul(b, patches, reshape(b, widened(b, mask), joined(per_tap, positions)));
  const Expr depth = sym::product(axes_from(weights, 1));
  const Value product = matmul(b, reshape(b, weights, {groups, sym::floor_div(weights->extent(0), groups), depth}),
                               reshape(b, patches, {x->extent(0), groups, depth, sym::product(positions)}));
  return cast(b, reshape(b, product, joined({x->extent(0), weights->extent(0)}, positions)), given);
}

}  // namespace ferrule::ir
