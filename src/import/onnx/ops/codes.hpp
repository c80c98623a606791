// What the quantized ops share: the ways between real numbers and their codes.
#pragma once

#include "import/onnx/ops/vocabulary.hpp"

namespace ferrule::onnx {

/// The zero point may be null.
struct Quantized {
  Value codes;
  Value scale;
  Value zero_point;
};

/// A scale or a zero point, for the whole of `x`, for each position along `axis`, or for each block along it.
Value spread(Builder& b, Value parameter, Value x, Int axis, Int block = 0);
Value centered(Builder& b, Value x, Value zero_point, DType dtype);
/// From a value that is already divided by the scale.
Value quantized(Builder& b, Value steps, Value zero_point, DType to, bool saturates = true);
/// As DynamicQuantizeLinear.
Quantized quantized_to_fit(Builder& b, Value x);
/// In f32. A vector of scales runs along `axis`.
Value dequantized(Builder& b, const Quantized& x, Int axis = -1);

/// Three inputs of a node: codes, their scale and their zero point.
Quantized operand_at(Call& call, std::size_t first);
Value real_operand(Call& call, std::size_t first);
/// With the inputs `scale` and the next as its scale and zero point, and in the type of the input `like`.
Value coded_result(Call& call, Value y, std::size_t scale, std::size_t like = 0);

/// The first `count` fields of each row of bytes, from the low bits up or from the high bits down.
Value bit_fields(Builder& b, Value bytes, Int bits, Expr count, bool is_high_first = false);

/// A matrix whose rows are fields of bytes, with a scale for each block of a row.
struct BitMatrix {
  Int rows, depth, bits, block;
};
/// Its f32 weights, as blocks that kernels read in place. Null if no format suits them. Zero points are floats, or else
/// are packed as the codes are.
Value in_blocks(Builder& b, const Quantized& stored, const BitMatrix& matrix, bool rounds_activations);

}  // namespace ferrule::onnx
