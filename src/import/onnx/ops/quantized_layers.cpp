// What ONNX Runtime's quantizer makes of layers other than products: an op on real numbers, between operands that each
// have a scale and a zero point.
#include "import/onnx/ops/codes.hpp"
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

template <Scalar op>
Item linear_binary(Call& call) {
  return coded_result(call, map(call.b, op, {real_operand(call, 0), real_operand(call, 3)}), 6);
}

Item linear_sigmoid(Call& call) { return coded_result(call, sigmoid(call.b, real_operand(call, 0)), 3); }

Item linear_leaky_relu(Call& call) {
  const Value x = real_operand(call, 0);
  return coded_result(call, where(call.b, less(call.b, x, 0), mul(call.b, x, call.real("alpha", 0.01)), x), 3);
}

Item linear_global_average(Call& call) {
  const Value x = real_operand(call, 0);
  const Int first = call.flag("channels_last") ? 1 : 2;
  return coded_result(call, mean(call.b, x, axes_between(first, first + x->rank() - 2), true), 3);
}

Item linear_concat(Call& call) {
  Values pieces;
  for (std::size_t i = 2; i < call.input_count(); i += 3) pieces.push_back(real_operand(call, i));
  return coded_result(call, concat(call.b, pieces, call.integer("axis")), 0, 2);
}

Item linear_where(Call& call) {
  return coded_result(call, where(call.b, call.input(0), real_operand(call, 1), real_operand(call, 4)), 7, 1);
}

Item linear_softmax(Call& call) {
  Builder& b = call.b;
  const Value x = real_operand(call, 0);
  // Before opset 13, Softmax's axis and all after it count as one.
  const bool flattens = call.integer("opset") < 13;
  const int axis = checked_axis(call.integer("axis", flattens ? 1 : -1), x->rank());
  const Value rows =
      flattens ? reshape(b, x, joined(part(x->shape(), 0, axis), {sym::product(axes_from(x, axis))})) : x;
  // ONNX Runtime, whose op this is, divides 1 into a whole number of steps.
  const Value steps =
      mul(b, reshape(b, softmax(b, rows, axis), x->shape()), floor(b, div(b, 1, scalar_input(call, 3))));
  return quantized(b, steps, spread(b, call.optional(4), x, -1), call.input(0)->dtype());
}

Item linear_average_pool(Call& call) {
  const Item codes = call.item(0);
  call.replace_input(0, real_operand(call, 0));
  const Value y = convert_in_layout(call, "AveragePool", call.flag("channels_last"));
  call.replace_input(0, codes);
  return coded_result(call, y, 3);
}

Item quantized_attention(Call& call) {
  Builder& b = call.b;
  const Items operands{dequantized(b, {call.input(0), call.input(3), call.optional(6)}),
                       dequantized(b, {call.input(1), call.input(4), call.optional(7)}),
                       call.item(2),
                       call.item(5),
                       call.item(8),
                       Item()};
  const DType dtype = call.input(2)->dtype();
  if (dtype != DType::f32) fail("its bias must be f32, not {}", name_of(dtype));
  for (std::size_t i = 0; i < operands.size(); ++i) call.replace_input(i, operands[i]);
  return convert_as(call, "com.microsoft::Attention");
}

Item quantized_embedding(Call& call) {
  // The three tables, the gain and the bias are followed by the mask, their scales and their zero points.
  constexpr std::size_t first_table = 2;
  constexpr std::size_t first_scale = 8;
  constexpr std::size_t tables = 5;
  for (std::size_t i = 0; i < tables; ++i) {
    const Quantized table{call.optional(first_table + i), call.optional(first_scale + i),
                          call.optional(first_scale + tables + i)};
    if (table.codes && !table.scale) fail("input {} is missing", first_scale + i);
    if (table.codes) call.replace_input(first_table + i, dequantized(call.b, table));
  }
  call.replace_input(first_scale, Item());  // Where the float op has its positions.
  return convert_as(call, "com.microsoft::EmbedLayerNormalization");
}

/// Only the rows that are picked are decoded. An index out of range gives zeros.
Item gather_blocks(Call& call) {
  Builder& b = call.b;
  const Value data = call.input(0);
  const int gathered = checked_axis(call.integer("gather_axis", 0), data->rank());
  const int blocked = checked_axis(call.integer("quantize_axis", 1), data->rank());
  const Int bits = call.integer("bits", 4);
  const bool is_packed = data->dtype() == DType::u8;
  if (is_packed && bits != 2 && bits != 4 && bits != 8) fail("the attribute 'bits' is {}, and must be 2, 4 or 8", bits);
  const auto unpacked = [&](Value x, Expr count) { return is_packed ? bit_fields(b, x, bits, count) : x; };
  const Shape shape = with_extent(data->shape(), -1, data->extent(-1) * (is_packed ? 8 / bits : 1));
  const Int block =
      call.integer("block_size", 128) == 0 ? call.fixed(shape[blocked]) : count_attribute(call, "block_size", 128);
  const Shape blocks = with_extent(shape, blocked, sym::ceil_div(shape[blocked], block));

  const Value given = cast(b, call.input(1), DType::i64);
  const Value size = number(b, shape[gathered]);
  const Value counted = where(b, less(b, given, 0), add(b, given, size), given);
  const Value exists = both(b, less_equal(b, 0, counted), less(b, counted, size));
  const Value indices = where(b, exists, counted, 0);
  const Value codes = take(b, unpacked(data, shape.back()), indices, gathered);
  const auto per_code = [&](Value table) {
    table = broadcast_to(b, table, blocks);
    if (gathered == blocked) return take(b, table, div(b, indices, static_cast<double>(block)), gathered);
    const Int axis = blocked < gathered ? blocked : blocked + indices->rank() - 1;
    return spread(b, take(b, table, indices, gathered), codes, axis, block);
  };
  const Value zero_point = call.has(3) ? per_code(unpacked(call.input(3), blocks.back()))
                                       : scalar(b, is_packed ? 1 << (bits - 1) : 0, DType::f32);
  const Value y = mul(b, centered(b, codes, zero_point, DType::f32), widened(b, per_code(call.input(2))));
  const Value is_kept = reshape(b, exists, joined(exists->shape(), Shape(data->rank() - gathered - 1, 1)));
  return cast(b, where(b, is_kept, y, 0), call.input(2)->dtype());
}

}  // namespace

OpRows quantized_layer_ops() {
  return {
      {"com.microsoft::GatherBlockQuantized", gather_blocks},
      {"com.microsoft::QAttention", quantized_attention},
      {"com.microsoft::QEmbedLayerNormalization", quantized_embedding},
      {"com.microsoft::QLinearAveragePool", linear_average_pool},
      {"com.microsoft::QLinearConv",
       [](Call& call) -> Item { return convert_in_layout(call, "QLinearConv", call.flag("channels_last")); }},
      {"com.microsoft::QLinearAdd", linear_binary<Scalar::add>},
      {"com.microsoft::QLinearConcat", linear_concat},
      {"com.microsoft::QLinearGlobalAveragePool", linear_global_average},
      {"com.microsoft::QLinearLeakyRelu", linear_leaky_relu},
      {"com.microsoft::QLinearMul", linear_binary<Scalar::mul>},
      {"com.microsoft::QLinearSigmoid", linear_sigmoid},
      {"com.microsoft::QLinearSoftmax", linear_softmax},
      {"com.microsoft::QLinearWhere", linear_where},
  };
}

}  // namespace ferrule::onnx
