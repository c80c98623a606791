#include "import/onnx/ops/codes.hpp"

#include <array>
#include <cstring>
#include <numeric>

#include "ops/blocks.hpp"

namespace ferrule::onnx {

Value spread(Builder& b, Value parameter, Value x, Int axis, Int block) {
  if (!parameter) return nullptr;
  if (parameter->elements() == 1) return reshape(b, parameter, {});
  if (block <= 0) return parameter->rank() == 1 ? along(b, parameter, axis, x->rank()) : parameter;
  const int blocked = checked_axis(axis, x->rank());
  parameter = broadcast_to(b, parameter, with_extent(x->shape(), blocked, sym::ceil_div(x->extent(blocked), block)));
  View how{.shape = x->shape(), .index = coordinates_of(x->shape())};
  how.index[blocked] = sym::floor_div(how.index[blocked], block);
  return view(b, parameter, how);
}

Value centered(Builder& b, Value x, Value zero_point, DType dtype) {
  return zero_point ? sub(b, cast(b, x, dtype), cast(b, zero_point, dtype)) : cast(b, x, dtype);
}

Value quantized(Builder& b, Value steps, Value zero_point, DType to, bool saturates) {
  steps = widened(b, steps);
  if (!is_float(to)) steps = round(b, steps);
  if (zero_point) {
    // Adding a zero would lose the sign of -0, which small floats keep.
    const Value offset = cast(b, zero_point, steps->dtype());
    steps = is_float(to) ? where(b, equal(b, offset, 0), steps, add(b, steps, offset)) : add(b, steps, offset);
  }
  return saturates || !is_float(to) ? saturating_cast(b, steps, to) : cast(b, steps, to);
}

Quantized quantized_to_fit(Builder& b, Value x) {
  const Ints all = axes_between(0, x->rank());
  const Value low = minimum(b, reduce(b, Scalar::min, x, all), 0);
  const Value high = maximum(b, reduce(b, Scalar::max, x, all), 0);
  const Value scale = where(b, equal(b, low, high), 1, div(b, sub(b, high, low), 255));
  const Value zero_point = quantized(b, neg(b, div(b, low, scale)), nullptr, DType::u8);
  return {quantized(b, div(b, x, scale), zero_point, DType::u8), scale, zero_point};
}

Quantized operand_at(Call& call, std::size_t first) {
  return {call.input(first), call.input(first + 1), call.optional(first + 2)};
}

Value dequantized(Builder& b, const Quantized& x, Int axis) {
  return mul(b, centered(b, x.codes, spread(b, x.zero_point, x.codes, axis), DType::f32),
             widened(b, spread(b, x.scale, x.codes, axis)));
}

Value real_operand(Call& call, std::size_t first) { return dequantized(call.b, operand_at(call, first)); }

Value coded_result(Call& call, Value y, std::size_t scale, std::size_t like) {
  Builder& b = call.b;
  return quantized(b, div(b, y, spread(b, call.input(scale), y, -1)), spread(b, call.optional(scale + 1), y, -1),
                   call.input(like)->dtype());
}

Value bit_fields(Builder& b, Value bytes, Int bits, Expr count, bool is_high_first) {
  const Int per_byte = 8 / bits;
  const Value shifts = mul(b, arange(b, per_byte, DType::u8), static_cast<double>(bits));
  const Value shifted =
      map(b, Scalar::shift_right, {unsqueeze(b, bytes, -1), is_high_first ? flip(b, shifts, 0) : shifts});
  const Value fields = map(b, Scalar::bit_and, {shifted, (1 << bits) - 1});
  return slice(b, reshape(b, fields, with_extent(bytes->shape(), -1, bytes->extent(-1) * per_byte)), -1, 0, count);
}

Value in_blocks(Builder& b, const Quantized& stored, const BitMatrix& matrix, bool rounds_activations) {
  const auto [rows, depth, bits, block] = matrix;
  const auto is_stored = [](Value x) { return !x || x->is(op::constant); };
  const Int size = std::gcd(block, max_block_size);
  if (size < slab_size || depth % block != 0 || !is_stored(stored.codes) || !is_stored(stored.scale) ||
      !is_stored(stored.zero_point))
    return nullptr;
  const auto& codes = stored.codes->get<Tensor>("value");
  const auto& scales = stored.scale->get<Tensor>("value");
  const Tensor* zeros = stored.zero_point ? &stored.zero_point->get<Tensor>("value") : nullptr;
  const Int per_row = depth / block;
  const bool packs_zeros = zeros && zeros->dtype() == DType::u8;
  const Int zero_stride = packs_zeros ? (per_row * bits + 7) / 8 : per_row;
  if (codes.dtype() != DType::u8 || !is_float(scales.dtype()) || scales.size() != rows * per_row ||
      codes.size() != rows * (depth * bits / 8) ||
      (zeros && (zeros->size() != rows * zero_stride || !(packs_zeros || is_float(zeros->dtype()))))) {
    return nullptr;
  }
  const auto zero_of = [&](Int group) -> double {
    if (!packs_zeros) return zeros ? element(*zeros, group).real : 0;
    const Int bit = group % per_row * bits;
    return static_cast<double>(element(*zeros, group / per_row * zero_stride + bit / 8).integer >> bit % 8 &
                               ((1 << bits) - 1));
  };
  const BlockFormat format = plain_format(static_cast<int>(bits), static_cast<int>(size), zeros != nullptr);
  const Int code_bytes = size * bits / 8;
  const Int count = rows * (depth / size);
  const Tensor blocks(DType::u8, {count * format.file_bytes});
  for (Int i = 0; i < count; ++i) {
    const Int group = i / (block / size);
    const double scale = element(scales, group).real;
    const std::array factors{static_cast<float>(scale), static_cast<float>(scale * zero_of(group))};
    std::uint8_t* to = &blocks.values<std::uint8_t>()[i * format.file_bytes];
    std::memcpy(to, &codes.values<std::uint8_t>()[i * code_bytes], code_bytes);
    std::memcpy(to + code_bytes, factors.data(), format.file_bytes - code_bytes);
  }
  return decode(b, blocks, format, rows, depth, rounds_activations);
}

}  // namespace ferrule::onnx
