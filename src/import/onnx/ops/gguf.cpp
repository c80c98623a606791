// DequantizePacked: GGUF's blocks. Weights in a format that products read stay packed. Other blocks are taken apart by
// views and shifts, so they may also be computed during the run.
#include <cmath>

#include "import/onnx/ops/families.hpp"
#include "ops/blocks.hpp"

namespace ferrule::onnx {
namespace {

/// Reads the fields of u8[blocks, bytes]. Each result is [blocks, count]: i32 for bits, and otherwise f32.
struct Fields {
  Builder& b;
  Value blocks;

  Value bytes(Int first, Int count) const { return cast(b, slice(b, blocks, 1, first, count), DType::i32); }
  Value real(Value integers, int zero = 0) const { return cast(b, sub(b, integers, zero), DType::f32); }
  Value signed_bytes(Int first, Int count) const {
    return cast(b, bitcast(b, slice(b, blocks, 1, first, count), DType::i8), DType::f32);
  }
  Value above(Value low, Value high, int shift) const {
    return either(b, low, map(b, Scalar::shift_left, {high, shift}));
  }
  Value two_bytes(Int at) const { return above(bytes(at, 1), bytes(at + 1, 1), 8); }
  Value half(Int at) const { return cast(b, bitcast(b, cast(b, two_bytes(at), DType::u16), DType::f16), DType::f32); }
  Value single(Int at) const { return bitcast(b, above(two_bytes(at), two_bytes(at + 2), 16), DType::f32); }

  /// Each `run` of bytes holds consecutive values in its lowest field, then the next ones in the field above.
  Value bits(Int first, Int count, int width, Int run) const {
    const Value runs = reshape(b, bytes(first, count), {blocks->extent(0), count / run, 1, run});
    const Value shifts = unsqueeze(b, mul(b, arange(b, 8 / width, DType::i32), width), 1);
    const Value fields = map(b, Scalar::bit_and, {map(b, Scalar::shift_right, {runs, shifts}), (1 << width) - 1});
    return reshape(b, fields, {blocks->extent(0), count * 8 / width});
  }
  /// Likewise in base 3. A byte is a fraction of 256, whose digits come out as it is tripled.
  Value trits(Int first, Int run, Int digits) const {
    const Value powers = cast(b, slice(b, integer_vector(b, {1, 3, 9, 27, 81}), 0, 0, digits), DType::i32);
    const Value tripled = mul(b, unsqueeze(b, bytes(first, run), 1), unsqueeze(b, powers, 1));
    const Value digit = div(b, mul(b, map(b, Scalar::bit_and, {tripled, 255}), 3), 256);
    return reshape(b, digit, {blocks->extent(0), run * digits});
  }
  Value each(Value per_group, Int group) const { return repeat(b, per_group, group, 1); }
  Value looked_up(const std::vector<double>& table, Value codes) const {
    return take(b, real_vector(b, table), codes, 0);
  }

