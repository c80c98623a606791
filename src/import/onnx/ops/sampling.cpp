// Ops that read an image between its pixels, at positions that come from data.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Item convert_grid_sample(Call& call) {
  Text mode = call.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  if (mode.starts_with("bi")) mode.remove_prefix(2);  // The names before opset 20.
  const Text padding = call.choice("padding_mode", {"zeros", "border", "reflection"});
  return grid_sample(call.b, call.input(0), call.input(1), mode_named<Interpolation>(mode),
                     mode_named<GridPadding>(padding), call.flag("align_corners"));
}

Item convert_affine_grid(Call& call) {
  return affine_grid(call.b, call.input(0), call.sizes(call.input(1)), call.flag("align_corners"));
}

/// Works in [regions, channels, rows, columns, samples down, samples across].
Item roi_align(Call& call) {
  Builder& b = call.b;
  const Value x = widened(b, input_of_rank(call, 0, 4));
  const DType real = x->dtype();
  const Value regions = mul(b, cast(b, input_of_rank(call, 1, 2), real), call.real("spatial_scale", 1));
  const bool is_centered = call.opset >= 16 && call.choice("coordinate_transformation_mode",
                                                           {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const Int ratio = call.integer("sampling_ratio", 0);
  // Channels share their positions, so with those last each tap is a run of memory.
  Shape shape{regions->extent(0), count_attribute(call, "output_height", 1), count_attribute(call, "output_width", 1),
              x->extent(1)};
  const Value image = move_axis(b, contiguous(b, move_axis(b, x, 1, -1)), -1, 1);
  std::vector<Taps> axes;
  Value is_used = nullptr;
  Value total = scalar(b, 1, real);
  for (const int i : {0, 1}) {
    const auto corner = [&](int column) { return along(b, pick(b, regions, 1, Expr(column)), 0, 6); };
    const Value start = sub(b, corner(1 - i), is_centered ? 0.5 : 0);
    const Value length = sub(b, corner(3 - i), corner(1 - i));
    const Value bin = div(b, is_centered ? length : maximum(b, length, 1), number(b, shape[1 + i], real));
    // Each region has its own number of samples. All take the largest, and mask the rest.
    const Value count = ratio > 0 ? number(b, ratio, real) : relu(b, ceil(b, bin));
    const Value most = reduce(b, Scalar::max, cast(b, count, DType::i64), axes_between(0, count->rank()));
    shape.push_back(call.sizes(maximum(b, most, 1)).front());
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
  const Places places{along(b, call.input(2), 0, 6), coordinates_of(shape)[3]};
  const Scalar combine = call.choice("mode", {"avg", "max"}) == "avg" ? Scalar::add : Scalar::max;
  const Value samples =
      where(b, is_used, sample(b, image, shape, places, axes, combine), combine == Scalar::add ? 0 : -infinity);
  const Value pooled = reduce(b, combine, samples, {4, 5}, true);
  const Value y = where(b, less(b, 0, total), combine == Scalar::add ? div(b, pooled, total) : pooled, 0);
  return cast(b, move_axis(b, contiguous(b, reshape(b, y, part(shape, 0, 4))), -1, 1), call.input(0)->dtype());
}

/// A masked maximum over each axis in turn.
Item max_roi_pool(Call& call) {
  Builder& b = call.b;
  const Value regions = widened(b, input_of_rank(call, 1, 2));
  const DType real = regions->dtype();
  const Ints bins = call.integers("pooled_shape");
  if (bins.size() != 2 || bins[0] < 1 || bins[1] < 1) fail("pooled_shape {} must be two positive sizes", bins);
  const Value corners = floor(b, add(b, mul(b, regions, call.real("spatial_scale", 1)), 0.5));
  Value y = take(b, input_of_rank(call, 0, 4), cast(b, pick(b, regions, 1, Expr(0)), DType::i64), 0);
  for (const int i : {0, 1}) {
    const auto corner = [&](int column) { return along(b, pick(b, corners, 1, Expr(column)), 0, 5); };
    const Value bin = div(b, maximum(b, add(b, sub(b, corner(4 - i), corner(2 - i)), 1), 1), number(b, bins[i], real));
    const Value cell = along(b, arange(b, bins[i], real), 2 + i, 5);
    const Value pixel = sub(b, along(b, arange(b, y->extent(2 + i), real), 3 + i, 5), corner(2 - i));
    const Value is_inside = both(b, less_equal(b, floor(b, mul(b, cell, bin)), pixel),
                                 less(b, pixel, ceil(b, mul(b, add(b, cell, 1), bin))));
    y = reduce(b, Scalar::max, where(b, is_inside, unsqueeze(b, y, 2 + i), -infinity), {3 + i});
  }
  return where(b, equal(b, y, -infinity), 0, y);
}

/// Samples patches [batch, offset groups, their channels, kernel..., positions...], and multiplies them by the weights.
Item deformable_convolution(Call& call) {
  Builder& b = call.b;
  const Value x = widened(b, call.input(0));
  const Value weights = widened(b, input_of_rank(call, 1, x->rank()));
  const Shape kernel = axes_from(weights, checked_axis(2, x->rank()));
  const int rank = static_cast<int>(kernel.size());
  call.ignore("kernel_shape");  // It repeats the shape of the weights.
  const Window window = window_of(call, x, kernel);
  const Expr groups = count_attribute(call, "group", 1);
  const Expr offset_groups = count_attribute(call, "offset_group", 1);
  const Shape positions = part(windows(b, x, kernel, window, 0)->shape(), 2, 2 + rank);
  const Shape per_tap = joined({x->extent(0), offset_groups, 1}, kernel);
  const Shape shape = with_extent(joined(per_tap, positions), 2, sym::floor_div(x->extent(1), offset_groups));
  b.unify(shape[2] * offset_groups, x->extent(1), "the offset groups must divide the channels");
  const Value offsets = reshape(b, widened(b, call.input(2)), joined(joined(per_tap, {rank}), positions));
  const Exprs at = coordinates_of(shape);
  std::vector<Taps> axes;
  for (int i = 0; i < rank; ++i) {
    const Expr regular = at[3 + rank + i] * window.strides[i] + at[3 + i] * window.dilations[i] - window.before[i];
    const Value position = add(b, cast(b, index(b, shape, regular), x->dtype()), pick(b, offsets, 3 + rank, Expr(i)));
    axes.push_back(linear_taps(b, position, x->extent(2 + i)));
  }
  Value patches = sample(b, x, shape, {at[0], at[1] * shape[2] + at[2]}, axes);
  if (call.has(4)) patches = mul(b, patches, reshape(b, widened(b, call.input(4)), joined(per_tap, positions)));
  const Expr depth = sym::product(axes_from(weights, 1));
  const Value product = matmul(b, reshape(b, weights, {groups, sym::floor_div(weights->extent(0), groups), depth}),
                               reshape(b, patches, {x->extent(0), groups, depth, sym::product(positions)}));
  const Value y = reshape(b, product, joined({x->extent(0), weights->extent(0)}, positions));
  return cast(b, call.has(3) ? add(b, y, per_channel(b, call.input(3), y)) : y, call.input(0)->dtype());
}

}  // namespace

OpRows sampling_ops() {
  return {
      {"AffineGrid", convert_affine_grid},
      {"DeformConv", deformable_convolution},
      {"GridSample", convert_grid_sample},
      {"MaxRoiPool", max_roi_pool},
      {"RoiAlign", roi_align},
  };
}

}  // namespace ferrule::onnx
