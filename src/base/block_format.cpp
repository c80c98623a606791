#include "base/block_format.hpp"

#include <algorithm>
#include <cstring>

#include "base/check.hpp"

namespace ferrule {
namespace {

using Byte = std::uint8_t;

void plain(const BlockFormat& format, const Byte* bytes, Block& block) {
  (format.bits == 8   ? add_fields<8, 1>
   : format.bits == 4 ? add_fields<4, 1>
                      : add_fields<2, 1>)(bytes, format.size, 0, block.codes.data());
  bytes += format.size * format.bits / 8;
  std::memcpy(&block.scale, bytes, 4);
  if (format.has_min) std::memcpy(&block.min, bytes + 4, 4);
}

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

BlockFormat float8_format(int size) {
  BlockFormat format = plain_format(8, size, false);
  format.name = fmt::format("f8x{}", size);
  format.zero = 0;
  format.has_float_codes = true;
  return format;
}

BlockFormat block_format_named(const std::string& name) {
  const std::span known = gguf_formats();
  if (const auto found = std::ranges::find(known, name, &BlockFormat::name); found != known.end()) return *found;
  for (const int bits : {2, 4, 8}) {
    for (int size = slab_size; size <= max_block_size; size *= 2) {
      if (BlockFormat format = plain_format(bits, size, name.ends_with("_min")); format.name == name) return format;
      if (name == fmt::format("f8x{}", size)) return float8_format(size);
    }
  }
  fail("there is no block format '{}'", name);
}

void BlockLayout::write(const Byte* bytes, int column, Byte* record) const {
  Block block;
  std::fill_n(block.codes.begin(), format.size, 0);
  format.unpack(format, bytes, block);
  write(block, column, record);
}

void BlockLayout::write(const Block& block, int column, Byte* record) const {
  constexpr std::array writers{write_plane<1>, write_plane<2>, write_plane<4>, write_plane<8>};
  const int low = format.low_bits();
  const int high = format.high_bits();
  for (int slab = 0; slab < format.size / slab_size; ++slab) {
    const Byte* codes = block.codes.data() + slab * slab_size;
    Byte* planes = record + slab * slab_bytes();
    writers[std::countr_zero<unsigned>(low)](codes, 0, planes + column * column_stride(low), word_stride());
    if (high == 0) continue;
    writers[std::countr_zero<unsigned>(high)](codes, low, planes + high_plane() + column * column_stride(high),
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