  Value five_bits(Int at) const { return above(bits(at + 4, 16, 4, 16), bits(at, 4, 1, 1), 4); }
  Value nonlinear(Value codes) const {
    const std::span table(block_format_named("iq4_nl").table, 16);
    return sub(b, looked_up({table.begin(), table.end()}, codes), 128);
  }
  /// Twice the value of f4e2m1, and with no negative zero.
  Value doubled_fp4(Value codes) const {
    return looked_up({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, codes);
  }
};

/// Q4_K and Q5_K. Sub-scales and sub-mins have 6 bits: the last four of each keep their top two above the first four.
Value with_six_bit_scales(const Fields& f, Value codes) {
  Builder& b = f.b;
  const auto six_bits = [&](Int which) {
    const Value first = f.bytes(4 + 4 * which, 4);
    const Value last = f.above(slice(b, f.bits(12, 4, 4, 4), 1, 4 * which, 4), div(b, first, 64), 4);
    const Value both = concat(b, {map(b, Scalar::bit_and, {first, 63}), last}, 1);
    return f.each(mul(b, f.half(2 * which), f.real(both)), 32);
  };
  return sub(b, mul(b, six_bits(0), f.real(codes)), six_bits(1));
}

Value q2_k(const Fields& f) {
  Builder& b = f.b;
  const auto factor = [&](Int which) {
    return f.each(mul(b, f.half(80 + 2 * which), f.real(slice(b, f.bits(0, 16, 4, 16), 1, 16 * which, 16))), 16);
  };
  return sub(b, mul(b, factor(0), f.real(f.bits(16, 64, 2, 32))), factor(1));
}

Value q3_k(const Fields& f) {
  const Value scales = mul(f.b, f.half(108), f.real(f.above(f.bits(96, 8, 4, 8), f.bits(104, 4, 2, 4), 4), 32));
  return mul(f.b, f.each(scales, 16), f.real(f.above(f.bits(32, 64, 2, 32), f.bits(0, 32, 1, 32), 2), 4));
}

Value q6_k(const Fields& f) {
  const Value scales = mul(f.b, f.half(208), f.signed_bytes(192, 16));
  return mul(f.b, f.each(scales, 16), f.real(f.above(f.bits(0, 128, 4, 64), f.bits(128, 64, 2, 32), 4), 32));
}

Value iq4_xs(const Fields& f) {
  const Value scales = mul(f.b, f.half(0), f.real(f.above(f.bits(4, 4, 4, 1), f.bits(2, 2, 2, 1), 4), 32));
  return mul(f.b, f.each(scales, 32), f.nonlinear(f.bits(8, 128, 4, 16)));
}

Value tq1_0(const Fields& f) {
  return mul(f.b, f.half(52), f.real(concat(f.b, {f.trits(0, 32, 5), f.trits(32, 16, 5), f.trits(48, 4, 4)}, 1), 1));
}

/// `value_of` each of the 256 bytes.
template <class Function>
std::vector<double> table_of(Function value_of) {
  std::vector<double> table;
  for (int byte = 0; byte < 256; ++byte) table.push_back(value_of(byte));
  return table;
}

Value mxfp4(const Fields& f) {
  const auto halved_scales = table_of([](int exponent) { return std::ldexp(1, exponent - 128); });
  return mul(f.b, f.looked_up(halved_scales, f.bytes(0, 1)), f.doubled_fp4(f.bits(1, 16, 4, 16)));
}

/// Its scales are f8e4m3 with no sign, and NaN counts as 0.
Value nvfp4(const Fields& f) {
  const auto halved_scales = table_of([](int byte) {
    const int exponent = byte >> 3 & 15;
    return byte == 127 ? 0 : std::ldexp(byte % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 11);
  });
  return mul(f.b, f.each(f.looked_up(halved_scales, f.bytes(0, 4)), 16), f.doubled_fp4(f.bits(4, 32, 4, 8)));
}

struct Format {
  Int weights;
  Int bytes;
  Value (*decode)(const Fields&);
};

const std::map<Text, Format>& formats() {
  using F = const Fields&;
  static const std::map<Text, Format> all{
      {"iq4_nl", {32, 18, [](F f) { return mul(f.b, f.half(0), f.nonlinear(f.bits(2, 16, 4, 16))); }}},
      {"iq4_xs", {256, 136, iq4_xs}},
      {"mxfp4", {32, 17, mxfp4}},
      {"nvfp4", {64, 36, nvfp4}},
      {"q1_0", {128, 18, [](F f) { return mul(f.b, f.half(0), f.real(mul(f.b, f.bits(2, 16, 1, 1), 2), 1)); }}},
      {"q2_0", {64, 18, [](F f) { return mul(f.b, f.half(0), f.real(f.bits(2, 16, 2, 1), 1)); }}},
      {"q2_k", {256, 84, q2_k}},
      {"q3_k", {256, 110, q3_k}},
      {"q4_0", {32, 18, [](F f) { return mul(f.b, f.half(0), f.real(f.bits(2, 16, 4, 16), 8)); }}},
      {"q4_1", {32, 20, [](F f) { return add(f.b, mul(f.b, f.half(0), f.real(f.bits(4, 16, 4, 16))), f.half(2)); }}},
      {"q4_k", {256, 144, [](F f) { return with_six_bit_scales(f, f.bits(16, 128, 4, 32)); }}},
      {"q5_0", {32, 22, [](F f) { return mul(f.b, f.half(0), f.real(f.five_bits(2), 16)); }}},
      {"q5_1", {32, 24, [](F f) { return add(f.b, mul(f.b, f.half(0), f.real(f.five_bits(4))), f.half(2)); }}},
      {"q5_k",
       {256, 176,
        [](F f) { return with_six_bit_scales(f, f.above(f.bits(48, 128, 4, 32), f.bits(16, 32, 1, 32), 4)); }}},
      {"q6_k", {256, 210, q6_k}},
      {"q8_0", {32, 34, [](F f) { return mul(f.b, f.half(0), f.signed_bytes(2, 32)); }}},
      {"q8_1", {32, 36, [](F f) { return mul(f.b, f.half(0), f.signed_bytes(4, 32)); }}},
      {"q8_k", {256, 292, [](F f) { return mul(f.b, f.single(0), f.signed_bytes(4, 256)); }}},
      {"tq1_0", {256, 54, tq1_0}},
      {"tq2_0", {256, 66, [](F f) { return mul(f.b, f.half(64), f.real(f.bits(0, 64, 2, 32), 1)); }}},
  };
  return all;
}

Item dequantize_packed(Call& call) {
  Builder& b = call.b;
  constexpr Text prefix = "gguf:";
  const Text given = call.text("format");
  const Text name = given.starts_with(prefix) ? given.substr(prefix.size()) : "";
  if (!formats().contains(name)) {
    std::vector<Text> known;
    for (const auto& entry : formats()) known.push_back(entry.first);
    fail("the format '{}' is not supported. Those that are, after '{}': {}", given, prefix, fmt::join(known, ", "));
  }
  const Format& format = formats().at(name);
  const Ints sizes = call.integers("shape");
  Int count = 1;
  for (const Int size : sizes) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > Int{1} << 48) fail("{} is no shape", sizes);
  }
  if (sizes.empty() || sizes.back() % format.weights != 0)
    fail("the shape {} must end in a multiple of {}, which a block holds", sizes, format.weights);
  const Value x = input_of_rank(call, 0, 1);
  if (x->dtype() != DType::u8) fail("input 0 must be u8, not {}", name_of(x->dtype()));
  const Int blocks = count / format.weights;
  b.unify(x->extent(0), blocks * format.bytes, "the input must have the bytes of all the blocks");
  const bool stays_packed =
      x->is(op::constant) && count > 0 && std::ranges::count(gguf_formats(), name, &BlockFormat::name) > 0;
  const Value weights = stays_packed ? decode(b, x->get<Tensor>("value"), block_format_named(std::string(name)),
                                              count / sizes.back(), sizes.back(), false)
                                     : format.decode({b, reshape(b, x, {blocks, format.bytes})});
  return cast(b, reshape(b, weights, Shape(sizes.begin(), sizes.end())),
              type_attribute(call, "output_dtype", DType::f32));
}

}  // namespace

OpRows gguf_ops() { return {{"DequantizePacked", dequantize_packed}}; }

}  // namespace ferrule::onnx
