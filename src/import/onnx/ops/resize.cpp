// Resize works on one axis at a time: a small table of source positions and weights, then gathers.
#include <cmath>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

struct Method {
  Text mode;
  Text transformation;
  Text rounding;  ///< Empty before opset 11, when it was down for growing axes and up for shrinking ones.
  double cubic_coefficient = -0.75;
  bool excludes_outside = false;
  bool antialiases = false;
  double extrapolation = 0;
};

/// The scale stays a fraction, so that a position which falls exactly between two pixels is seen to.
struct Axis {
  int number;
  Expr length;
  Value grown;
  Value original;
  bool is_exact = true;  ///< Whether the scale is the ratio of the lengths.
  Value crop_start = nullptr;
  Value crop_end = nullptr;
};

Value source_positions(Builder& b, const Method& method, const Axis& axis, Expr size) {
  const DType real = axis.grown->dtype();
  const Value at = arange(b, axis.length, real);
  const auto unscaled = [&](Value position) { return div(b, mul(b, position, axis.original), axis.grown); };
  const Value last = number(b, size - 1, real);
  const Value intervals = number(b, sym::max(axis.length - 1, 1), real);
  const Value is_single = equal(b, number(b, axis.length), 1);
  const Text how = method.transformation;
  if (how == "asymmetric") return unscaled(at);
  if (how == "tf_half_pixel_for_nn") return unscaled(add(b, at, 0.5));
  if (how == "align_corners") return div(b, mul(b, at, last), intervals);
  if (how == "tf_crop_and_resize") {
    const Value start = cast(b, axis.crop_start, real);
    const Value covered = mul(b, sub(b, cast(b, axis.crop_end, real), start), last);
    return add(b, mul(b, start, last),
               where(b, is_single, mul(b, covered, 0.5), div(b, mul(b, at, covered), intervals)));
  }
  const Value centered = sub(b, unscaled(add(b, at, 0.5)), 0.5);
  if (how == "pytorch_half_pixel") return where(b, is_single, 0, centered);
  if (how == "half_pixel") return centered;
  return add(b, centered, mul(b, sub(b, number(b, size, real), unscaled(number(b, axis.length, real))), 0.5));
}

Value nearest(Builder& b, const Method& method, const Axis& axis, Value position) {
  if (method.rounding.empty())
    return where(b, less(b, axis.grown, axis.original), ceil(b, position), floor(b, position));
  if (method.rounding == "floor") return floor(b, position);
  if (method.rounding == "ceil") return ceil(b, position);
  return method.rounding == "round_prefer_ceil" ? floor(b, add(b, position, 0.5)) : ceil(b, sub(b, position, 0.5));
}

bool repeats_pixels(const Method& method) {
  if (method.mode != "nearest") return false;
  if (method.transformation == "asymmetric") return method.rounding.empty() || method.rounding == "floor";
  return method.transformation.ends_with("half_pixel") && method.rounding.starts_with("round");
}

Value interpolated(Call& call, const Method& method, const Axis& axis, Value x, Value position) {
  Builder& b = call.b;
  const DType real = position->dtype();
  const Value last = number(b, x->extent(axis.number) - 1, real);
  const int radius = method.mode == "cubic" ? 2 : 1;
  // Antialiasing stretches the filter by as much as the axis shrinks.
  const Value stretch = method.antialiases ? maximum(b, div(b, axis.original, axis.grown), 1) : scalar(b, 1, real);
  const Expr reach = call.sizes(cast(b, ceil(b, mul(b, stretch, radius)), DType::i64)).front();
  const Value offsets = unsqueeze(b, sub(b, arange(b, 2 * reach, real), number(b, reach - 1, real)), 1);
  const Value taps = add(b, floor(b, position), offsets);
  const Value distance = div(b, abs(b, sub(b, taps, position)), stretch);
  Value weights = radius == 2 ? cubic_weight(b, distance, method.cubic_coefficient) : relu(b, sub(b, 1, distance));
  if (method.excludes_outside) weights = where(b, between(b, taps, 0, last), weights, 0);
  if (method.excludes_outside || method.antialiases) weights = div(b, weights, reduce(b, Scalar::add, weights, {0}));
  weights = contiguous(b, cast(b, weights, x->dtype()));
  const Value indices = contiguous(b, cast(b, clamp(b, taps, 0, last), DType::i64));

  if (method.antialiases) {
    const Shape spread = joined(weights->shape(), Shape(x->rank() - 1 - axis.number, 1));
    // The table has more taps than most positions need, and those must not bring in an infinity.
    const Value weight = reshape(b, weights, spread);
    const Value terms = where(b, equal(b, weight, 0), 0, mul(b, take(b, x, indices, axis.number), weight));
    return reduce(b, Scalar::add, terms, {axis.number});
  }
  // Nor must the neighbours along an axis that turns out to keep its size, such as the batch.
  const Value keeps_size = equal(b, axis.grown, axis.original);
  const auto known = call.known(keeps_size);
  const bool may_keep_size = !known || element(*known, 0).integer != 0;
  Value sum = nullptr;
  for (int tap = 0; tap < 2 * radius; ++tap) {
    const Value weight = along(b, pick(b, weights, 0, Expr(tap)), axis.number, x->rank());
    Value term = mul(b, take(b, x, pick(b, indices, 0, Expr(tap)), axis.number), weight);
    if (may_keep_size) term = where(b, both(b, keeps_size, equal(b, weight, 0)), 0, term);
    sum = plus(b, sum, term);
  }
  return sum;
}

/// How many times `size` fits into `length`, or 0 if only a run knows.
Int whole_factor(Expr size, Expr length) {
  if (size == length) return 1;
  return size == 0 ? 0 : sym::floor_div(length, size).constant().value_or(0);
}

