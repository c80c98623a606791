// Block quantization. Every format is a case of one formula, which is all that the back ends know:
//
//   weight = scale * sub_scale * (code - zero) - min * sub_min
//
// A block shares its scale and min, and each group within it has a signed byte for each of the other two.
// A format whose codes point into a book of vectors gets a code for each weight when it is taken apart. That is exact.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <span>
#include <string>

#include "base/number.hpp"

namespace ferrule {

/// Kernels take this many weights at a time, as eight quads of four bytes.
constexpr int slab_size = 32;
constexpr int max_block_size = 256;
constexpr int table_size = 16;

/// One block, taken apart. The scale and the min keep their bits.
struct Block {
  std::array<std::uint8_t, max_block_size> codes;
  std::array<std::int8_t, 16> sub_scales;
  std::array<std::int8_t, 16> sub_mins;
  std::uint32_t scale;
  std::uint32_t min;
};

struct BlockFormat {
  std::string name;
  int size;
  int file_bytes;
  int bits;
  int zero;
  int group;  ///< The same as `size` where there are no sub-scales.
  bool has_min;
  void (*unpack)(const BlockFormat& format, const std::uint8_t* bytes, Block& block);
  DType scale_type = DType::f16;
  /// If there is one, its entries take the place of the codes.
  const std::uint8_t* table = nullptr;
  /// These bytes are then f8e4m3, and not integers.
  bool has_float_codes = false;
  bool has_float_sub_scales = false;

  int groups() const { return size / group; }
  bool has_sub_scales() const { return group < size; }
  /// Codes are split in two planes, so that each one's fields divide a byte.
  int low_bits() const { return static_cast<int>(std::bit_floor(static_cast<unsigned>(bits))); }
  int high_bits() const { return bits - low_bits(); }
  int largest_code() const { return table ? *std::max_element(table, table + table_size) : (1 << bits) - 1; }
};

/// In the order of `PackedBlocks::Format`.
std::span<const BlockFormat> gguf_formats();
/// A block is its codes from the lowest bits on, an f32 scale, and then an f32 min unless zero is the middle code.
BlockFormat plain_format(int bits, int size, bool has_min);
/// The same, with f8e4m3 for codes.
BlockFormat float8_format(int size);
/// Throws `ModelError` if there is none.
BlockFormat block_format_named(const std::string& name);

/// Each run of bytes holds consecutive values in its lowest field, then the next ones in the field above. They are
/// added to `codes` from bit `shift` on.
template <int Bits, int Run>
void add_fields(const std::uint8_t* __restrict bytes, int count, int shift, std::uint8_t* __restrict codes) {
  for (int first = 0; first < count; first += Run * 8 / Bits, bytes += Run) {
    for (int field = 0; field < 8 / Bits; ++field) {
      for (int i = 0; i < Run; ++i)
        codes[first + field * Run + i] |= (bytes[i] >> field * Bits & ((1 << Bits) - 1)) << shift;
    }
  }
}

/// How kernels read a matrix of blocks. A panel has some neighbouring columns, and is a record for each block along the
/// depth: the slabs of codes, then the sub-scales, sub-mins, scales and mins, each with its columns side by side.
///
/// A plane of `n` bits has `n` words for each slab and column. Quad `q` is field `q / n` of the bytes of word `q % n`.
struct BlockLayout {
  BlockFormat format;
  int width;
  /// Whether a column's words in a plane are adjacent, for a thread to load. Otherwise a word's columns are, for lanes.
  bool keeps_words_together;

  // Offsets in a record, in bytes.
  int slab_bytes() const { return format.bits * width * 4; }
  int high_plane() const { return format.low_bits() * width * 4; }
  int word_stride() const { return keeps_words_together ? 4 : width * 4; }
  int column_stride(int plane_bits) const { return keeps_words_together ? plane_bits * 4 : 4; }
  int sub_scales() const { return format.size / slab_size * slab_bytes(); }
  int sub_mins() const { return sub_scales() + (format.has_sub_scales() ? format.groups() * width : 0); }
  int scales() const { return sub_mins() + (format.has_min ? sub_mins() - sub_scales() : 0); }
  int mins() const { return scales() + static_cast<int>(size_of(format.scale_type)) * width; }
  int record_bytes() const { return mins() + (format.has_min ? mins() - scales() : 0); }
  Int panel_bytes(Int depth) const { return depth / format.size * record_bytes(); }

  /// Puts one block, as its file holds it, into its column of a record.
  void write(const std::uint8_t* bytes, int column, std::uint8_t* record) const;
  void write(const Block& block, int column, std::uint8_t* record) const;
};

}  // namespace ferrule
