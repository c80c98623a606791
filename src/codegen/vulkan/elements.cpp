#include "codegen/vulkan/elements.hpp"

#include "base/lists.hpp"

namespace ferrule::vulkan {
namespace {

constexpr std::uint32_t f32_sign = 0x80000000;
constexpr std::uint32_t f32_infinity = 0x7f800000;

// Only a device with matrix units is known to round to nearest even if told to. For others it is done in integers.
Value f16_bits(const Value& x) {
  if (x.shader->target.matrices) return pack_halves(x, x.shader->number(0, DType::f32), DType::f16);
  constexpr std::uint32_t first_too_large = 0x47800000;
  constexpr std::uint32_t least_normal = 0x38800000;
  constexpr std::uint32_t rebias = (127 - 15) << 23;
  constexpr int dropped = 13;
  const Value bits = bitcast(x, DType::u32);
  const Value size = bits & ~f32_sign;
  const Value normal = (size - rebias + ((1 << (dropped - 1)) - 1) + (size >> dropped & 1)) >> dropped;
  // The last place of 0.5 is that of a subnormal f16.
  const Value subnormal = bitcast(bitcast(size, DType::f32) + 0.5, DType::u32) & 0x7ff;
  const Value special = select(size > f32_infinity, x.shader->number(0x7e00, DType::u32), 0x7c00);
  return select(size >= first_too_large, special, select(size < least_normal, subnormal, normal)) |
         (bits >> 16 & 0x8000);
}

Value bf16_bits(const Value& x) {
  const Value bits = bitcast(x, DType::u32);
  return select((bits & ~f32_sign) > f32_infinity, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/// Of an element narrower than a word, with zeros above.
Value narrow_bits(const Value& x, DType dtype) {
  if (dtype == DType::f16) return f16_bits(x);
  if (dtype == DType::bf16) return bf16_bits(x);
  const Value word = convert(x, DType::u32);
  return is_signed_integer(x.type) ? word & ((1 << bytes_of(dtype, 8)) - 1) : word;
}

Value narrow_element(const Value& word, DType dtype, int place) {
  if (dtype == DType::f16) return unpack_halves(word)[place];
  if (dtype == DType::bf16) return bitcast(place == 0 ? word << 16 : word & 0xffff0000, DType::f32);
  const int bits = bytes_of(dtype, 8);
  if (register_type(dtype) == DType::i32) return convert(word, DType::i32) << (32 - bits * (place + 1)) >> (32 - bits);
  return convert(word >> bits * place & ((1 << bits) - 1), register_type(dtype));
}

}  // namespace

DType register_type(DType dtype) {
  if (is_storage_only(dtype)) return DType::u32;
  if (dtype == DType::boolean || size_of(dtype) >= 4) return dtype;
  if (is_half(dtype)) return DType::f32;
  return is_signed_integer(dtype) ? DType::i32 : DType::u32;
}

Value literal(Shader& shader, Number number, DType dtype) {
  if (is_storage_only(dtype)) number = {.integer = scalar_tensor(dtype, number).values<std::uint8_t>().front()};
  return shader.constant(number, register_type(dtype));
}

Value wrapped(const Value& x, DType dtype) {
  return is_integer(dtype) && size_of(dtype) < 4 ? narrow_element(convert(x, DType::u32), dtype, 0) : x;
}

Values unpack(const Values& words, DType dtype, int count) {
  const int bytes = bytes_of(dtype);
  Values elements;
  for (int i = 0; i < count; ++i) {
    const std::span rest = std::span(words).subspan(i * bytes / 4);
    elements.push_back(bytes >= 4 ? from_words(rest, dtype) : narrow_element(rest.front(), dtype, i % (4 / bytes)));
  }
  return elements;
}

Values pack(const Values& elements, DType dtype) {
  const int bytes = bytes_of(dtype);
  Values words;
  if (dtype == DType::f16 && elements.size() % 2 == 0 && elements.front().shader->target.matrices) {
    for (std::size_t i = 0; i < elements.size(); i += 2)
      words.push_back(pack_halves(convert(elements[i], DType::f32), convert(elements[i + 1], DType::f32), dtype));
    return words;
  }
  for (int offset = 0; const Value& given : elements) {
    const Value element = convert(given, register_type(dtype));
    if (bytes >= 4) {
      words = joined(std::move(words), to_words(element));
    } else if (offset % 4 == 0) {
      words.push_back(narrow_bits(element, dtype));
    } else {
      words.back() = words.back() | narrow_bits(element, dtype) << offset % 4 * 8;
    }
    offset += bytes;
  }
  return words;
}

// Its bits are those of an f16 that is 256 times smaller.
Value widen_float8(const Value& word) { return unpack_halves((word & 0x80) << 8 | (word & 0x7f) << 7)[0] * 256; }

}  // namespace ferrule::vulkan
