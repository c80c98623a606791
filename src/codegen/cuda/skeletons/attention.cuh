// Attention that never stores its scores, and the products of the same form that make its gradient, on any GPU.
//
// A block has 64 queries, and walks the keys 64 at a time. Where there is room for two stages, the next ones are copied
// meanwhile. The scores come out of the first product in the very layout that the second one takes. Keys that a mask
// hides from all of a block's queries are never read.
//
// A problem `P` is as for online_softmax.cuh, and has: stages, allows_tf32, values_are_keys, favours_late_queries;
// q(), k(), v(), and q2() and k2() for a second product.
#pragma once

#include "online_softmax.cuh"
#include "tiles.cuh"

constexpr int block_threads = 128;
constexpr int block_rows = 64;
constexpr int key_block = 64;

// 64 queries, keys or values in shared memory.
template <class P, int Width>
struct Rows {
  using Element = typename P::Element;
  static constexpr bool is_half = sizeof(Element) == 2;
  static constexpr int piece = 16 / sizeof(Element);
  // A step is two pieces, and a panel four steps.
  static constexpr int steps = (Width + 2 * piece - 1) / (2 * piece);
  static constexpr int panels = (steps + 3) / 4;
  static constexpr int bytes = panels * panel_bytes;
  // As values, they make so many sums for each thread.
  static constexpr int sums = is_half ? panels * 32 : steps * 4;

  template <class RowAt>
  static DEVICE void copy(u32 to, int first, int count, RowAt row_at) {
    UNROLLED for (int i = 0; i < key_block; i += block_threads / 8) {
      const int row = first + i + threadIdx.x / 8;
      UNROLLED for (int panel = 0; panel < panels; ++panel) {
        const int column = (panel * 8 + threadIdx.x % 8) * piece;
        if (Width % (8 * piece) != 0 && column >= steps * 2 * piece) continue;
        copy_async(to + panel * panel_bytes + i * row_bytes + swizzled(threadIdx.x / 8, threadIdx.x % 8),
                   row_at(min(row, count - 1)) + column, row < count && (Width % (2 * piece) == 0 || column < Width));
      }
    }
  }

  template <class T>
  static DEVICE T at(u32 tile, int row, int column) {
    return *in_shared<T>(tile + column / 32 * panel_bytes + swizzled(row, column % 32 / 4) + column % 4 * 4);
  }

  static DEVICE void score(f32 (&scores)[32], u32 queries, u32 keys) {
    if constexpr (is_half || P::allows_tf32) {
      UNROLLED for (int step = 0; step < steps; ++step)
          multiply_step(Element(), scores, queries + step / 4 * panel_bytes, keys + step / 4 * panel_bytes, step % 4);
    } else {
      const int upper = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
      _Pragma("unroll 2") for (int column = 0; column < Width; column += 4) {
        const float4 q[2] = {at<float4>(queries, upper, column), at<float4>(queries, upper + 8, column)};
        UNROLLED for (int i = 0; i < 32; ++i) {
          const float4 a = q[i / 2 % 2], b = at<float4>(keys, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, column);
          scores[i] = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, scores[i]))));
        }
      }
    }
  }

  template <int Count>
  static DEVICE void add_weighted(f32 (&result)[Count], const f32 (&weights)[32], u32 values) {
    const int member = threadIdx.x % 4;
    if constexpr (is_half) {
      u32 packed[4][4];
      pack_weights(Element(), packed, weights);
      pin(result);
      begin_products();
      UNROLLED for (int i = 0; i < 4 * panels; ++i)
          multiply_step(Element(), result + i / 4 * 32, packed[i % 4], values + i / 4 * panel_bytes, i % 4);
      commit_products();
      await_products<0>();
      pin(result);
    } else if constexpr (P::allows_tf32) {
      // Any order of the keys will do if both operands have it, so the weights stay where they are.
      UNROLLED for (int i = 0; i < 32; i += 4) {
        const u32 a[4] = {__float_as_uint(weights[i]), __float_as_uint(weights[i + 2]), __float_as_uint(weights[i + 1]),
                          __float_as_uint(weights[i + 3])};
        UNROLLED for (int step = 0; step < steps; ++step) {
          const int key = 2 * i + 2 * member, column = 8 * step + threadIdx.x % 32 / 4;
          multiply_16x8(f32(), result + 4 * step, a, at<u32>(values, key, column), at<u32>(values, key + 1, column));
        }
      }
    } else {
      _Pragma("unroll 1") for (int owner = 0; owner < 4; ++owner) {
        UNROLLED for (int i = 0; i < 16; ++i) {
          const f32 upper = __shfl_sync(~0u, weights[i / 2 * 4 + i % 2], owner, 4);
          const f32 lower = __shfl_sync(~0u, weights[i / 2 * 4 + i % 2 + 2], owner, 4);
          UNROLLED for (int step = 0; step < steps; ++step) {
            const auto pair = at<Pack<f32, 2>>(values, i / 2 * 8 + 2 * owner + i % 2, 8 * step + 2 * member);
            UNROLLED for (int j = 0; j < 4; ++j) result[4 * step + j] =
                fmaf(j < 2 ? upper : lower, pair.at[j % 2], result[4 * step + j]);
          }
        }
      }
    }
  }
};

