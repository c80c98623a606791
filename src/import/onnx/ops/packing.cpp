// Pack and Unpack. Both pass through three stages: digits, the numbers that groups of them make, and a row of bits.
#include <bit>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

struct Grouping {
  Int radix;
  Int digits;
  Int bits;  ///< Of one group.
};

Grouping grouping_of(Call& call) {
  if (call.has_attribute("bits")) {
    const Int bits = call.integer("bits");
    if (bits < 1 || bits > 8) fail("the attribute 'bits' is {}, and must be from 1 to 8", bits);
    return {Int{1} << bits, 1, bits};
  }
  const Int radix = call.integer("radix");
  const Int digits = count_attribute(call, "group_size");
  Int codes = 1;
  for (Int i = 0; i < digits; ++i) {
    if (radix < 2 || radix > 256 || __builtin_mul_overflow(codes, radix, &codes)) {
      fail("groups of {} digits in radix {} are out of range", digits, radix);
    }
  }
  return {radix, digits, static_cast<Int>(std::bit_width(static_cast<std::uint64_t>(codes - 1)))};
}

Value powers(Builder& b, Int radix, Int count) {
  const Tensor table(DType::i64, {count});
  const std::span entries = table.values<Int>();
  for (Int i = 0; i < count; ++i) entries[i] = i == 0 ? 1 : entries[i - 1] * radix;
  return constant(b, table);
}

/// Along the last axis, each run of `count` digits becomes one number. The last run is filled with zeros.
Value from_digits(Builder& b, Value digits, Int radix, Int count) {
  const Expr numbers = sym::ceil_div(digits->extent(-1), count);
  const Value whole = pad_axis(b, digits, -1, 0, numbers * count - digits->extent(-1));
  const Value runs = reshape(b, whole, joined(with_extent(digits->shape(), -1, numbers), {count}));
  return reduce(b, Scalar::add, mul(b, runs, powers(b, radix, count)), {-1});
}

Value to_digits(Builder& b, Value numbers, Int radix, Int count) {
  const Value digits =
      map(b, Scalar::rem, {div(b, unsqueeze(b, numbers, -1), powers(b, radix, count)), number(b, radix)});
  return reshape(b, digits, with_extent(numbers->shape(), -1, numbers->extent(-1) * count));
}

Item pack(Call& call) {
  Builder& b = call.b;
  const auto [radix, digits, bits] = grouping_of(call);
  const Int axis = call.integer("axis", -1);
  const DType word = type_attribute(call, "output_type", DType::u8);
  if (word != DType::u8 && word != DType::u32) fail("words must be u8 or u32, not {}", name_of(word));
  const Value groups = from_digits(b, cast(b, move_axis(b, call.input(0), axis, -1), DType::i64), radix, digits);
  return move_axis(b, cast(b, from_digits(b, to_digits(b, groups, 2, bits), 2, bits_of(word)), word), -1, axis);
}

Item unpack(Call& call) {
  Builder& b = call.b;
  const auto [radix, digits, bits] = grouping_of(call);
  const Int axis = call.integer("axis", -1);
  const Value words = move_axis(b, call.input(0), axis, -1);
  const DType word = words->dtype();
  if (word != DType::u8 && word != DType::u32) fail("words must be u8 or u32, not {}", name_of(word));
  const Value groups = from_digits(b, to_digits(b, cast(b, words, DType::i64), 2, bits_of(word)), 2, bits);
  const Value codes = slice(b, to_digits(b, groups, radix, digits), -1, 0, call.sizes(scalar_input(call, 1)).front());
  return move_axis(b, cast(b, codes, DType::u8), -1, axis);
}

}  // namespace

OpRows packing_ops() { return {{"Pack", pack}, {"Unpack", unpack}}; }

}  // namespace ferrule::onnx
