#include "import/onnx/ops/families.hpp"
#include "import/onnx/strings.hpp"

namespace ferrule::onnx {
namespace {

/// The exponent of an f32, rounded by its mantissa.
Value power_of_two(Builder& b, Value x, Text mode, bool saturates) {
  constexpr int half = 1 << 22;
  const Value bits = bitcast(b, abs(b, cast(b, x, DType::f32)), DType::i32);
  Value code = map(b, Scalar::shift_right, {bits, 23});
  const Value is_finite = less(b, code, 255);
  if (mode != "down") {
    // The smallest code, 2^-127, lies halfway up the subnormal floats.
    const Value normal = scalar(b, mode == "up" ? 1 : half, DType::i32);
    const Value least = where(b, equal(b, code, 0), mode == "up" ? half + 1 : half + half / 2, normal);
    code = add(b, code, cast(b, less_equal(b, least, map(b, Scalar::bit_and, {bits, 2 * half - 1})), DType::i32));
  }
  if (saturates) code = minimum(b, code, 254);
  return bitcast(b, cast(b, where(b, is_finite, code, 255), DType::u8), DType::f8e8m0);
}

Value convert_to(Call& call, DType to) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const bool saturates = call.flag("saturate", true);
  const Text mode = call.choice("round_mode", {"up", "down", "nearest"});
  if (x->dtype() == to) return x;
  if (to == DType::f8e8m0) return power_of_two(b, x, mode, saturates);
  if (!saturates || !is_float(to) || bits_of(to) != 8) return cast(b, x, to);
  if (call.opset >= 24 || format_of(to).has_negative_zero()) return saturating_cast(b, x, to);
  // Before opset 24, the formats without a negative zero turn infinities into NaN even when they saturate.
  const Value wide = cast(b, x, DType::f32);
  return where(b, equal(b, abs(b, wide), infinity), cast(b, wide, to), saturating_cast(b, wide, to));
}

Item convert_cast(Call& call) {
  const Int to = call.integer("to");
  if (!call.item(0).holds_strings) return convert_to(call, dtype_of(to));
  if (to != string_type) refuse_text();
  return as_strings_if(true, convert_to(call, DType::i64));
}

Item convert_bitcast(Call& call) {
  Builder& b = call.b;
  const DType to = dtype_of(call.integer("to"));
  const Value x = call.input(0)->dtype() == DType::boolean ? cast(b, call.input(0), DType::u8) : call.input(0);
  const DType plain = to == DType::boolean ? DType::u8 : to;
  if (bits_of(x->dtype()) != bits_of(plain)) fail("cannot read the bits of {} as {}", name_of(x->dtype()), name_of(to));
  return cast(b, bitcast(b, x, plain), to);
}

}  // namespace

OpRows cast_ops() {
  return {
      {"BitCast", convert_bitcast},
      {"Cast", convert_cast},
      {"CastLike", [](Call& call) -> Item { return convert_to(call, call.input(1)->dtype()); }},
  };
}

}  // namespace ferrule::onnx
