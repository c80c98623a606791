// Quantized ops. Integer products accumulate in i32, so they are exact on every processor.
#include <array>

#include "import/onnx/ops/codes.hpp"
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Value linear_parameter(Call& call, std::size_t i) {
  return spread(call.b, call.optional(i), call.input(0), call.integer("axis", 1), call.integer("block_size", 0));
}

Item quantize(Call& call) {
  Builder& b = call.b;
  const DType scale_type = call.input(1)->dtype();
  const DType precision =
      type_attribute(call, "precision", contains(Domain::floats, scale_type) ? scale_type : DType::f32);
  const DType to = type_attribute(call, "output_dtype", call.has(2) ? call.input(2)->dtype() : DType::u8);
  const Value steps = div(b, cast(b, call.input(0), precision), cast(b, linear_parameter(call, 1), precision));
  return quantized(b, steps, linear_parameter(call, 2), to, call.flag("saturate", true));
}

Item dequantize(Call& call) {
  Builder& b = call.b;
  const DType to = type_attribute(call, "output_dtype", call.input(1)->dtype());
  const Value steps = centered(b, call.input(0), linear_parameter(call, 2), DType::f32);
  return cast(b, mul(b, steps, cast(b, linear_parameter(call, 1), DType::f32)), to);
}

Item dynamic_quantize(Call& call) {
  const auto [codes, scale, zero_point] = quantized_to_fit(call.b, call.input(0));
  return call.set_all({codes, scale, zero_point});
}

DType accumulator_for(Value x, Value y) {
  return is_float(x->dtype()) || is_float(y->dtype()) ? DType::f32 : DType::i32;
}

/// A vector of parameters runs over the rows of the left operand, and over the columns of the right one.
Value integer_product(Builder& b, const Quantized& lhs, const Quantized& rhs) {
  const DType dtype = accumulator_for(lhs.codes, rhs.codes);
  return matmul(b, centered(b, lhs.codes, spread(b, lhs.zero_point, lhs.codes, -2), dtype),
                centered(b, rhs.codes, spread(b, rhs.zero_point, rhs.codes, -1), dtype));
}

Value joint_scale(Builder& b, const Quantized& lhs, const Quantized& rhs) {
  return mul(b, widened(b, spread(b, lhs.scale, lhs.codes, -2)), widened(b, spread(b, rhs.scale, rhs.codes, -1)));
}

/// Whether a scale has one value for each column of each matrix in `weights`.
bool is_per_column(Value scale, Value weights) {
  if (scale->rank() == 1) return true;
  return weights->rank() > 1 && scale->shape() == with_extent(weights->shape(), -2, 1);
}

/// The product of ONNX Runtime's own ops. Its optimizer makes their scales from any two factors of the result, so they
/// broadcast against that, and may be in either order. Its kernel takes one number for the left operand, and one or a
/// row for the right. It applies any other scale afterwards, and so to the bias too.
Value real_product(Call& call, Quantized lhs, Quantized rhs, Value bias) {
  Builder& b = call.b;
  // Without a bias the order of the factors does not matter, and sizes can stay unknown.
  const auto is_single = [&](Value scale) {
    return bias ? call.fixed(scale->elements()) == 1 : scale->elements() == 1;
  };
  if (!is_single(lhs.scale) && is_per_column(lhs.scale, rhs.codes)) std::swap(lhs.scale, rhs.scale);
  const auto factor = [&](Value scale) { return widened(b, is_single(scale) ? reshape(b, scale, {}) : scale); };
  const Value sums = cast(b, integer_product(b, lhs, rhs), DType::f32);
  Value y = mul(b, sums, mul(b, factor(lhs.scale), factor(rhs.scale)));
  if (bias) {
    bias = widened(b, bias);
    if (!is_single(lhs.scale)) bias = mul(b, bias, factor(lhs.scale));
    if (!is_single(rhs.scale) && !is_per_column(rhs.scale, rhs.codes)) bias = mul(b, bias, factor(rhs.scale));
    y = add(b, y, bias);
  }
  return cast(b, y, rhs.scale->dtype());
}

