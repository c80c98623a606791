// Products of up to 64 rows with quantized weights, which are bound by reading those. They run in `contract`.
//
// The weights stay packed in shared memory, 256 terms to a stage, and are decoded straight into the left operand of the
// tensor cores, as in Marlin. The rows are the right operand, so 8 of them waste nothing. Any order of the depth will
// do if both operands have it, so each lane of a quad takes a whole slab, with its scales. A warp so has half of each
// stage, and a quarter of the columns.
#pragma once

#include "contract.cuh"

// The shuffle keeps a value in a register, where the compiler would compute it again at each step.
template <class T>
DEVICE T held(T value) {
  return __shfl_sync(~0u, value, threadIdx.x % 32);
}
DEVICE const u8* held(const u8* pointer) { return reinterpret_cast<const u8*>(held(u64(pointer))); }

template <class P>
struct PackedStage {
  using F = typename P::Format;
  static constexpr int terms = 256, warps = P::threads / 32;
  static constexpr int record_slabs = F::size / 32;
  // Of a panel, in global memory and in shared memory, where padding puts the slabs of a quad in different banks.
  static constexpr int source_bytes = terms / F::size * F::record_bytes;
  static constexpr int padded_bytes = source_bytes + terms / 32 * P::slab_padding;
  static constexpr int lhs_bytes = P::tile_rows * terms * 2;
  static constexpr int bytes = lhs_bytes + P::tile_columns / 8 * padded_bytes;
  // A warp copies so many panels, each in so many passes, and so many rows.
  static constexpr int panels = P::tile_columns / 8 / warps, passes = (source_bytes + 511) / 512;
  static constexpr int rows = P::tile_rows / warps;

  const P& p;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u8 *weights[panels], *lines[rows];
  u32 weight_places[passes], line_place;

  // Eight lanes read the same piece of four slabs in two rows.
  static DEVICE u32 place_of(int row, int piece) {
    return row * terms * 2 + (piece ^ piece / 8 % 2 ^ row % 2 * 2) * 16;
  }

  DEVICE PackedStage(const P& problem, const Tile& tile) : p(problem), line_place(held(place_of(warp, lane))) {
    UNROLLED for (int i = 0; i < panels; ++i) weights[i] =
        held(panel_of(p, tile, min(tile.first_column + 8 * (i * warps + warp), p.columns() - 1)) + lane * 16);
    UNROLLED for (int i = 0; i < rows; ++i) lines[i] =
        static_cast<const u8*>(p.lhs(0, min(tile.first_row + i * warps + warp, end_row_of(p, tile) - 1), 0)) +
        lane * 16;
    UNROLLED for (int i = 0; i < passes; ++i) {
      const int at = 512 * i + 16 * lane;
      const int slabs_before =
          at / F::record_bytes * record_slabs + min(at % F::record_bytes / F::slab_bytes, record_slabs);
      weight_places[i] = held(warp * padded_bytes + at + slabs_before * P::slab_padding);
    }
  }

  DEVICE void copy_lhs(u32 to, int step) const {
    const bool exists = p.depth() % terms == 0 || step * terms + lane * 8 < p.depth();
    UNROLLED for (int i = 0; i < rows; ++i) copy_async(to + line_place + i * warps * terms * 2,
                                                       lines[i] + (exists ? step * terms * 2 : -lane * 16), exists);
  }

  // Zeros past the depth are blocks whose scale is 0.
  DEVICE void copy_rhs(u32 to, int step) const {
    UNROLLED for (int pass = 0; pass < passes; ++pass) {
      if (512 * pass + 16 * lane >= source_bytes) continue;
      const i64 at = i64(step * source_bytes) + 512 * pass;
      const bool exists = p.depth() % terms == 0 || at + 16 * lane < panel_bytes_of(p);
      UNROLLED for (int i = 0; i < panels; ++i) copy_async(to + weight_places[pass] + i * warps * padded_bytes,
                                                           weights[i] + (exists ? at : -lane * 16), exists);
    }
  }

