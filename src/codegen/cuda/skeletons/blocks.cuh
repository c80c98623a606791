// Reads block-quantized weights, in the layout of `BlockLayout`.
//
// A format `F` has: size, group, low_bits, high_bits, zero, has_min, has_table, table(), has_float_codes,
// has_float_sub_scales, has_wide_scale; Scale; and the layout's width, slab_bytes, high_plane, sub_scales, sub_mins,
// scales, mins and record_bytes.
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

  // Offsets in a panel.
  struct Place {
    u32 low, high, scale, sub_scale;
  };

  // Each slab may be followed by `Padding` bytes.
  template <int Padding = 0>
  static DEVICE Place place_of(int column, u32 number) {
    constexpr int slabs = F::size / 32;
    const u32 record = number / slabs * (F::record_bytes + slabs * Padding), slab = number % slabs;
    const u32 codes = record + slab * (F::slab_bytes + Padding), rest = record + slabs * Padding;
    return {codes + column * 4 * F::low_bits, codes + column * 4 * F::high_bits,
            rest + column * u32(sizeof(typename F::Scale)), rest + slab * groups * F::width + column};
  }

  DEVICE void load(const u8* panel, const Place& place) {
    low = load_pack<F::low_bits>(reinterpret_cast<const u32*>(panel + place.low));
    if constexpr (F::high_bits > 0)
      high = load_pack<F::high_bits>(reinterpret_cast<const u32*>(panel + place.high + F::high_plane));
    block_scale = *reinterpret_cast<const typename F::Scale*>(panel + place.scale + F::scales);
    if constexpr (F::has_min) block_min = *reinterpret_cast<const typename F::Scale*>(panel + place.scale + F::mins);
    UNROLLED for (int i = 0; i < groups; ++i) {
      const u8* own = panel + place.sub_scale + i * F::width;
      sub_scale[i] = F::group < F::size ? own[F::sub_scales] : 1;
      sub_min[i] = F::group < F::size && F::has_min ? own[F::sub_mins] : 1;
    }
  }
  DEVICE void load(const u8* panel, int column, u32 number) { load(panel, place_of(column, number)); }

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
      if constexpr (F::low_bits < 4) return first;
      const u32 second = __byte_perm(F::table(2), F::table(3), nibbles & 0x7777);
      codes = __byte_perm(first, second, 0x3210 | (nibbles & 0x8888) >> 1);
    }
    return codes;
  }

  DEVICE f32 scale(int group) const {
    return widen(block_scale) * (F::has_float_sub_scales ? widen_float8(sub_scale[group]) : sub_scale[group]);
  }
  // The weight whose code is 0.
  DEVICE f32 base(int group) const { return F::has_min ? -widen(block_min) * sub_min[group] : -F::zero * scale(group); }
  DEVICE f32 weight(int k) const {
    const u32 code = quad(k / 4) >> k % 4 * 8 & 255;
    return fmaf(F::has_float_codes ? widen_float8(code) : f32(code), scale(k * groups / 32), base(k * groups / 32));
  }

  // The weights of a quad, in a 16-bit type. Converting an integer is slow, so each code becomes a mantissa as it is.
  template <class Half>
  DEVICE uint2 halves(Half type, int number) const {
    constexpr bool is_f16 = Half::mantissa_bits == 10;
    const int group = number * groups / 8;
    const u32 codes = quad(number);
    const auto twice = [&](f32 x) { return pack_pair(type, x, x); };
    if constexpr (F::has_float_codes && is_f16) {
      const int k = 4 * number;
      return {pack_pair(type, weight(k), weight(k + 1)), pack_pair(type, weight(k + 2), weight(k + 3))};
    } else if constexpr (F::has_float_codes) {
      // Its bits are also those of a bf16 that is 2^120 times smaller.
      const auto pair = [&](u32 selector) {
        const u32 spread = __byte_perm(codes, 0, selector);
        const u32 exact = fma_pairs(type, (spread & 0x80008000) | (spread >> 4 & 0x07f007f0), twice(0x1p120f), 0);
        return fma_pairs(type, exact, twice(scale(group)), 0);
      };
      return {pair(0x1404), pair(0x3424)};
    } else if constexpr (is_f16 && F::has_wide_scale) {
      // Such a scale may be too small for f16. A code becomes 32768 + code, in f32.
      const f32 lowered = fmaf(-32768, scale(group), base(group));
      const auto at = [&](int i) {
        return fmaf(__uint_as_float(__byte_perm(codes, 0x47000000, 0x7404 | i << 4)), scale(group), lowered);
      };
      return {pack_pair(type, at(0), at(1)), pack_pair(type, at(2), at(3))};
    } else {
      // Two at a time. In f16 a code becomes 1024 + code, and in bf16 code / 2^133. Counting from the middle code is
      // exact, and leaves the least to the scale and the base, which are rounded.
      constexpr f32 middle = F::has_min ? 1 << (F::low_bits + F::high_bits - 1) : F::zero;
      constexpr f32 unit = is_f16 ? 1 : 1.0f / 64;
      const auto pair = [&](u32 selector) {
        const u32 centred = fma_pairs(type, __byte_perm(codes, is_f16 ? 0x64 : 0, selector),
                                      twice(is_f16 ? 1 : 0x1p127f), twice(is_f16 ? -1024 - middle : -middle * unit));
        return fma_pairs(type, centred, twice(scale(group) * (1 / unit)),
                         twice(F::has_min ? fmaf(middle, scale(group), base(group)) : 0));
      };
      return {pair(0x4140), pair(0x4342)};
    }
  }
};