/// Inputs 6 and 7 are the scale and the zero point of the result.
Value requantized(Call& call, Value sums, Value scale) {
  Builder& b = call.b;
  const Value factor = div(b, scale, widened(b, spread(b, call.input(6), sums, -2)));
  const Value steps = mul(b, cast(b, sums, DType::f32), factor);
  return quantized(b, steps, spread(b, call.input(7), sums, -2), call.input(7)->dtype());
}

Item matmul_integer(Call& call) {
  return integer_product(call.b, {call.input(0), nullptr, call.optional(2)},
                         {call.input(1), nullptr, call.optional(3)});
}

Item linear_matmul(Call& call) {
  const Quantized lhs = operand_at(call, 0);
  const Quantized rhs = operand_at(call, 3);
  return requantized(call, integer_product(call.b, lhs, rhs), joint_scale(call.b, lhs, rhs));
}

Item matmul_integer_to_float(Call& call) {
  return real_product(call, {call.input(0), call.input(2), call.optional(4)},
                      {call.input(1), call.input(3), call.optional(5)}, call.optional(6));
}

Item dynamic_quantize_matmul(Call& call) {
  return real_product(call, quantized_to_fit(call.b, call.input(0)), operand_at(call, 1), call.optional(4));
}

/// Centering comes first, so that padding stands for the real number 0.
Value integer_convolution(Call& call, const Quantized& x, const Quantized& weights) {
  Builder& b = call.b;
  return convolve(call, centered(b, x.codes, spread(b, x.zero_point, x.codes, 1), DType::i32),
                  centered(b, weights.codes, spread(b, weights.zero_point, weights.codes, 0), DType::i32));
}

Item conv_integer(Call& call) {
  return integer_convolution(call, {call.input(0), nullptr, call.optional(2)},
                             {call.input(1), nullptr, call.optional(3)});
}

Item linear_convolution(Call& call) {
  Builder& b = call.b;
  Value sums = integer_convolution(call, operand_at(call, 0), operand_at(call, 3));
  if (call.has(8)) sums = add(b, sums, per_channel(b, call.input(8), sums));
  return requantized(call, sums, mul(b, scalar_input(call, 1), spread(b, call.input(4), sums, 1)));
}

Item linear_gemm(Call& call) {
  Builder& b = call.b;
  Quantized lhs = operand_at(call, 0);
  Quantized rhs = operand_at(call, 3);
  if (call.flag("transA")) lhs.codes = transpose(b, lhs.codes, {1, 0});
  if (call.flag("transB")) rhs.codes = transpose(b, rhs.codes, {1, 0});
  const Value sums = cast(b, plus(b, integer_product(b, lhs, rhs), call.optional(6)), DType::f32);
  const Value y = mul(b, sums, mul(b, joint_scale(b, lhs, rhs), call.real("alpha", 1)));
  if (call.has(8)) return coded_result(call, y, 7, 8);
  // With no zero point there is no integer type for the result, so it stays real.
  return call.has(7) ? div(b, y, call.input(7)) : y;
}

