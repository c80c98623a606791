// Products of up to 64 rows with quantized weights, which are bound by reading those. They run in `contract`.
//
// The weights stay packed in shared memory, 256 terms to a stage, and are decoded straight into the left operand of the
// tensor cores, as in Marlin. The rows are the right operand, so 8 of them waste nothing. A warp has 16 columns. Any
// order of the depth will do if both operands have it, so each lane of a quad takes a whole slab, with its scales.
#pragma once

#include "contract.cuh"

template <class P>
struct PackedStage {
  using F = typename P::Format;
  static constexpr int terms = 256;
  static constexpr int record_slabs = F::size / 32;
  // In global memory and in shared memory, where padding puts the slabs of a quad in different banks.
  static constexpr int source_bytes = terms / F::size * F::record_bytes;
  static constexpr int padded_bytes = source_bytes + terms / 32 * P::slab_padding;
  static constexpr int lhs_bytes = P::tile_rows * terms * 2;
  static constexpr int bytes = lhs_bytes + P::tile_columns / 8 * padded_bytes;

  // Eight lanes read the same piece of four slabs in two rows.
  static DEVICE u32 place_of(int row, int piece) { return row * terms * 2 + (piece ^ piece / 8 % 2 ^ row % 2 * 2) * 16; }

  static DEVICE void copy_lhs(const P& p, u32 to, const Tile& tile, int step) {
    const int term = step * terms + threadIdx.x % 32 * 8;
    UNROLLED for (int first = 0; first < P::tile_rows; first += P::threads / 32) {
      const int line = first + threadIdx.x / 32, row = tile.first_row + line;
      copy_async(to + place_of(line, threadIdx.x % 32), p.lhs(0, min(row, p.rows() - 1), min(term, p.depth() - 8)),
                 term < p.depth() && row < p.rows());
    }
  }

  static DEVICE const u8* my_panel(const P& p, const Tile& tile, int which) {
    return panel_of(p, min(tile.first_column + int(threadIdx.x / 32 * 16) + 8 * which, p.columns() - 1));
  }

  // Zeros past the depth are blocks whose scale is 0.
  static DEVICE void copy_rhs(const P& p, u32 to, const Tile& tile, int step) {
    UNROLLED for (int first = 0; first < source_bytes; first += 32 * 16) {
      const int at = first + threadIdx.x % 32 * 16;
      if (at >= source_bytes) continue;
      const int slabs_before =
          at / F::record_bytes * record_slabs + min(at % F::record_bytes / F::slab_bytes, record_slabs);
      const bool exists = step * source_bytes + at < panel_bytes_of(p);
      UNROLLED for (int which = 0; which < 2; ++which) {
        copy_async(to + (threadIdx.x / 32 * 2 + which) * padded_bytes + at + slabs_before * P::slab_padding,
                   my_panel(p, tile, which) + (exists ? step * source_bytes + at : 0), exists);
      }
    }
  }

  static DEVICE void prefetch_rhs(const P& p, const Tile& tile, int first_step, int end_step) {
    // For each panel. All blocks together then stay well within the cache.
    constexpr int most_bytes = 4 << 10;
    const int first = first_step * source_bytes;
    const int end = min(min(end_step * source_bytes, first + most_bytes), panel_bytes_of(p));
    for (int at = first + threadIdx.x % 16 * 128; at < end; at += 16 * 128)
      prefetch(my_panel(p, tile, threadIdx.x % 32 / 16) + at);
  }
};

template <class P>
struct DecodingCores {
  using Stage = PackedStage<P>;
  static constexpr int stages_in_use = 1;
  static constexpr bool copies_first = true;
  using Totals = int;
  Totals& totals;
  f32 sums[P::tile_rows / 8][4] = {};

  DEVICE void end_step(int) {}

  DEVICE void start(u32 lhs, u32 rhs) {
    const typename P::Element type{};
    const int line = threadIdx.x % 32 / 4;
    UNROLLED for (int first = 0; first < Stage::terms / 32; first += 4) {
      const int number = first + threadIdx.x % 4;
      Slab<typename P::Format> slabs[2];
      UNROLLED for (int which = 0; which < 2; ++which) {
        slabs[which].template load<P::slab_padding>(
            in_shared<u8>(rhs + (threadIdx.x / 32 * 2 + which) * Stage::padded_bytes), line, number);
      }
      UNROLLED for (int piece = 0; piece < 4; ++piece) {
        u32 weights[2][4];
        UNROLLED for (int i = 0; i < 4; ++i) {
          const uint2 quad = slabs[i % 2].halves(type, 2 * piece + i / 2);
          weights[i / 2][i % 2] = quad.x;
          weights[i / 2][i % 2 + 2] = quad.y;
        }
        UNROLLED for (int i = 0; i < P::tile_rows / 8; ++i) {
          const uint4 x = *in_shared<uint4>(lhs + Stage::place_of(8 * i + line, 4 * number + piece));
          multiply_16x8(type, sums[i], weights[0], x.x, x.y);
          multiply_16x8(type, sums[i], weights[1], x.z, x.w);
        }
      }
    }
  }

  // The sums are transposed.
  DEVICE void write(f32* tile, int stride) const {
    __syncthreads();
    f32* first = tile + threadIdx.x % 4 * 2 * stride + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    UNROLLED for (int i = 0; i < P::tile_rows / 2; ++i)
        first[(i / 4 * 8 + i % 2) * stride + i / 2 % 2 * 8] = sums[i / 4][i % 4];
  }
};
