// Attention that never stores its scores.
//
// A block has 64 queries, 16 for each warp, and walks the keys 64 at a time while the next ones are copied. Each query
// keeps its largest logit and its sum of weights so far, and rescales its result whenever the largest grows. The scores
// come out of the first product in the very layout that the second one takes. With few queries, as in decoding,
// the blocks of a cluster take a share of the keys each, and the first merges their results.
//
// A problem `P` has: Element; key_width, value_width, zero_masked_rows, splits_keys; queries(), keys(); q(), k(), v();
// logit(); compute() and store(), two lanes wide.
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

// Only the first warp has queries. Gives whether this thread goes on to finish them.
template <int Count>
DEVICE bool merge_into_first(const Cluster& cluster, f32* shared, f32 (&peak)[2], f32 (&total)[2],
                             f32 (&result)[Count]) {
  struct Part {
    f32 peak[2], total[2], result[Count];
  };
  static_assert(sizeof(Part) % 16 == 0);
  using Words = Pack<f32, Count + 4>;
  f32* mine = shared + threadIdx.x * (Count + 4);
  __syncthreads();
  if (threadIdx.x < 32) {
    Part part{{peak[0], peak[1]}, {total[0], total[1]}};
    UNROLLED for (int i = 0; i < Count; ++i) part.result[i] = result[i];
    store_pack(mine, bit_cast<Words>(part));
  }
  cluster.synchronize();
  const bool finishes = cluster.rank == 0 && threadIdx.x < 32;
  _Pragma("unroll 2") for (int other = 1; other < cluster.size && finishes; ++other) {
    const Part part = bit_cast<Part>(load_pack<Count + 4>(cluster.in_block(mine, other)));
    f32 own_share[2], other_share[2];
    UNROLLED for (int row = 0; row < 2; ++row) {
      const f32 new_peak = fmaxf(peak[row], part.peak[row]);
      const f32 shift = new_peak == __uint_as_float(0xff800000) ? 0 : new_peak;
      own_share[row] = __expf(peak[row] - shift);
      other_share[row] = __expf(part.peak[row] - shift);
      peak[row] = new_peak;
      total[row] = total[row] * own_share[row] + part.total[row] * other_share[row];
    }
    UNROLLED for (int i = 0; i < Count; ++i) result[i] =
        result[i] * own_share[i / 2 % 2] + part.result[i] * other_share[i / 2 % 2];
  }
  // A block's shared memory must outlast its reader.
  cluster.synchronize();
  return finishes;
}

template <class P>
DEVICE void attention(const P& p) {
  using Keys = RowTile<P::key_width>;
  using Values = RowTile<P::value_width>;
  const f32 lowest = __uint_as_float(0xff800000);
  const typename P::Element type{};
  extern __shared__ __align__(1024) u8 shared[];
  const u32 queries = shared_address(shared);
  const auto stage_of = [&](int first) {
    return queries + Keys::bytes + first / block_rows % 2 * (Keys::bytes + Values::bytes);
  };

  const u32 blocks = (p.queries() + block_rows - 1) / block_rows;
  const Cluster cluster;
  const int ways = P::splits_keys ? cluster.size : 1;
  const int way = P::splits_keys ? cluster.rank : 0;
  const int head = blockIdx.x / ways / blocks;
  const int first_query = blockIdx.x / ways % blocks * block_rows;
  const int key_blocks = (p.keys() + block_rows - 1) / block_rows;
  const int first_key = key_blocks * way / ways * block_rows;
  const int end_key = key_blocks * (way + 1) / ways * block_rows;
  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 * 16;
  const auto copy_keys = [&](int first) {
    if (first < end_key) {
      Keys::copy(stage_of(first), first, p.keys(), [&](int key) { return p.k(head, key); });
      Values::copy(stage_of(first) + Keys::bytes, first, p.keys(), [&](int key) { return p.v(head, key); });
    }
    commit_copies();
  };

  if constexpr (P::splits_keys) {
    // A cache of keys is cold, and nearly all of it is older than the previous kernel.
    for (int key = first_key + threadIdx.x; key < min(min(end_key, first_key + 512), p.keys());
         key += attention_threads) {
      UNROLLED for (int at = 0; at < P::key_width; at += 64) prefetch(p.k(head, key) + at);
      UNROLLED for (int at = 0; at < P::value_width; at += 64) prefetch(p.v(head, key) + at);
    }
  }
  wait_for_previous_kernel();
  Keys::copy(queries, first_query, p.queries(), [&](int query) { return p.q(head, query); });
  copy_keys(first_key);

  // A lane works on two queries, 8 apart.
  const int mine[2] = {first_query + warp_row + lane / 4, first_query + warp_row + lane / 4 + 8};
  f32 peak[2] = {lowest, lowest};
  f32 total[2] = {};
  f32 result[Values::steps * 8] = {};
  _Pragma("unroll 1") for (int first = first_key; first < end_key; first += block_rows) {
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
  if (ways > 1 && !merge_into_first(cluster, reinterpret_cast<f32*>(shared), peak, total, result)) return;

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
