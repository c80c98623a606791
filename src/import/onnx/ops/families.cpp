#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {

const std::map<Text, Converter>& converters() {
  static const auto table = [] {
    std::map<Text, Converter> all;
    for (const auto family :
         {elementwise_ops, shape_ops, indexing_ops, reduction_ops, product_ops, normalization_ops, window_ops}) {
      for (const auto& [name, convert] : family()) ensure(all.emplace(name, convert).second, "an op is listed twice");
    }
    return all;
  }();
  return table;
}

std::optional<Ints> axes_of(Call& call, Int input_since) {
  if (call.opset >= input_since) return call.has(1) ? std::optional(call.fixed_integers(call.input(1))) : std::nullopt;
  return call.has_attribute("axes") ? std::optional(call.integers("axes")) : std::nullopt;
}

Value per_channel(Builder& b, Value vector, Value x) {
  checked_axis(1, x->rank());
  Shape shape(x->rank() - 1, 1);
  shape[0] = x->extent(1);
  return reshape(b, cast(b, vector, x->dtype()), shape);
}

}  // namespace ferrule::onnx
