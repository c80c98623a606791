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

Item convert_roi_align(Call& call) {
  const bool is_centered = call.opset >= 16 && call.choice("coordinate_transformation_mode",
                                                           {"half_pixel", "output_half_pixel"}) == "half_pixel";
  return roi_align(call.b, call.input(0), call.input(1), call.input(2),
                   {.bins = {count_attribute(call, "output_height", 1), count_attribute(call, "output_width", 1)},
                    .scale = call.real("spatial_scale", 1),
                    .samples = call.integer("sampling_ratio", 0),
                    .is_centered = is_centered,
                    .combine = call.choice("mode", {"avg", "max"}) == "avg" ? Scalar::add : Scalar::max});
}

Item convert_roi_pool(Call& call) {
  const Value regions = input_of_rank(call, 1, 2);
  return roi_pool(call.b, call.input(0), slice(call.b, regions, 1, 1, 4),
                  cast(call.b, pick(call.b, regions, 1, Expr(0)), DType::i64), call.integers("pooled_shape"),
                  call.real("spatial_scale", 1));
}

Item convert_deform_conv(Call& call) {
  const Value x = call.input(0);
  const Value weights = input_of_rank(call, 1, x->rank());
  call.ignore("kernel_shape");  // It repeats the shape of the weights.
  const Window window = window_of(call, x, axes_from(weights, checked_axis(2, x->rank())));
  const Value y = deform_conv(call.b, widened(call.b, x), weights, call.input(2), call.has(4) ? call.input(4) : nullptr,
                              window, count_attribute(call, "group", 1), count_attribute(call, "offset_group", 1));
  return cast(call.b, call.has(3) ? add(call.b, y, per_channel(call.b, call.input(3), y)) : y, x->dtype());
}

}  // namespace

OpRows sampling_ops() {
  return {
      {"AffineGrid", convert_affine_grid}, {"DeformConv", convert_deform_conv}, {"GridSample", convert_grid_sample},
      {"MaxRoiPool", convert_roi_pool},    {"RoiAlign", convert_roi_align},
  };
}

}  // namespace ferrule::onnx
