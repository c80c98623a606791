// Padding, tiling and masking by position.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Value pad_with(Builder& b, Value x, const Exprs& before, const Exprs& after, Value fill) {
  const Value is_inside = pad(b, full(b, x->shape(), 1, DType::boolean), before, after);
  return where(b, is_inside, pad(b, x, before, after), reshape(b, fill, {}));
}

Value pad_from_inside(Builder& b, Value x, int axis, Expr before, Expr after, Text mode) {
  x = pad_axis(b, x, axis, sym::min(before, 0), sym::min(after, 0));
  before = sym::max(before, 0);
  after = sym::max(after, 0);
  if (before == 0 && after == 0) return x;
  const Expr size = x->extent(axis);
  b.require(sym::max(size - 1, -before - after), "an empty axis can be padded only with a constant");
  View how{.shape = with_extent(x->shape(), axis, before + size + after)};
  how.index = coordinates_of(how.shape);
  Expr& at = how.index[axis];
  at = at - before;
  if (mode == "edge") {
    at = sym::clamp(at, 0, size - 1);
  } else if (mode == "wrap") {
    at = sym::mod(at, size);
  } else {
    const Expr period = sym::max(2 * size - 2, 1);
    at = sym::min(sym::mod(at, period), period - sym::mod(at, period));
  }
  return view(b, x, how);
}

Item convert_pad(Call& call) {
  Builder& b = call.b;
  Value x = call.input(0);
  const Ints listed = call.opset < 11 ? call.integers("pads") : Ints{};
  const Exprs pads = call.opset < 11 ? Exprs(listed.begin(), listed.end()) : call.signed_sizes(call.input(1));
  const Ints axes =
      call.has(3) ? distinct_axes(call.fixed_integers(call.input(3)), x->rank()) : axis_range(0, x->rank());
  if (pads.size() != 2 * axes.size()) fail("{} pads are given for {} axes", pads.size(), axes.size());
  Exprs before(x->rank(), 0);
  Exprs after(x->rank(), 0);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[axes.size() + i];
  }
  const double fill = call.opset < 11 ? call.real("value", 0) : 0;
  const Text mode = call.choice("mode", {"constant", "reflect", "edge", "wrap"});
  if (mode != "constant") {
    for (int axis = 0; axis < x->rank(); ++axis) x = pad_from_inside(b, x, axis, before[axis], after[axis], mode);
    return x;
  }
  if (!call.has(2) || call.input(2)->elements() == 0) return pad(b, x, before, after, fill);
  // A view's fill is a double, which does not hold every 64-bit integer.
  if (const auto known = call.known(scalar_input(call, 2))) {
    const double value = to_double(element(*known, 0), known->dtype());
    if (is_float(x->dtype()) || std::abs(value) < 0x1p53) return pad(b, x, before, after, value);
  }
  return pad_with(b, x, before, after, call.input(2));
}

Item center_crop_pad(Call& call) {
  Value x = call.input(0);
  const Ints axes = distinct_axes(call.integers("axes", axis_range(0, x->rank())), x->rank());
  const Exprs sizes = call.sizes(call.input(1));
  if (sizes.size() != axes.size()) fail("{} sizes are given for {} axes", sizes.size(), axes.size());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Expr growth = sizes[i] - x->extent(axes[i]);
    const Expr before = sym::floor_div(sym::max(growth, 0), 2) - sym::floor_div(sym::max(-growth, 0), 2);
    x = pad_axis(call.b, x, axes[i], before, growth - before);
  }
  return x;
}

Item tile(Call& call) {
  const Value x = call.input(0);
  const Exprs repeats = call.sizes(call.input(1));
  if (std::ssize(repeats) != x->rank()) fail("{} repeats are given for {}", repeats.size(), to_string(x->type));
  View how;
  for (int axis = 0; axis < x->rank(); ++axis) {
    how.shape.push_back(x->extent(axis) * repeats[axis]);
    const Expr at = sym::coordinate(axis, how.shape.back());
    how.index.push_back(x->extent(axis) == 0 ? at : sym::mod(at, x->extent(axis)));
  }
  return view(call.b, x, how);
}

Item depth_to_space(Call& call) {
  Builder& b = call.b;
  const Value x = input_of_rank(call, 0, 4);
  const Expr block = count_attribute(call, "blocksize");
  const Expr channels = sym::floor_div(x->extent(1), block * block);
  const bool is_depth_first = call.choice("mode", {"DCR", "CRD"}) == "DCR";
  const Shape depth = is_depth_first ? Shape{block, block, channels} : Shape{channels, block, block};
  const Value split = reshape(b, x, joined(joined({x->extent(0)}, depth), axes_from(x, 2)));
  const Value moved = transpose(b, split, is_depth_first ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3});
  return reshape(b, moved, {x->extent(0), channels, x->extent(2) * block, x->extent(3) * block});
}

Item space_to_depth(Call& call) {
  Builder& b = call.b;
  const Value x = input_of_rank(call, 0, 4);
  const Expr block = count_attribute(call, "blocksize");
  const Expr height = sym::floor_div(x->extent(2), block);
  const Expr width = sym::floor_div(x->extent(3), block);
  const bool is_depth_first = call.choice("mode", {"DCR", "CRD"}) == "DCR";
  const Value split = reshape(b, x, {x->extent(0), x->extent(1), height, block, width, block});
  const Value moved = transpose(b, split, is_depth_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4});
  return reshape(b, moved, {x->extent(0), x->extent(1) * block * block, height, width});
}

/// How far above the main diagonal each element of a matrix lies.
Value diagonals(Builder& b, Value x) {
  const Shape matrix = axes_from(x, checked_axis(-2, x->rank()));
  return index(b, matrix, coordinates_of(matrix)[1] - coordinates_of(matrix)[0]);
}

Item trilu(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const Value offset = call.has(1) ? scalar_input(call, 1) : number(b, 0);
  const Value diagonal = diagonals(b, x);
  return where(b, call.flag("upper", true) ? less_equal(b, offset, diagonal) : less_equal(b, diagonal, offset), x, 0);
}

Item eye_like(Call& call) {
  Builder& b = call.b;
  const Value x = input_of_rank(call, 0, 2);
  return cast(b, equal(b, diagonals(b, x), number(b, call.integer("k", 0))), type_attribute(call, "dtype", x->dtype()));
}

}  // namespace

OpRows movement_ops() {
  return {
      {"CenterCropPad", center_crop_pad},
      {"DepthToSpace", depth_to_space},
      {"EyeLike", eye_like},
      {"Pad", convert_pad},
      {"SpaceToDepth", space_to_depth},
      {"Tile", tile},
      {"Trilu", trilu},
  };
}

}  // namespace ferrule::onnx
