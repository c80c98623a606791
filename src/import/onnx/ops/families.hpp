// Each file in this folder converts one family of ops, and lists them at its end.
#pragma once

#include "import/onnx/ops/vocabulary.hpp"

namespace ferrule::onnx {

OpRows activation_ops();
OpRows attention_ops();
OpRows cast_ops();
OpRows control_ops();
OpRows einsum_ops();
OpRows elementwise_ops();
OpRows experimental_ops();
OpRows expert_ops();
OpRows fused_ops();
OpRows gguf_ops();
OpRows indexing_ops();
OpRows loss_ops();
OpRows microsoft_attention_ops();
OpRows ml_feature_ops();
OpRows ml_linear_ops();
OpRows ml_tree_ops();
OpRows movement_ops();
OpRows normalization_ops();
OpRows packing_ops();
OpRows product_ops();
OpRows quantization_ops();
OpRows quantized_layer_ops();
OpRows random_ops();
OpRows recurrent_ops();
OpRows reduction_ops();
OpRows resize_ops();
OpRows sampling_ops();
OpRows selection_ops();
OpRows sequence_ops();
OpRows shape_ops();
OpRows signal_ops();
OpRows window_ops();

}  // namespace ferrule::onnx
