// Attention for a few queries, as in decoding, which is bound by the latency of reading the keys and values.
//
// So the keys are spread as widely as can be: over the blocks of a cluster, and over groups of lanes, each lane with 16
// bytes of a key. Every group keeps its own running softmax. Those are merged within the warp, then the block, and then
// in the first block's shared memory.
//
// A problem `P` is as for attention.cuh, two lanes wide, with a constant query_count and equal widths.
#pragma once

#include "tiles.cuh"

constexpr int few_queries_threads = 256;
constexpr int max_parts = 8;

// Keys that are all masked must weigh 0, not NaN.
DEVICE f32 weight_of(f32 logit, f32 peak) { return quick_exp(logit - (peak == minus_infinity() ? 0 : peak)); }

// One query's result over some of the keys, before it is divided by the total.
template <int Width>
struct alignas(16) Part {
  f32 result[Width];
  f32 peak, total;
};

// Two columns of several parts as one.
template <int Width>
DEVICE Part<2> merged(const Part<Width>* parts, int count, int column) {
  Part<2> all{{}, minus_infinity()};
  UNROLLED for (int i = 0; i < max_parts; ++i) all.peak = fmaxf(all.peak, i < count ? parts[i].peak : minus_infinity());
  UNROLLED for (int i = 0; i < max_parts; ++i) {
    if (i >= count) continue;
    const f32 share = weight_of(parts[i].peak, all.peak);
    all.total += share * parts[i].total;
    UNROLLED for (int j = 0; j < 2; ++j) all.result[j] += share * parts[i].result[column + j];
  }
  return all;
}

template <class P>
DEVICE void attention(const P& p) {
  constexpr int width = P::key_width;
  constexpr int queries = P::query_count;
  constexpr int lanes = width > 128 ? 32 : width > 64 ? 16 : width > 32 ? 8 : 4;
  constexpr int groups = few_queries_threads / lanes;
  constexpr int unroll = 3;
  extern __shared__ __align__(16) u8 shared[];
  auto* const of_warps = reinterpret_cast<Part<width>*>(shared);
  auto* const of_blocks = of_warps + queries * max_parts;

  const Cluster cluster;
  const int head = blockIdx.x / cluster.size;
  const int share = (p.keys() + cluster.size - 1) / cluster.size;
  const int first_key = share * cluster.rank;
  const int end_key = min(first_key + share, p.keys());
  const int column = threadIdx.x % lanes * 8;
  // A cache of keys is cold, and nearly all of it is older than the previous kernel. A table of its pages may not be.
  if (const int key = first_key + threadIdx.x; key < end_key && !P::is_indexed) {
    UNROLLED for (int at = 0; at < width; at += 64) prefetch(p.k(head, key) + at), prefetch(p.v(head, key) + at);
  }
  // A block's shared memory can be written only once it has started.
  cluster.synchronize();
  wait_for_previous_kernel(true);

  Pack<typename P::Element, 8> q[queries];
  f32 peak[queries], total[queries] = {}, result[queries][8] = {};
  UNROLLED for (int i = 0; i < queries; ++i) q[i] = load_pack<8>(p.q(head, i) + column, column < width),
                                             peak[i] = minus_infinity();
  _Pragma("unroll 1") for (int first = first_key; first < end_key; first += unroll * groups) {
    const auto key_at = [&](int u) { return first + u * groups + int(threadIdx.x / lanes); };
    Pack<typename P::Element, 8> k[unroll], v[unroll];
    UNROLLED for (int u = 0; u < unroll; ++u) {
      k[u] = load_pack<8>(p.k(head, key_at(u)) + column, column < width && key_at(u) < end_key);
      v[u] = load_pack<8>(p.v(head, key_at(u)) + column, column < width && key_at(u) < end_key);
    }
    UNROLLED for (int i = 0; i < queries; ++i) {
      f32 logits[unroll];
      const f32 old_peak = peak[i];
      UNROLLED for (int u = 0; u < unroll; ++u) {
        f32 score = 0;
        UNROLLED for (int j = 0; j < 8; ++j) score = fmaf(widen(q[i].at[j]), widen(k[u].at[j]), score);
        const f32 logit =
            p.logit(head, i, min(key_at(u), end_key - 1), across_row<lanes>(score, [](f32 a, f32 b) { return a + b; }));
        logits[u] = key_at(u) < end_key ? logit : minus_infinity();
        peak[i] = fmaxf(peak[i], logits[u]);
      }
      // The groups of a warp agree on their peak, so that their results need only be added.
      UNROLLED for (int distance = lanes; distance < 32; distance *= 2) peak[i] =
          fmaxf(peak[i], __shfl_xor_sync(~0u, peak[i], distance));
      const f32 kept = weight_of(old_peak, peak[i]);
      total[i] *= kept;
      UNROLLED for (int j = 0; j < 8; ++j) result[i][j] *= kept;
      UNROLLED for (int u = 0; u < unroll; ++u) {
        const f32 weight = weight_of(logits[u], peak[i]);
        total[i] += weight;
        UNROLLED for (int j = 0; j < 8; ++j) result[i][j] = fmaf(weight, widen(v[u].at[j]), result[i][j]);
      }
    }
  }

  UNROLLED for (int i = 0; i < queries; ++i) {
    UNROLLED for (int distance = lanes; distance < 32; distance *= 2) {
      total[i] += __shfl_xor_sync(~0u, total[i], distance);
      UNROLLED for (int j = 0; j < 8; ++j) result[i][j] += __shfl_xor_sync(~0u, result[i][j], distance);
    }
    Part<width>& part = of_warps[i * max_parts + threadIdx.x / 32];
    if (threadIdx.x % 32 < lanes && column < width) store_pack(part.result + column, bit_cast<Pack<f32, 8>>(result[i]));
    if (threadIdx.x % 32 == 0) part.peak = peak[i], part.total = total[i];
  }
  __syncthreads();
  for (int at = threadIdx.x * 2; at < queries * width; at += few_queries_threads * 2) {
    const Part<2> own = merged(of_warps + at / width * max_parts, few_queries_threads / 32, at % width);
    auto& part = *const_cast<Part<width>*>(cluster.in_block(of_blocks + at / width * max_parts + cluster.rank, 0));
    store_pack(part.result + at % width, bit_cast<Pack<f32, 2>>(own.result));
    if (at % width == 0) part.peak = own.peak, part.total = own.total;
  }
  if (cluster.size > 1) {
    cluster.synchronize();
  } else {
    __syncthreads();
  }
  for (int at = threadIdx.x * 2; at < queries * width && cluster.rank == 0; at += few_queries_threads * 2) {
    const Part<2> all = merged(of_blocks + at / width * max_parts, cluster.size, at % width);
    const bool is_zero = p.keys() == 0 || P::is_zeroed(all.total);
    const f32 pair[2] = {is_zero ? 0 : all.result[0] / all.total, is_zero ? 0 : all.result[1] / all.total};
    p.store(head, at / width, at % width / 2, pair, p.compute(head, at / width, at % width / 2, pair));
  }
}