template <class P>
DEVICE void attention(const P& p) {
  using Keys = Rows<P, P::key_width>;
  using Second = Rows<P, P::second_width>;
  using Values = Rows<P, P::value_width>;
  constexpr bool has_values = P::weighing != Weighing::statistics;
  constexpr bool copies_values = has_values && !P::values_are_keys;
  constexpr int values_at = copies_values ? Keys::bytes + Second::bytes : 0;
  constexpr int stage_bytes = Keys::bytes + Second::bytes + (copies_values ? Values::bytes : 0);
  // The blocks of this many heads run together: the longest first, and near enough to share their keys in the cache.
  constexpr u32 band = 32;
  extern __shared__ __align__(1024) u8 shared[];
  const u32 queries = shared_address(shared);
  const auto stage_of = [&](u32 step) {
    return queries + Keys::bytes + Second::bytes + step % P::stages * stage_bytes;
  };

  const u32 blocks = (p.queries() + block_rows - 1) / block_rows;
  const u32 band_start = blockIdx.x / (band * blocks) * band;
  const u32 band_heads = min(band, gridDim.x / blocks - band_start);
  const u32 in_band = blockIdx.x - band_start * blocks;
  const int head = band_start + in_band % band_heads;

  wait_for_previous_kernel();
  const QueryBlock<block_rows, key_block> block(
      p, head, P::favours_late_queries ? blocks - 1 - in_band / band_heads : in_band / band_heads);
  const auto copy_keys = [&](int step) {
    if (step >= block.key_blocks) return;
    const int first = block.first_key + step * key_block;
    Keys::copy(stage_of(step), first, p.keys(), [&](int key) { return p.k(head, key); });
    if constexpr (P::second_width > 0)
      Second::copy(stage_of(step) + Keys::bytes, first, p.keys(), [&](int key) { return p.k2(head, key); });
    if constexpr (copies_values)
      Values::copy(stage_of(step) + values_at, first, p.keys(), [&](int key) { return p.v(head, key); });
    commit_copies();
  };
  if (block.key_blocks > 0) {
    Keys::copy(queries, block.first, p.queries(), [&](int query) { return p.q(head, query); });
    if constexpr (P::second_width > 0)
      Second::copy(queries + Keys::bytes, block.first, p.queries(), [&](int query) { return p.q2(head, query); });
  }
  copy_keys(0);

  OnlineSoftmax<P> softmax{p, block.first + int(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4)};
  f32 result[Values::sums] = {};
  _Pragma("unroll 1") for (int step = 0; step < block.key_blocks; ++step) {
    await_copies<0>();
    if constexpr (Keys::is_half) publish_copies();
    __syncthreads();
    if constexpr (P::stages == 2 && !Keys::is_half) copy_keys(step + 1);
    f32 scores[32] = {}, second_scores[32] = {};
    pin(scores);
    if constexpr (P::second_width > 0) pin(second_scores);
    if constexpr (Keys::is_half) begin_products();
    Keys::score(scores, queries, stage_of(step));
    Second::score(second_scores, queries + Keys::bytes, stage_of(step) + Keys::bytes);
    if constexpr (Keys::is_half) {
      commit_products();
      if constexpr (P::stages == 2) copy_keys(step + 1);
      await_products<0>();
    }
    pin(scores);
    if constexpr (P::second_width > 0) pin(second_scores);

    softmax.weigh(block, block.first_key + step * key_block, scores, second_scores);
    softmax.rescale(result);
    if constexpr (has_values) Values::add_weighted(result, scores, stage_of(step) + values_at);
    if constexpr (P::stages == 1) {
      __syncthreads();
      copy_keys(step + 1);
    }
  }
  softmax.finish(head, result);
}