Item matmul_bits(Call& call) {
  Builder& b = call.b;
  const Int depth = count_attribute(call, "K");
  const Int columns = count_attribute(call, "N");
  const Int block = count_attribute(call, "block_size");
  const Int bits = call.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) fail("the attribute 'bits' is {}, and must be 2, 4 or 8", bits);
  if (call.flag("weight_prepacked"))
    fail("weights that are prepacked for one of ONNX Runtime's kernels are not supported");
  const bool rounds = call.integer("accuracy_level", 0) == 4;
  const Quantized stored{call.input(1), call.input(2), call.optional(3)};
  if (const Value weights = call.has(4) ? nullptr : in_blocks(b, stored, {columns, depth, bits, block}, rounds)) {
    const Value product = matmul(b, cast(b, call.input(0), DType::f32), transpose(b, weights, {1, 0}));
    return plus(b, cast(b, product, call.input(0)->dtype()), call.optional(5));
  }
  // Other layouts are decoded once, with the model's other constants.
  const Int blocks = (depth + block - 1) / block;
  const auto by_column = [&](std::size_t i) {
    return reshape(b, call.input(i), {columns, sym::floor_div(call.input(i)->elements(), columns)});
  };
  const Value codes = bit_fields(b, by_column(1), bits, depth);
  const auto per_weight = [&](Value table) {
    table = cast(b, reshape(b, table, {columns, blocks}), DType::f32);
    return call.has(4) ? take(b, table, slice(b, call.input(4), 0, 0, depth), 1) : spread(b, table, codes, 1, block);
  };
  Value zero_point = scalar(b, 1 << (bits - 1), DType::f32);
  if (call.has(3)) {
    zero_point =
        per_weight(is_float(call.input(3)->dtype()) ? call.input(3) : bit_fields(b, by_column(3), bits, blocks));
  }
  const Value x = call.input(0);
  const Value weights =
      cast(b, mul(b, centered(b, codes, zero_point, DType::f32), per_weight(call.input(2))), x->dtype());
  return plus(b, matmul(b, x, transpose(b, weights, {1, 0})), call.optional(5));
}

/// The two 4-bit code books of bitsandbytes: FP4 and NF4.
Value code_book(Builder& b, bool is_normal) {
  constexpr std::array<float, 8> magnitudes{0, 0.0625F / 12, 8.0F / 12, 1, 4.0F / 12, 0.5, 2.0F / 12, 0.25};
  constexpr std::array<float, 16> quantiles{
      -1,         -0.6961928F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F, -0.091050036F, 0,
      0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F,  0.44070983F,  0.562617F,    0.72295684F,   1};
  const Tensor book(DType::f32, {16});
  for (int code = 0; code < 16; ++code) {
    book.values<float>()[code] = is_normal ? quantiles[code] : code < 8 ? magnitudes[code] : -magnitudes[code - 8];
  }
  return constant(b, book);
}

Item matmul_code_book(Call& call) {
  Builder& b = call.b;
  const Shape shape{count_attribute(call, "N"), count_attribute(call, "K")};
  call.ignore("training_mode");  // It concerns only gradients.
  // It is for their backward pass, and ONNX Runtime's CPU kernel does not compute what its schema says.
  if (!call.flag("transB", true)) fail("the attribute 'transB' is supported only as 1");
  const Value codes = bit_fields(b, flattened(b, call.input(1)), 4, sym::product(shape), true);
  const Value scales =
      spread(b, widened(b, flattened(b, call.input(2))), codes, 0, count_attribute(call, "block_size"));
  const Value decoded = mul(b, take(b, code_book(b, call.integer("quant_type") == 1), codes, 0), scales);
  const Value weights = reshape(b, cast(b, decoded, call.input(0)->dtype()), shape);
  return matmul(b, call.input(0), transpose(b, weights, {1, 0}));
}

}  // namespace

OpRows quantization_ops() {
  return {
      {"ConvInteger", conv_integer},
      {"DequantizeLinear", dequantize},
      {"DynamicQuantizeLinear", dynamic_quantize},
      {"MatMulInteger", matmul_integer},
      {"QLinearConv", linear_convolution},
      {"QLinearMatMul", linear_matmul},
      {"QuantizeLinear", quantize},
      {"com.microsoft::DequantizeLinear", dequantize},
      {"com.microsoft::DynamicQuantizeMatMul", dynamic_quantize_matmul},
      {"com.microsoft::MatMulBnb4", matmul_code_book},
      {"com.microsoft::MatMulIntegerToFloat", matmul_integer_to_float},
      {"com.microsoft::MatMulNBits", matmul_bits},
      {"com.microsoft::QGemm", linear_gemm},
      {"com.microsoft::QuantizeLinear", quantize},
  };
}

}  // namespace ferrule::onnx
