#include "import/onnx/ops/codes.hpp"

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

}  // namespace ferrule::onnx
