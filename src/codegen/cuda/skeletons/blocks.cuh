// Reads block-quantized weights, in the layout of `BlockLayout`.
//
// A format `F` has: size, group, low_bits, high_bits, zero, has_min, has_table, table(); Scale; and the layout's width,
// slab_bytes, high_plane, sub_scales, sub_mins, scales, mins and record_bytes.
#pragma once

#include "tiles.cuh"

// 32 weights of one column.
template <class F>
struct Slab {
  static constexpr int groups = F::group < 32 ? 2 : 1;
  Pack<u32, F::low_bits> low;
  Pack<u32, F::high_bits ? F::high_bits : 1> high;
  typename F::Scale block_scale, block_min;
  i8 sub_scale[groups], sub_min[groups];

  // Each slab may be followed by `Padding` bytes.
  template <int Padding = 0>
  DEVICE void load(const u8* panel, int column, u32 number) {
    const u8* record = panel + number / (F::size / 32) * F::record_bytes + number * Padding;
    const int slab = number % (F::size / 32);
    low = load_pack<F::low_bits>(reinterpret_cast<const u32*>(record + slab * F::slab_bytes) + column * F::low_bits);
    if constexpr (F::high_bits > 0) {
      high = load_pack<F::high_bits>(reinterpret_cast<const u32*>(record + slab * F::slab_bytes + F::high_plane) +
                                     column * F::high_bits);
    }
    record += (F::size / 32 - slab) * Padding;
    block_scale = reinterpret_cast<const typename F::Scale*>(record + F::scales)[column];
    if constexpr (F::has_min) block_min = reinterpret_cast<const typename F::Scale*>(record + F::mins)[column];
    UNROLLED for (int i = 0; i < groups; ++i) {
      const int at = (slab * groups + i) * F::width + column;
      sub_scale[i] = F::group < F::size ? record[F::sub_scales + at] : 1;
      sub_min[i] = F::group < F::size && F::has_min ? record[F::sub_mins + at] : 1;
    }
  }

  template <int Bits>
  static DEVICE u32 field(const Pack<u32, Bits>& words, int quad) {
    return words.at[quad % Bits] >> quad / Bits * Bits & ((1 << Bits) - 1) * 0x01010101u;
  }

  // Four codes, a byte each.
  DEVICE u32 quad(int number) const {
    u32 codes = field(low, number);
    if constexpr (F::high_bits > 0) codes |= field(high, number) << F::low_bits;
    if constexpr (F::has_table) {
      // A permutation picks among eight bytes, by nibbles. The fourth bit then picks between two of those.
      const u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x20);
      const u32 first = __byte_perm(F::table(0), F::table(1), nibbles & 0x7777);
      const u32 second = __byte_perm(F::table(2), F::table(3), nibbles & 0x7777);
      codes = __byte_perm(first, second, 0x3210 | (nibbles & 0x8888) >> 1);
    }
    return codes;
  }

  DEVICE f32 scale(int group) const { return widen(block_scale) * sub_scale[group]; }
  // The weight whose code is 0.
  DEVICE f32 base(int group) const { return F::has_min ? -widen(block_min) * sub_min[group] : -F::zero * scale(group); }
  DEVICE f32 weight(int k) const {
    return fmaf(f32(quad(k / 4) >> k % 4 * 8 & 255), scale(k * groups / 32), base(k * groups / 32));
  }

  // The weights of a quad, in a 16-bit type. Converting an integer is slow, so each code is put into the mantissa of a
  // power of two, which the base takes off again. What that rounds away, the 16 bits would not have held.
  template <class Half>
  DEVICE uint2 halves(Half type, int number) const {
    constexpr bool fills_byte = F::has_table || F::low_bits == 8;
    constexpr f32 power = fills_byte ? 32768 : 128;
    const int group = number * groups / 8;
    const f32 lowered = fmaf(-power, scale(group), base(group));
    const u32 codes = quad(number);
    f32 weights[4];
    UNROLLED for (int i = 0; i < 4; ++i) {
      const u32 raised = __byte_perm(codes, __float_as_uint(power), fills_byte ? 0x7404 | i << 4 : 0x7044 | i << 8);
      weights[i] = fmaf(__uint_as_float(raised), scale(group), lowered);
    }
    return {pack_pair(type, weights[0], weights[1]), pack_pair(type, weights[2], weights[3])};
  }
};
