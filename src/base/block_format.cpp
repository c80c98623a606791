#include "base/block_format.hpp"

#include <algorithm>
#include <cstring>

#include "base/check.hpp"

namespace ferrule {
namespace {

using Byte = std::uint8_t;

std::uint32_t half_at(const Byte* bytes) { return bytes[0] | bytes[1] << 8; }
/// Some formats add what the formula subtracts.
std::uint32_t negated(std::uint32_t half) { return half ^ 0x8000; }

/// GGUF's usual packing: each run of bytes holds consecutive values in its lowest field, then the next ones in the
/// field above. They are added to `codes` from bit `shift` on.
template <int Bits, int Run>
void add_fields(const Byte* __restrict bytes, int count, int shift, Byte* __restrict codes) {
  for (int first = 0; first < count; first += Run * 8 / Bits, bytes += Run) {
    for (int field = 0; field < 8 / Bits; ++field) {
      for (int i = 0; i < Run; ++i)
        codes[first + field * Run + i] |= (bytes[i] >> field * Bits & ((1 << Bits) - 1)) << shift;
    }
  }
}

void q8_0(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = half_at(bytes);
  for (int i = 0; i < 32; ++i) block.codes[i] = bytes[2 + i] ^ 128;
}

/// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: the scale, perhaps a min, perhaps the fifth bits, and the nibbles.
void nibbles(const BlockFormat& format, const Byte* bytes, Block& block) {
  block.scale = half_at(bytes);
  block.min = negated(half_at(bytes + 2));
  add_fields<4, 16>(bytes + format.file_bytes - 16, 32, 0, block.codes.data());
  if (format.bits == 5) add_fields<1, 1>(bytes + format.file_bytes - 20, 32, 4, block.codes.data());
}

void q2_k(const BlockFormat&, const Byte* bytes, Block& block) {
  for (int i = 0; i < 16; ++i) {
    block.sub_scales[i] = static_cast<std::int8_t>(bytes[i] & 15);
    block.sub_mins[i] = static_cast<std::int8_t>(bytes[i] >> 4);
  }
  add_fields<2, 32>(bytes + 16, 256, 0, block.codes.data());
  block.scale = half_at(bytes + 80);
  block.min = half_at(bytes + 82);
}

void q3_k(const BlockFormat&, const Byte* bytes, Block& block) {
  add_fields<1, 32>(bytes, 256, 2, block.codes.data());
  add_fields<2, 32>(bytes + 32, 256, 0, block.codes.data());
  std::array<Byte, 16> scales{};
  add_fields<4, 8>(bytes + 96, 16, 0, scales.data());
  add_fields<2, 4>(bytes + 104, 16, 4, scales.data());
  for (int i = 0; i < 16; ++i) block.sub_scales[i] = static_cast<std::int8_t>(scales[i] - 32);
  block.scale = half_at(bytes + 108);
}

/// Q4_K and Q5_K. Sub-scales and sub-mins have 6 bits: the last four of each keep their top two above the first four.
void q4_k(const BlockFormat& format, const Byte* bytes, Block& block) {
  block.scale = half_at(bytes);
  block.min = half_at(bytes + 2);
  for (int i = 0; i < 4; ++i) {
    const Byte scale = bytes[4 + i];
    const Byte min = bytes[8 + i];
    const Byte rest = bytes[12 + i];
    block.sub_scales[i] = static_cast<std::int8_t>(scale & 63);
    block.sub_mins[i] = static_cast<std::int8_t>(min & 63);
    block.sub_scales[4 + i] = static_cast<std::int8_t>((rest & 15) | scale >> 6 << 4);
    block.sub_mins[4 + i] = static_cast<std::int8_t>(rest >> 4 | min >> 6 << 4);
  }
  add_fields<4, 32>(bytes + format.file_bytes - 128, 256, 0, block.codes.data());
  if (format.bits == 5) add_fields<1, 32>(bytes + 16, 256, 4, block.codes.data());
}

void q6_k(const BlockFormat&, const Byte* bytes, Block& block) {
  add_fields<4, 64>(bytes, 256, 0, block.codes.data());
  add_fields<2, 32>(bytes + 128, 256, 4, block.codes.data());
  std::memcpy(block.sub_scales.data(), bytes + 192, 16);
  block.scale = half_at(bytes + 208);
}

void plain(const BlockFormat& format, const Byte* bytes, Block& block) {
  (format.bits == 8   ? add_fields<8, 1>
   : format.bits == 4 ? add_fields<4, 1>
                      : add_fields<2, 1>)(bytes, format.size, 0, block.codes.data());
  bytes += format.size * format.bits / 8;
  std::memcpy(&block.scale, bytes, 4);
  if (format.has_min) std::memcpy(&block.min, bytes + 4, 4);
}

/// IQ4_NL's values, plus 128.
constexpr std::array<Byte, 16> nonlinear_values{1,   24,  45,  63,  79,  93,  106, 118,
                                                129, 141, 153, 166, 181, 197, 217, 241};

template <int Bits>
void write_plane(const Byte* codes, int shift, Byte* first_word, int word_stride) {
  std::array<std::uint32_t, 8> quads;
  std::memcpy(quads.data(), codes, slab_size);
  std::array<std::uint32_t, Bits> words{};
  for (int quad = 0; quad < 8; ++quad)
    words[quad % Bits] |= (quads[quad] >> shift & ((1 << Bits) - 1) * 0x01010101U) << quad / Bits * Bits;
  for (int word = 0; word < Bits; ++word) std::memcpy(first_word + word * word_stride, &words[word], 4);
}

}  // namespace

std::span<const BlockFormat> gguf_formats() {
  // Name, weights, bytes, bits, zero, group, whether it has mins.
  static const std::array<BlockFormat, 11> formats{{
      {"q8_0", 32, 34, 8, 128, 32, false, q8_0},
      {"q4_0", 32, 18, 4, 8, 32, false, nibbles},
      {"q4_1", 32, 20, 4, 0, 32, true, nibbles},
      {"q5_0", 32, 22, 5, 16, 32, false, nibbles},
      {"q5_1", 32, 24, 5, 0, 32, true, nibbles},
      {"q2_k", 256, 84, 2, 0, 16, true, q2_k},
      {"q3_k", 256, 110, 3, 4, 16, false, q3_k},
      {"q4_k", 256, 144, 4, 0, 32, true, q4_k},
      {"q5_k", 256, 176, 5, 0, 32, true, q4_k},
      {"q6_k", 256, 210, 6, 32, 16, false, q6_k},
      {"iq4_nl", 32, 18, 4, 128, 32, false, nibbles, DType::f16, nonlinear_values.data()},
  }};
  return formats;
}

BlockFormat plain_format(int bits, int size, bool has_min) {
  return {fmt::format("u{}x{}{}", bits, size, has_min ? "_min" : ""),
          size,
          size * bits / 8 + (has_min ? 8 : 4),
          bits,
          has_min ? 0 : 1 << (bits - 1),
          size,
          has_min,
          plain,
          DType::f32};
}

BlockFormat block_format_named(const std::string& name) {
  const std::span known = gguf_formats();
  if (const auto found = std::ranges::find(known, name, &BlockFormat::name); found != known.end()) return *found;
  for (const int bits : {2, 4, 8}) {
    for (int size = slab_size; size <= max_block_size; size *= 2) {
      if (BlockFormat format = plain_format(bits, size, name.ends_with("_min")); format.name == name) return format;
    }
  }
  fail("there is no block format '{}'", name);
}

void BlockLayout::write(const Byte* bytes, int column, Byte* record) const {
  Block block;
  std::fill_n(block.codes.begin(), format.size, 0);
  format.unpack(format, bytes, block);
  const int low = format.low_bits();
  const int high = format.high_bits();
  for (int slab = 0; slab < format.size / slab_size; ++slab) {
    const Byte* codes = block.codes.data() + slab * slab_size;
    Byte* planes = record + slab * slab_bytes();
    (low == 8   ? write_plane<8>
     : low == 4 ? write_plane<4>
                : write_plane<2>)(codes, 0, planes + column * column_stride(low), word_stride());
    if (high > 0)
      (high == 2 ? write_plane<2> : write_plane<1>)(codes, low, planes + high_plane() + column * column_stride(high),
                                                    word_stride());
  }
  for (int group = 0; group < format.groups() && format.has_sub_scales(); ++group) {
    record[sub_scales() + group * width + column] = block.sub_scales[group];
    if (format.has_min) record[sub_mins() + group * width + column] = block.sub_mins[group];
  }
  const std::size_t scale_bytes = size_of(format.scale_type);
  std::memcpy(record + scales() + column * scale_bytes, &block.scale, scale_bytes);
  if (format.has_min) std::memcpy(record + mins() + column * scale_bytes, &block.min, scale_bytes);
}

}  // namespace ferrule
