#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {

const std::map<Text, Converter>& converters() {
  static const auto table = [] {
    std::map<Text, Converter> all;
    for (const auto family : {activation_ops, attention_ops,     cast_ops,
                              control_ops,    einsum_ops,        elementwise_ops,
                              indexing_ops,   loss_ops,          microsoft_attention_ops,
                              movement_ops,   normalization_ops, packing_ops,
                              product_ops,    quantization_ops,  random_ops,
                              recurrent_ops,  reduction_ops,     resize_ops,
                              sampling_ops,   selection_ops,     sequence_ops,
                              shape_ops,      signal_ops,        ml_feature_ops,
                              ml_linear_ops,  ml_tree_ops,       experimental_ops,
                              fused_ops,      gguf_ops,          quantized_layer_ops,
                              window_ops,     expert_ops}) {
      for (const auto& [name, convert] : family()) ensure(all.emplace(name, convert).second, "an op is listed twice");
    }
    return all;
  }();
  return table;
}

}  // namespace ferrule::onnx