Value resized(Call& call, const Method& method, const std::vector<Axis>& axes) {
  Builder& b = call.b;
  const DType dtype = call.input(0)->dtype();
  Value x = call.input(0);
  if (method.mode != "nearest") x = is_float(dtype) ? widened(b, x) : cast(b, x, DType::f64);
  Value is_inside = nullptr;
  for (const Axis& axis : axes) {
    const Expr size = x->extent(axis.number);
    const Int factor = whole_factor(size, axis.length);
    const bool is_multiple = axis.is_exact && factor > 0 && size * factor == axis.length;
    if (is_multiple && factor == 1 && !method.transformation.starts_with("tf_")) continue;
    if (is_multiple && repeats_pixels(method)) {
      x = repeat(b, x, factor, axis.number);
      continue;
    }
    const Value position = source_positions(b, method, axis, size);
    const Value last = number(b, size - 1, position->dtype());
    if (axis.crop_start)
      is_inside = both(b, is_inside, along(b, between(b, position, 0, last), axis.number, x->rank()));
    if (method.mode == "nearest") {
      const Value indices = cast(b, clamp(b, nearest(b, method, axis, position), 0, last), DType::i64);
      x = take(b, x, contiguous(b, indices), axis.number);
    } else {
      x = interpolated(call, method, axis, x, position);
    }
  }
  if (is_inside) x = where(b, is_inside, x, method.extrapolation);
  return x->dtype() == dtype || is_float(dtype) ? cast(b, x, dtype) : saturating_cast(b, round(b, x), dtype);
}

/// Scales are f32, and positions follow in f32: 3 / 0.6 is then 5, as its author meant.
Axis scaled_axis(Call& call, int axis, Value scale) {
  Builder& b = call.b;
  scale = cast(b, scale, DType::f32);
  const Expr size = call.input(0)->extent(axis);
  Axis result{axis, size, scale, scalar(b, 1, DType::f32), false};
  if (const auto known = call.known(scale)) {
    const double factor = element(*known, 0).real;
    if (!(factor > 0 && factor < 0x1p31)) fail("the scale {} is out of range", factor);
    result.is_exact = factor == std::floor(factor);
  }
  result.length = call.sizes(cast(b, floor(b, mul(b, number(b, size, DType::f32), scale)), DType::i64)).front();
  return result;
}

std::vector<Axis> scaled_axes(Call& call, const Ints& numbers, Value scales) {
  call.b.unify(scales->elements(), std::ssize(numbers), "there must be one scale for each axis");
  std::vector<Axis> axes;
  for (const Int number : numbers) {
    axes.push_back(scaled_axis(call, static_cast<int>(number), pick(call.b, scales, 0, Expr(std::ssize(axes)))));
  }
  return axes;
}

std::vector<Axis> sized_axes(Call& call, const Ints& numbers, Text policy) {
  Builder& b = call.b;
  const Exprs lengths = call.sizes(call.input(3));
  if (lengths.size() != numbers.size()) fail("{} sizes are given for {} axes", lengths.size(), numbers.size());
  std::vector<Axis> axes;
  Value common = nullptr;
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const Value grown = number(b, lengths[i], DType::f64);
    const Value original = number(b, call.input(0)->extent(numbers[i]), DType::f64);
    axes.push_back({static_cast<int>(numbers[i]), lengths[i], grown, original});
    const Value scale = div(b, grown, original);
    common = common ? map(b, policy == "not_larger" ? Scalar::min : Scalar::max, {common, scale}) : scale;
  }
  if (policy == "stretch") return axes;
  for (Axis& axis : axes) {
    const Value length = cast(b, floor(b, add(b, mul(b, axis.original, common), 0.5)), DType::i64);
    axis = {axis.number, call.sizes(length).front(), common, scalar(b, 1, DType::f64), false};
  }
  return axes;
}

/// Upsample, and Resize at opset 10.
Item upsample(Call& call) {
  const Method method{call.choice("mode", {"nearest", "linear"}), "asymmetric"};
  Value scales = call.optional(1);
  if (call.opset < 9) {
    Values listed;
    for (const double scale : call.reals("scales")) listed.push_back(scalar(call.b, scale, DType::f32));
    scales = stack(call.b, listed, 0);
  }
  return resized(call, method,
                 scaled_axes(call, axes_between(0, call.input(0)->rank()), scales ? scales : call.input(1)));
}

Item resize(Call& call) {
  if (call.opset < 11) return upsample(call);
  const Method method{call.choice("mode", {"nearest", "linear", "cubic"}),
                      call.choice("coordinate_transformation_mode",
                                  {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                   "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}),
                      call.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
                      call.real("cubic_coeff_a", -0.75),
                      call.flag("exclude_outside"),
                      call.flag("antialias"),
                      call.real("extrapolation_value", 0)};
  const int rank = call.input(0)->rank();
  const Ints numbers = distinct_axes(call.integers("axes", axes_between(0, rank)), rank);
  const Text policy = call.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  const bool has_sizes = call.has(3) && call.input(3)->elements() != 0;
  std::vector<Axis> axes = has_sizes ? sized_axes(call, numbers, policy) : scaled_axes(call, numbers, call.input(2));
  for (Int i = 0; i < std::ssize(axes) && method.transformation == "tf_crop_and_resize"; ++i) {
    axes[i].crop_start = pick(call.b, call.input(1), 0, Expr(i));
    axes[i].crop_end = pick(call.b, call.input(1), 0, Expr(std::ssize(axes) + i));
  }
  return resized(call, method, axes);
}

}  // namespace

OpRows resize_ops() { return {{"Resize", resize}, {"Upsample", upsample}}; }

}  // namespace ferrule::onnx
