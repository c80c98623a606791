// Each file in this folder converts one family of ops, and lists them at its end.
#pragma once

#include "import/onnx/call.hpp"

namespace ferrule::onnx {

// Converters are written in the graph's vocabulary.
using namespace ir;

OpRows elementwise_ops();
OpRows shape_ops();
OpRows indexing_ops();
OpRows reduction_ops();
OpRows product_ops();
OpRows normalization_ops();
OpRows window_ops();

/// The `axes` attribute before opset `input_since`, and input 1 from then on.
std::optional<Ints> axes_of(Call& call, Int input_since);
/// A vector with one entry for each channel, shaped to broadcast along axis 1 of `x`.
Value per_channel(Builder& b, Value vector, Value x);

}  // namespace ferrule::onnx
