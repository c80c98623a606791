// How each of GGUF's blocks is taken apart.
#include <cstring>

#include "base/block_format.hpp"
#include "base/code_books.hpp"

namespace ferrule {
namespace {

using Byte = std::uint8_t;
using Table = std::array<Byte, table_size>;

std::uint32_t half_at(const Byte* bytes) { return bytes[0] | bytes[1] << 8; }
std::uint32_t word_at(const Byte* bytes) { return half_at(bytes) | half_at(bytes + 2) << 16; }
/// Some formats add what the formula subtracts.
std::uint32_t negated(std::uint32_t half) { return half ^ 0x8000; }
/// As f32, since a part of an f16 need not be one.
std::uint32_t divided(std::uint32_t half, int divisor) {
  return std::bit_cast<std::uint32_t>(static_cast<float>(load_element(DType::f16, &half, 0).real / divisor));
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

void iq4_xs(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = half_at(bytes);
  std::array<Byte, 8> scales{};
  add_fields<4, 1>(bytes + 4, 8, 0, scales.data());
  add_fields<2, 1>(bytes + 2, 8, 4, scales.data());
  for (int i = 0; i < 8; ++i) block.sub_scales[i] = static_cast<std::int8_t>(scales[i] - 32);
  add_fields<4, 16>(bytes + 8, 256, 0, block.codes.data());
}

// IQ2 and IQ3. An entry of a code book has the magnitudes of some weights, and a sign becomes the top bit of a code.

template <int Bits, int Count>
void put_entry(std::uint32_t entry, std::uint32_t signs, Byte* codes) {
  for (int i = 0; i < Count; ++i) codes[i] = (entry >> i * Bits & ((1 << Bits) - 1)) | (signs >> i & 1) << Bits;
}

/// Seven signs, and an eighth that makes the number of minuses even.
std::uint32_t even_signs(std::uint32_t bits) { return (bits & 127) | (std::popcount(bits & 127) & 1) << 7; }
std::int8_t odd_number(std::uint32_t which) { return static_cast<std::int8_t>(2 * which + 1); }

void odd_sub_scales(const Byte* nibbles, int count, Block& block) {
  for (int i = 0; i < count; ++i) block.sub_scales[i] = odd_number(nibbles[i / 2] >> i % 2 * 4 & 15);
}

void iq2_xxs(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = divided(half_at(bytes), 8);
  for (int i = 0; i < 32; ++i) {
    const Byte* slab = bytes + 2 + i / 4 * 8;
    const std::uint32_t signs_and_scale = word_at(slab + 4);
    put_entry<2, 8>(code_books::iq2_xxs[slab[i % 4]], even_signs(signs_and_scale >> i % 4 * 7), &block.codes[8 * i]);
    block.sub_scales[i / 4] = odd_number(signs_and_scale >> 28);
  }
}

void iq2_xs(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = divided(half_at(bytes), 8);
  for (int i = 0; i < 32; ++i) {
    const std::uint32_t both = half_at(bytes + 2 + 2 * i);
    put_entry<2, 8>(code_books::iq2_xs[both & 511], even_signs(both >> 9), &block.codes[8 * i]);
  }
  odd_sub_scales(bytes + 66, 16, block);
}

void iq2_s(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = divided(half_at(bytes), 8);
  for (int i = 0; i < 32; ++i) {
    const int entry = bytes[2 + i] | (bytes[66 + i / 4] >> i % 4 * 2 & 3) << 8;
    put_entry<2, 8>(code_books::iq2_s[entry], bytes[34 + i], &block.codes[8 * i]);
  }
  odd_sub_scales(bytes + 74, 16, block);
}

void iq3_xxs(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = divided(half_at(bytes), 4);
  for (int i = 0; i < 64; ++i) {
    const std::uint32_t signs_and_scale = word_at(bytes + 66 + i / 8 * 4);
    const std::uint32_t signs = even_signs(signs_and_scale >> i % 8 / 2 * 7) >> i % 2 * 4;
    put_entry<3, 4>(code_books::iq3_xxs[bytes[2 + i]], signs, &block.codes[4 * i]);
    block.sub_scales[i / 8] = odd_number(signs_and_scale >> 28);
  }
}

void iq3_s(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = half_at(bytes);
  for (int i = 0; i < 64; ++i) {
    const int entry = bytes[2 + i] | (bytes[66 + i / 8] >> i % 8 & 1) << 8;
    put_entry<3, 4>(code_books::iq3_s[entry], bytes[74 + i / 2] >> i % 2 * 4, &block.codes[4 * i]);
  }
  odd_sub_scales(bytes + 106, 8, block);
}

// IQ1. A weight is -1, 0 or 1, and an eighth more or less.

/// One sign serves a whole slab, so it can go to the sub-scale: t - 1/8 is -(-t + 1/8).
void iq1_s(const BlockFormat&, const Byte* bytes, Block& block) {
  constexpr std::uint32_t all_twos = 0xaaaa;
  block.scale = divided(half_at(bytes), 8);
  for (int i = 0; i < 32; ++i) {
    const std::uint32_t shared = half_at(bytes + 34 + i / 4 * 2);
    const std::uint32_t entry = code_books::iq1[bytes[2 + i] | (shared >> i % 4 * 3 & 7) << 8];
    const bool is_lowered = shared >> 15 != 0;
    put_entry<2, 8>(is_lowered ? all_twos - entry : entry, 0, &block.codes[8 * i]);
    block.sub_scales[i / 4] = static_cast<std::int8_t>(odd_number(shared >> 12 & 7) * (is_lowered ? -1 : 1));
  }
}

void iq1_m(const BlockFormat&, const Byte* bytes, Block& block) {
  std::uint32_t scale = 0;
  for (int i = 0; i < 16; ++i) {
    const std::uint32_t scales = half_at(bytes + 48 + i / 4 * 2);
    block.sub_scales[i] = odd_number(scales >> i % 4 * 3 & 7);
    scale |= scales >> 12 << i / 4 * 4;
  }
  block.scale = divided(scale, 8);
  for (int i = 0; i < 32; ++i) {
    const int high = bytes[32 + i / 2] >> i % 2 * 4;
    put_entry<2, 8>(code_books::iq1[bytes[i] | (high & 7) << 8], (high & 8) != 0 ? 255 : 0, &block.codes[8 * i]);
  }
}

void tq2_0(const BlockFormat&, const Byte* bytes, Block& block) {
  add_fields<2, 32>(bytes, 256, 0, block.codes.data());
  block.scale = half_at(bytes + 64);
}

/// A byte is a fraction of 256, whose digits in base 3 come out as it is tripled.
void tq1_0(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = half_at(bytes + 52);
  Byte* code = block.codes.data();
  for (const auto& [run, digits] : {std::pair(32, 5), {16, 5}, {4, 4}}) {
    for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3) {
      for (int i = 0; i < run; ++i) *code++ = (bytes[i] * power & 255) * 3 >> 8;
    }
    bytes += run;
  }
}

/// Q1_0 and Q2_0.
template <int Bits>
void consecutive(const BlockFormat& format, const Byte* bytes, Block& block) {
  block.scale = half_at(bytes);
  add_fields<Bits, 1>(bytes + 2, format.size, 0, block.codes.data());
}

/// The scale is 2^(byte - 128), as bf16, in which the two least are subnormal.
void mxfp4(const BlockFormat&, const Byte* bytes, Block& block) {
  block.scale = bytes[0] < 2 ? 0x20 << bytes[0] : (bytes[0] - 1) << 7;
  add_fields<4, 16>(bytes + 1, 32, 0, block.codes.data());
}

/// A sub-scale has no sign, and NaN counts as 0.
void nvfp4(const BlockFormat&, const Byte* bytes, Block& block) {
  constexpr std::uint32_t one_half = 0x3800;
  block.scale = one_half;
  for (int i = 0; i < 4; ++i) block.sub_scales[i] = static_cast<std::int8_t>(bytes[i] == 127 ? 0 : bytes[i] & 127);
  add_fields<4, 8>(bytes + 4, 64, 0, block.codes.data());
}

/// Entries are unsigned, so each value is raised by the format's zero.
constexpr Table raised(std::initializer_list<int> values, int zero) {
  Table table{};
  std::ranges::transform(values, table.begin(), [&](int value) { return static_cast<Byte>(value + zero); });
  return table;
}

constexpr Table iq4_values = raised({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 128);
constexpr Table iq3_s_values = raised({1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}, 15);
constexpr Table iq3_xxs_values = raised({4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}, 62);
constexpr Table iq2_values = raised({8, 25, 43, 0, -8, -25, -43}, 43);
constexpr Table iq1_values = raised({-7, 1, 9, 0, -9, -1, 7}, 9);
constexpr Table sign_values = raised({-1, 1}, 1);
// Twice those of f4e2m1.
constexpr Table fp4_values = raised({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 12);

}  // namespace

std::span<const BlockFormat> gguf_formats() {
  using enum DType;
  // Name, weights, bytes, bits, zero, group, whether it has mins.
  static const std::array<BlockFormat, 25> formats{{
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
      {"iq4_nl", 32, 18, 4, 128, 32, false, nibbles, f16, iq4_values.data()},
      {"iq4_xs", 256, 136, 4, 128, 32, false, iq4_xs, f16, iq4_values.data()},
      {"iq3_s", 256, 110, 4, 15, 32, false, iq3_s, f16, iq3_s_values.data()},
      {"iq3_xxs", 256, 98, 4, 62, 32, false, iq3_xxs, f32, iq3_xxs_values.data()},
      {"iq2_s", 256, 82, 3, 43, 16, false, iq2_s, f32, iq2_values.data()},
      {"iq2_xs", 256, 74, 3, 43, 16, false, iq2_xs, f32, iq2_values.data()},
      {"iq2_xxs", 256, 66, 3, 43, 32, false, iq2_xxs, f32, iq2_values.data()},
      {"iq1_m", 256, 56, 3, 9, 16, false, iq1_m, f32, iq1_values.data()},
      {"iq1_s", 256, 50, 2, 9, 32, false, iq1_s, f32, iq1_values.data()},
      {"tq2_0", 256, 66, 2, 1, 256, false, tq2_0},
      {"tq1_0", 256, 54, 2, 1, 256, false, tq1_0},
      {"q2_0", 64, 18, 2, 1, 64, false, consecutive<2>},
      {"q1_0", 128, 18, 1, 1, 128, false, consecutive<1>, f16, sign_values.data()},
      {"mxfp4", 32, 17, 4, 12, 32, false, mxfp4, bf16, fp4_values.data()},
      {"nvfp4", 64, 36, 4, 12, 16, false, nvfp4, f16, fp4_values.data(), false, true},
  }};
  return formats;
}

}  // namespace ferrule
