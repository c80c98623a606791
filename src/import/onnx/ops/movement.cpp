// Padding, tiling and masking by position.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

/// The amounts before each of `axes`, and then those after. Where they come from data, each padded length is read as
/// one size. As sums of several, their product would have thousands of terms.
Exprs pads_of(Call& call, Value x, const Ints& axes) {
  if (call.opset < 11) {
    const Ints listed = call.integers("pads");
    return {listed.begin(), listed.end()};
  }
  Builder& b = call.b;
  const Value pads = call.input(1);
  const Int count = std::ssize(axes);
  if (call.known_integers(pads) || count == 0 || pads->shape() != Shape{2 * count}) return call.signed_sizes(pads);
  Values extents;
  for (const Int axis : axes) extents.push_back(index(b, {1}, x->extent(axis)));
  // Their sums must not wrap around.
  const Value bounded = clamp(b, cast(b, pads, DType::i64), -0x1p40, 0x1p40);
  const Value before = slice(b, bounded, 0, 0, count);
  const Exprs lengths = call.sizes(add(b, concat(b, extents, 0), add(b, before, slice(b, bounded, 0, count, count))));
  Exprs amounts = call.signed_sizes(before);
  for (Int i = 0; i < count; ++i) amounts.push_back(lengths[i] - x->extent(axes[i]) - amounts[i]);
  return amounts;
}

Item convert_pad(Call& call) {
  Builder& b = call.b;
  Value x = call.input(0);
  const Ints axes =
      call.has(3) ? distinct_axes(call.fixed_integers(call.input(3)), x->rank()) : axes_between(0, x->rank());
  const Exprs pads = pads_of(call, x, axes);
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
    for (int axis = 0; axis < x->rank(); ++axis)
      x = pad_from_inside(b, x, axis, before[axis], after[axis], mode_named<PadMode>(mode));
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
  const Ints axes = distinct_axes(call.integers("axes", axes_between(0, x->rank())), x->rank());
  const Exprs sizes = call.sizes(call.input(1));
  if (sizes.size() != axes.size()) fail("{} sizes are given for {} axes", sizes.size(), axes.size());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Expr growth = sizes[i] - x->extent(axes[i]);
    const Expr before = sym::floor_div(sym::max(growth, 0), 2) - sym::floor_div(sym::max(-growth, 0), 2);
    x = pad_axis(call.b, x, axes[i], before, growth - before);
  }
  return x;
}

template <Value (*rearrange)(Builder&, Value, Int, bool)>
Item in_blocks(Call& call) {
  const bool blocks_first = call.choice("mode", {"DCR", "CRD"}) == "DCR";
  return rearrange(call.b, call.input(0), count_attribute(call, "blocksize"), blocks_first);
}

Item trilu(Call& call) {
  const Value offset = call.has(1) ? scalar_input(call, 1) : number(call.b, 0);
  return call.flag("upper", true) ? triu(call.b, call.input(0), offset) : tril(call.b, call.input(0), offset);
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
      {"DepthToSpace", in_blocks<depth_to_space>},
      {"EyeLike", eye_like},
      {"Pad", convert_pad},
      {"SpaceToDepth", in_blocks<space_to_depth>},
      {"Tile", [](Call& call) -> Item { return tile(call.b, call.input(0), call.sizes(call.input(1))); }},
      {"Trilu", trilu},
  };
}

}  // namespace ferrule::onnx
