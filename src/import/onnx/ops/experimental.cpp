// Ops that ONNX called experimental and has dropped. Models of the first opsets hold them, and ONNX Runtime runs them.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Item scale_image(Call& call) {
  Builder& b = call.b;
  const Value x = input_of_rank(call, 0, 4);
  const Value scaled = mul(b, x, call.real("scale", 1));
  return call.has_attribute("bias") ? add(b, scaled, per_channel(b, real_vector(b, call.reals("bias")), x)) : scaled;
}

/// `border` is left, top, right and bottom. `scale` is the height and the width, and takes the place of the last two.
Item crop(Call& call) {
  Value x = input_of_rank(call, 0, 4);
  const Ints border = call.integers("border");
  const Ints sizes = call.integers("scale", Ints{});
  const auto is_out_of_range = [](Int amount) { return amount < 0 || amount > INT32_MAX; };
  if (border.size() != 4 || (!sizes.empty() && sizes.size() != 2) ||
      std::ranges::any_of(joined(border, sizes), is_out_of_range))
    fail("the border {} must be four amounts, and the scale {} two", border, sizes);
  for (const int i : {0, 1}) {
    const Int start = border[1 - i];
    const Expr length = sizes.empty() ? x->extent(2 + i) - start - border[3 - i] : Expr(sizes[i]);
    call.b.require(sym::min(length, x->extent(2 + i) - start - length), "it crops more than the image has");
    x = slice(call.b, x, 2 + i, start, length);
  }
  return x;
}

}  // namespace

OpRows experimental_ops() {
  return {
      {"Crop", crop},
      {"ImageScaler", scale_image},
      {"Scale", [](Call& call) -> Item { return mul(call.b, call.input(0), call.real("scale", 1)); }},
  };
}

}  // namespace ferrule::onnx
