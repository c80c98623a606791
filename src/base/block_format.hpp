// Block quantization. Every format is a case of one formula, which is all that the back ends know:
//
//   weight = scale * sub_scale * (code - zero) - min * sub_min
//
// A block shares its scale and min, and each group within it has a signed byte for each of the other two.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>

#include "base/number.hpp"

namespace ferrule {

/// Kernels take this many weights at a time, as eight quads of four bytes.
constexpr int slab_size = 32;
constexpr int max_block_size = 256;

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
  /// If there is one, it has 16 entries, which take the place of the codes.
  const std::uint8_t* table = nullptr;

  int groups() const { return size / group; }
  bool has_sub_scales() const { return group < size; }
  /// Codes are split in two planes, so that each one's fields divide a byte.
  int low_bits() const { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
  int high_bits() const { return bits - low_bits(); }
};

/// In the order of `PackedBlocks::Format`.
std::span<const BlockFormat> gguf_formats();
/// A block is its codes from the lowest bits on, an f32 scale, and then an f32 min unless zero is the middle code.
BlockFormat plain_format(int bits, int size, bool has_min);
/// Throws `ModelError` if there is none.
BlockFormat block_format_named(const std::string& name);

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
};

}  // namespace ferrule