  DEVICE void prefetch_rhs(int first_step, int end_step) const {
    // One line for each lane. All blocks together then stay well within the cache.
    const int at = first_step * source_bytes + lane * 128;
    if (at >= min(end_step * source_bytes, panel_bytes_of(p))) return;
    UNROLLED for (int i = 0; i < panels; ++i) prefetch(weights[i] - lane * 16 + at);
  }
};

template <class P>
struct DecodingCores {
  using Stage = PackedStage<P>;
  using Weights = Slab<typename P::Format>;
  static constexpr int stages_in_use = 1;
  static constexpr bool runs_async = false;
  // A warp has so many pairs of panels.
  static constexpr int pairs = P::tile_columns / 64;
  using Totals = int;
  Totals& totals;
  f32 sums[pairs][P::tile_rows / 8][4] = {};
  const typename Weights::Place weight_place = my_weights();
  const u32 row_place = held(Stage::place_of(threadIdx.x % 32 / 4, 4 * my_slab()));

  static DEVICE int my_slab() { return threadIdx.x / 128 * 4 + threadIdx.x % 4; }
  static DEVICE typename Weights::Place my_weights() {
    const auto place = Weights::template place_of<P::slab_padding>(threadIdx.x % 32 / 4, my_slab());
    const u32 panel = threadIdx.x / 32 % 4 * 2 * pairs * Stage::padded_bytes;
    return {held(panel + place.low), held(panel + place.high), held(panel + place.scale),
            held(panel + place.sub_scale)};
  }

  DEVICE void end_step(int) {}

  DEVICE void start(u32 lhs, u32 rhs) {
    const typename P::Element type{};
    Weights slabs[2 * pairs];
    UNROLLED for (int i = 0; i < 2 * pairs; ++i) slabs[i].load(in_shared<u8>(rhs) + i * Stage::padded_bytes,
                                                               weight_place);
    UNROLLED for (int piece = 0; piece < 4; ++piece) {
      u32 weights[pairs][2][4];
      UNROLLED for (int i = 0; i < 4 * pairs; ++i) {
        const uint2 quad = slabs[i / 2].halves(type, 2 * piece + i % 2);
        weights[i / 4][i % 2][i / 2 % 2] = quad.x;
        weights[i / 4][i % 2][i / 2 % 2 + 2] = quad.y;
      }
      UNROLLED for (int i = 0; i < P::tile_rows / 8; ++i) {
        const uint4 x =
            *reinterpret_cast<uint4*>(in_shared<u8>(lhs + (row_place ^ 16 * piece)) + 8 * i * Stage::terms * 2);
        UNROLLED for (int pair = 0; pair < pairs; ++pair)
            multiply_16x8(type, sums[pair][i], weights[pair][0], x.x, x.y);
        UNROLLED for (int pair = 0; pair < pairs; ++pair)
            multiply_16x8(type, sums[pair][i], weights[pair][1], x.z, x.w);
      }
    }
  }

  // The sums are transposed. The warps that had the second half of each stage add theirs to the others'.
  DEVICE void write(f32* tile, int stride) const {
    f32* first = tile + threadIdx.x % 4 * 2 * stride + threadIdx.x / 32 % 4 * 16 * pairs + threadIdx.x % 32 / 4;
    UNROLLED for (int half = 0; half < 2; ++half) {
      __syncthreads();
      if (threadIdx.x / 128 != half) continue;
      UNROLLED for (int pair = 0; pair < pairs; ++pair) {
        UNROLLED for (int i = 0; i < P::tile_rows / 2; ++i) {
          f32& to = first[(i / 4 * 8 + i % 2) * stride + 16 * pair + i / 2 % 2 * 8];
          to = half == 0 ? sums[pair][i / 4][i % 4] : to + sums[pair][i / 4][i % 4];
        }
      }
    }
  }
};
