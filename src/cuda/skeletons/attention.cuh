// Attention that never stores its scores.
//
// A block has 64 queries, 16 for each warp, and walks the keys 64 at a time while the next ones are copied. Each query
// keeps its largest logit and its sum of weights so far, and rescales its result whenever the largest grows. The scores
// come out of the first product in the very layout that the second one takes.
//
// A problem `P` has: Element; key_width, value_width, zero_masked_rows; queries(), keys(); q(), k(), v(); logit();
// compute() and store(), two lanes wide.
#pragma once

#include "tiles.cuh"

constexpr int block_rows = 64;
constexpr int attention_threads = 128;

// Rows are padded to the instruction's depth, and then by 16 bytes to fall in different banks.
template <int Width>
struct RowTile {
  static constexpr int steps = (Width + 15) / 16;
  static constexpr int stride = steps * 32 + 16;
  static constexpr int bytes = block_rows * stride;

  template <class RowAt>
  static DEVICE void copy(u32 to, int first, int count, RowAt row_at) {
    UNROLLED for (int i = 0; i < steps; ++i) {
      const int row = (i * attention_threads + threadIdx.x) / (2 * steps);
      const int column = (i * attention_threads + threadIdx.x) % (2 * steps) * 8;
      copy_async(to + row * stride + column * 2, row_at(min(first + row, count - 1)) + column,
                 first + row < count && column < Width);
    }
  }
};

template <class P>
DEVICE void attention(const P& p) {
  using Keys = RowTile<P::key_width>;
  using Values = RowTile<P::value_width>;
  const f32 lowest = __uint_as_float(0xff800000);
  const typename P::Element type{};
  extern __shared__ __align__(1024) u8 shared[];
  const u32 queries = shared_address(shared);
  const auto stage_of = [&](int first_key) {
    return queries + Keys::bytes + first_key / block_rows % 2 * (Keys::bytes + Values::bytes);
  };

  const u32 blocks = (p.queries() + block_rows - 1) / block_rows;
  const int head = blockIdx.x / blocks;
  const int first_query = blockIdx.x % blocks * block_rows;
  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 * 16;
  const auto copy_keys = [&](int first) {
    if (first < p.keys()) {
      Keys::copy(stage_of(first), first, p.keys(), [&](int key) { return p.k(head, key); });
      Values::copy(stage_of(first) + Keys::bytes, first, p.keys(), [&](int key) { return p.v(head, key); });
    }
    commit_copies();
  };

  wait_for_previous_kernel();
  Keys::copy(queries, first_query, p.queries(), [&](int query) { return p.q(head, query); });
  copy_keys(0);

  // A lane works on two queries, 8 apart.
  const int mine[2] = {first_query + warp_row + lane / 4, first_query + warp_row + lane / 4 + 8};
  f32 peak[2] = {lowest, lowest};
  f32 total[2] = {};
  f32 result[Values::steps * 8] = {};
  _Pragma("unroll 1") for (int first = 0; first < p.keys(); first += block_rows) {
    copy_keys(first + block_rows);
    await_copies<1>();
    __syncthreads();

    f32 scores[block_rows / 2] = {};
    UNROLLED for (int step = 0; step < Keys::steps; ++step) {
      u32 a[4], b[4];
      load_matrices(a, queries + (warp_row + lane % 16) * Keys::stride + step * 32 + lane / 16 * 16);
      UNROLLED for (int pair = 0; pair < block_rows / 16; ++pair) {
        load_matrices(
            b, stage_of(first) + (pair * 16 + lane / 16 * 8 + lane % 8) * Keys::stride + step * 32 + lane / 8 % 2 * 16);
        multiply_16x8(type, scores + 8 * pair, a, b[0], b[1]);
        multiply_16x8(type, scores + 8 * pair + 4, a, b[2], b[3]);
      }
    }

    f32 new_peak[2] = {peak[0], peak[1]};
    UNROLLED for (int i = 0; i < block_rows / 2; ++i) {
      const int key = first + i / 4 * 8 + lane % 4 * 2 + i % 2;
      const f32 logit = p.logit(head, min(mine[i / 2 % 2], p.queries() - 1), min(key, p.keys() - 1), scores[i]);
      scores[i] = key < p.keys() ? logit : lowest;
      new_peak[i / 2 % 2] = fmaxf(new_peak[i / 2 % 2], scores[i]);
    }
    f32 shift[2], rescale[2];
    UNROLLED for (int row = 0; row < 2; ++row) {
      new_peak[row] = across_row<4>(new_peak[row], [](f32 a, f32 b) { return fmaxf(a, b); });
      // Keys that are all masked so far must weigh 0, not NaN.
      shift[row] = new_peak[row] == lowest ? 0 : new_peak[row];
      rescale[row] = __expf(peak[row] - shift[row]);
      peak[row] = new_peak[row];
      total[row] *= rescale[row];
    }
    UNROLLED for (int i = 0; i < block_rows / 2; ++i) total[i / 2 % 2] += scores[i] =
        __expf(scores[i] - shift[i / 2 % 2]);
    UNROLLED for (int i = 0; i < Values::steps * 8; ++i) result[i] *= rescale[i / 2 % 2];

    UNROLLED for (int step = 0; step < block_rows / 16; ++step) {
      u32 a[4], b[4];
      UNROLLED for (int i = 0; i < 4; ++i) a[i] =
          pack_pair(type, scores[8 * step + 2 * i], scores[8 * step + 2 * i + 1]);
      UNROLLED for (int pair = 0; pair < Values::steps; ++pair) {
        load_matrices_transposed(
            b, stage_of(first) + Keys::bytes + (step * 16 + lane % 16) * Values::stride + pair * 32 + lane / 16 * 16);
        multiply_16x8(type, result + 8 * pair, a, b[0], b[1]);
        multiply_16x8(type, result + 8 * pair + 4, a, b[2], b[3]);
      }
    }
    __syncthreads();
  }
  await_copies<0>();

  UNROLLED for (int row = 0; row < 2; ++row) {
    const f32 sum = across_row<4>(total[row], [](f32 a, f32 b) { return a + b; });
    const bool is_zero = p.keys() == 0 || (P::zero_masked_rows && !(sum > 0));
    const f32 scale = 1 / sum;
    if (mine[row] >= p.queries()) continue;
    UNROLLED for (int i = 0; i < P::value_width / 8; ++i) {
      const f32 pair[2] = {is_zero ? 0 : result[4 * i + 2 * row] * scale,
                           is_zero ? 0 : result[4 * i + 2 * row + 1] * scale};
      const int group = i * 4 + lane % 4;
      p.store(head, mine[row], group, pair, p.compute(head, mine[row], group, pair));
    }
  }
}
