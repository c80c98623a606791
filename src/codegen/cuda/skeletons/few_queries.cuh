// Attention for a few queries, as in decoding, which is bound by the latency of reading the keys and values.
//
// So the keys are spread as widely as can be: over the blocks of a cluster (flash decoding), and over their warps,
// which load them straight into registers. Every warp keeps its own running softmax. Those are merged within the block,
// and then in the first block's shared memory. Where there are many heads, a block has few warps and no cluster.
//
// A problem `P` is as for attention.cuh, two lanes wide, with a constant query_count and equal widths. It has `warps`,
// which is also the most blocks in a cluster, and prefetch_keys(), for one or for a run. With scales_keys or
// scales_values, those are signed bytes, and it has k_scales() or v_scales(). With has_runs, keys come in whole runs of
// 16, whose rows lie together.
#pragma once

#include "tiles.cuh"

// A run is aligned, and so takes one instruction on Hopper.
template <bool IsRun, class T>
DEVICE void prefetch_rows(const T* first, int elements) {
#if __CUDA_ARCH__ >= 900
  if constexpr (IsRun) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(int(elements * sizeof(T))));
    return;
  }
#endif
  UNROLLED for (int at = 0; at < elements; at += 128 / sizeof(T)) prefetch(first + at);
}

// Keys that are all masked must weigh 0, not NaN.
DEVICE f32 weight_of(f32 logit, f32 peak) { return quick_exp(logit - (peak == minus_infinity() ? 0 : peak)); }

// One query's result over some of the keys, before it is divided by the total.
template <int Width>
struct alignas(16) Part {
  f32 result[Width];
  f32 peak, total;
};

// Two columns of several parts as one.
template <int Most, int Width>
DEVICE Part<2> merged(const Part<Width>* parts, int count, int column) {
  Part<2> all{{}, minus_infinity()};
  UNROLLED for (int i = 0; i < Most; ++i) all.peak = fmaxf(all.peak, i < count ? parts[i].peak : minus_infinity());
  UNROLLED for (int i = 0; i < Most; ++i) {
    if (i >= count) continue;
    const f32 share = weight_of(parts[i].peak, all.peak);
    all.total += share * parts[i].total;
    UNROLLED for (int j = 0; j < 2; ++j) all.result[j] += share * parts[i].result[column + j];
  }
  return all;
}

// For f32. A key is shared by some lanes, each with 8 of its elements.
template <class P>
struct PlainWarp {
  static constexpr int width = P::key_width, queries = P::query_count;
  static constexpr int lanes = width > 128 ? 32 : width > 64 ? 16 : width > 32 ? 8 : 4;
  static constexpr int unroll = 3, keys_at_once = unroll * 32 / lanes;
  const P& p;
  const int head, column = threadIdx.x % lanes * 8;
  Pack<f32, 8> q[queries];
  f32 peak[queries], total[queries] = {}, result[queries][8] = {};

  DEVICE PlainWarp(const P& problem, int head_number) : p(problem), head(head_number) {
    UNROLLED for (int i = 0; i < queries; ++i) {
      q[i] = load_pack<8>(p.q(head, i) + column, column < width);
      peak[i] = minus_infinity();
    }
  }

  template <class Action>
  DEVICE void attend(int first, int end, Action meanwhile) {
    const auto key_at = [&](int u) { return first + u * (32 / lanes) + int(threadIdx.x % 32 / lanes); };
    Pack<f32, 8> k[unroll], v[unroll];
    UNROLLED for (int u = 0; u < unroll; ++u) {
      k[u] = load_pack<8>(p.k(head, key_at(u)) + column, column < width && key_at(u) < end);
      v[u] = load_pack<8>(p.v(head, key_at(u)) + column, column < width && key_at(u) < end);
    }
    meanwhile();
    UNROLLED for (int i = 0; i < queries; ++i) {
      f32 logits[unroll];
      const f32 old_peak = peak[i];
      UNROLLED for (int u = 0; u < unroll; ++u) {
        f32 score = 0;
        UNROLLED for (int j = 0; j < 8; ++j) score = fmaf(q[i].at[j], k[u].at[j], score);
        const f32 logit =
            p.logit(head, i, min(key_at(u), end - 1), across_row<lanes>(score, [](f32 a, f32 b) { return a + b; }));
        logits[u] = key_at(u) < end ? logit : minus_infinity();
        peak[i] = fmaxf(peak[i], logits[u]);
      }
      // All keys of a warp agree on their peak, so that their results need only be added.
      peak[i] = across_row<32 / lanes, lanes>(peak[i], [](f32 a, f32 b) { return fmaxf(a, b); });
      const f32 kept = weight_of(old_peak, peak[i]);
      total[i] *= kept;
      UNROLLED for (int j = 0; j < 8; ++j) result[i][j] *= kept;
      UNROLLED for (int u = 0; u < unroll; ++u) {
        const f32 weight = weight_of(logits[u], peak[i]);
        total[i] += weight;
        UNROLLED for (int j = 0; j < 8; ++j) result[i][j] = fmaf(weight, v[u].at[j], result[i][j]);
      }
    }
  }

  // A query's part is `warps` after that of the one before.
  DEVICE void write(Part<width>* parts) {
    const auto sum = [](f32 x) { return across_row<32 / lanes, lanes>(x, [](f32 a, f32 b) { return a + b; }); };
    UNROLLED for (int i = 0; i < queries; ++i) {
      total[i] = sum(total[i]);
      UNROLLED for (f32& each : result[i]) each = sum(each);
      Part<width>& part = parts[i * P::warps];
      if (threadIdx.x % 32 < lanes && column < width)
        store_pack(part.result + column, bit_cast<Pack<f32, 8>>(result[i]));
      if (threadIdx.x % 32 == 0) part.peak = peak[i], part.total = total[i];
    }
  }
};

// For 16-bit types, on the tensor cores. A quad scores one query. Its weights are then just the right operand of a
// product with the transposed values, in which a lane has the results of two queries.
template <class P>
struct TensorWarp {
  static constexpr int width = P::key_width, queries = P::query_count, keys_at_once = 16;
  // A lane has every fourth piece of a key, and every eighth of a value.
  static constexpr int key_pieces = (width + 31) / 32, value_pieces = (width + 63) / 64;
  using Piece = Pack<u32, 4>;
  const P& p;
  const int head, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int query = min(quad, queries - 1);
  Piece q[key_pieces];
  f32 peak = minus_infinity(), total = 0, result[value_pieces][4][4] = {};

  static DEVICE Piece piece_of(const typename P::Element* row, int number, bool exists) {
    return load_pack<4>(reinterpret_cast<const u32*>(row) + 4 * number,
                        exists && (width % 64 == 0 || 8 * number < width));
  }

  // The same of a row of bytes, as it is loaded: eight codes, and their scale.
  static DEVICE Piece piece_of(const i8* row, const f16* scales, int number, bool exists) {
    exists &= width % 64 == 0 || 8 * number < width;
    const auto codes = load_pack<2>(reinterpret_cast<const u32*>(row) + 2 * number, exists);
    return {{codes.at[0], codes.at[1], load_pack<1>(scales + number / 4, exists).at[0].bits}};
  }

  // As in `Slab::halves`, each code becomes a mantissa as it is.
  static DEVICE Piece decoded(const Piece& loaded) {
    const typename P::Element type{};
    constexpr bool is_f16 = P::Element::mantissa_bits == 10;
    const auto twice = [&](f32 x) { return pack_pair(type, x, x); };
    const u32 scale = twice(widen(f16{u16(loaded.at[2])}) * (is_f16 ? 1 : 64));
    Piece piece;
    UNROLLED for (int i = 0; i < 4; ++i) {
      const u32 pair = __byte_perm(loaded.at[i / 2] ^ 0x80808080, is_f16 ? 0x64 : 0, i % 2 == 0 ? 0x4140 : 0x4342);
      piece.at[i] =
          fma_pairs(type, fma_pairs(type, pair, twice(is_f16 ? 1 : 0x1p127f), twice(is_f16 ? -1152 : -2)), scale, 0);
    }
    return piece;
  }

  DEVICE TensorWarp(const P& problem, int head_number) : p(problem), head(head_number) {
    UNROLLED for (int i = 0; i < key_pieces; ++i) q[i] = piece_of(p.q(head, query), 4 * i + member, true);
  }

  template <class Action>
  DEVICE void attend(int first, int end, Action meanwhile) {
    const typename P::Element type{};
    const auto key_at = [&](int i) { return first + i / 2 * 8 + 2 * member + i % 2; };
    const auto exists = [&](int key) { return P::has_runs || key < end; };
    // Looking a page up for each row would have every load wait for the one before.
    const auto rows = [&](int length, auto row_of) {
      const auto* start = row_of(first);
      return [=](int key) { return P::has_runs ? start + (key - first) * length : row_of(key); };
    };
    const auto keys = rows(width, [&](int key) { return p.k(head, key); });
    const auto values = rows(width, [&](int key) { return p.v(head, key); });
    Piece k[2][key_pieces], v[4][value_pieces];
    UNROLLED for (int i = 0; i < 2 * key_pieces; ++i) {
      const int key = first + i / key_pieces * 8 + quad;
      Piece& piece = k[i / key_pieces][i % key_pieces];
      if constexpr (P::scales_keys) {
        const auto scales = rows(width / 32, [&](int each) { return p.k_scales(head, each); });
        piece = piece_of(keys(key), scales(key), i % key_pieces * 4 + member, exists(key));
      } else {
        piece = piece_of(keys(key), i % key_pieces * 4 + member, exists(key));
      }
    }
    UNROLLED for (int i = 0; i < 4 * value_pieces; ++i) {
      const int key = key_at(i / value_pieces);
      Piece& piece = v[i / value_pieces][i % value_pieces];
      if constexpr (P::scales_values) {
        const auto scales = rows(width / 32, [&](int each) { return p.v_scales(head, each); });
        piece = piece_of(values(key), scales(key), i % value_pieces * 8 + quad, exists(key));
      } else {
        piece = piece_of(values(key), i % value_pieces * 8 + quad, exists(key));
      }
    }
    meanwhile();
    UNROLLED for (int i = 0; i < 2 * key_pieces && P::scales_keys; ++i) k[i % 2][i / 2] = decoded(k[i % 2][i / 2]);
    f32 scores[2][4] = {}, weights[4];
    UNROLLED for (int i = 0; i < 4 * key_pieces; ++i) {
      const int piece = i / 4, word = i / 2 % 2 * 2;
      const u32 a[4] = {q[piece].at[word], 0, q[piece].at[word + 1], 0};
      multiply_16x8(type, scores[i % 2], a, k[i % 2][piece].at[word], k[i % 2][piece].at[word + 1]);
    }
    const f32 old_peak = peak;
    UNROLLED for (int i = 0; i < 4; ++i) {
      const f32 logit = p.logit(head, query, exists(key_at(i)) ? key_at(i) : end - 1, scores[i / 2][i % 2]);
      peak = fmaxf(peak, weights[i] = exists(key_at(i)) ? logit : minus_infinity());
    }
    peak = across_row<4>(peak, [](f32 a, f32 b) { return fmaxf(a, b); });
    const f32 kept = weight_of(old_peak, peak);
    total *= kept;
    UNROLLED for (f32& weight : weights) total += weight = weight_of(weight, peak);
    // The tensor cores have time to spare, so a second product adds what rounding took from the weights.
    f32 rest[4];
    UNROLLED for (int i = 0; i < 4; ++i) rest[i] = weights[i] - widen(narrow<typename P::Element>(weights[i]));
    UNROLLED for (int i = 0; i < 4 * value_pieces && P::scales_values; ++i) v[i % 4][i / 4] = decoded(v[i % 4][i / 4]);
    const f32 kept_of_mine[2] = {__shfl_sync(~0u, kept, 8 * member), __shfl_sync(~0u, kept, 8 * member + 4)};
    UNROLLED for (int i = 0; i < 4 * value_pieces; ++i) {
      f32(&sums)[4] = result[i / 4][i % 4];
      u32 a[4];
      UNROLLED for (int j = 0; j < 4; ++j) {
        sums[j] *= kept_of_mine[j % 2];
        a[j] =
            __byte_perm(v[j / 2 * 2][i / 4].at[i % 4], v[j / 2 * 2 + 1][i / 4].at[i % 4], j % 2 == 0 ? 0x5410 : 0x7632);
      }
      multiply_16x8(type, sums, a, pack_pair(type, weights[0], weights[1]), pack_pair(type, weights[2], weights[3]));
      multiply_16x8(type, sums, a, pack_pair(type, rest[0], rest[1]), pack_pair(type, rest[2], rest[3]));
    }
  }

  DEVICE void write(Part<width>* parts) {
    total = across_row<4>(total, [](f32 a, f32 b) { return a + b; });
    if (member == 0 && quad < queries) parts[quad * P::warps].peak = peak, parts[quad * P::warps].total = total;
    UNROLLED for (int i = 0; i < 2 * value_pieces; ++i) {
      const int mine = 2 * member + i % 2, column = i / 2 * 64 + 8 * quad;
      Pack<f32, 8> piece;
      UNROLLED for (int j = 0; j < 8; ++j) piece.at[j] = result[i / 2][j / 2][j % 2 * 2 + i % 2];
      if (mine < queries && column < width) store_pack(parts[mine * P::warps].result + column, piece);
    }
  }
};

template <class Warp, class P>
DEVICE void attention(const P& p) {
  constexpr int width = P::key_width;
  constexpr int queries = P::query_count;
  extern __shared__ __align__(16) u8 shared[];
  auto* const of_warps = reinterpret_cast<Part<width>*>(shared);
  auto* const of_blocks = of_warps + queries * P::warps;

  const Cluster cluster;
  const int head = blockIdx.x / cluster.size;
  // The warps of all blocks take keys in turn, so that they share equally those that a mask leaves.
  const int lane = threadIdx.x % 32, end_key = p.keys(), turn_keys = cluster.size * P::warps * Warp::keys_at_once;
  int first = (threadIdx.x / 32 * cluster.size + cluster.rank) * Warp::keys_at_once;
  const auto prefetch_turns = [&](int first_turn, int turns) {
    constexpr bool takes_runs = P::has_runs && Warp::keys_at_once == 16;
    constexpr int pieces = takes_runs ? 1 : Warp::keys_at_once;
    const int key = first + (first_turn + lane / pieces) * turn_keys + lane % pieces;
    if (lane < turns * pieces && key < end_key && (takes_runs || !P::has_runs || key % 16 == 0))
      p.prefetch_keys(head, key);
  };
  // A cache of keys is cold, and nearly all of it is older than the previous kernel.
  constexpr int early_turns = 2;
  prefetch_turns(0, early_turns);
  // A block's shared memory can be written only once it has started.
  cluster.synchronize();
  wait_for_previous_kernel(true);

  Warp warp(p, head);
  // The first keys are not held up by what a mask has to load.
  _Pragma("unroll 1") while (first < end_key) {
    warp.attend(first, end_key, [&] { prefetch_turns(1, 1); });
    do {
      first += turn_keys;
    } while (first < end_key &&
             !p.shows_any(head, 0, queries - 1, first, min(first + Warp::keys_at_once, end_key) - 1));
  }
  warp.write(of_warps + threadIdx.x / 32);
  __syncthreads();
  for (int at = threadIdx.x * 2; at < queries * width; at += P::warps * 64) {
    const Part<2> own = merged<P::warps>(of_warps + at / width * P::warps, P::warps, at % width);
    auto& part = *const_cast<Part<width>*>(cluster.in_block(of_blocks + at / width * P::warps + cluster.rank, 0));
    store_pack(part.result + at % width, bit_cast<Pack<f32, 2>>(own.result));
    if (at % width == 0) part.peak = own.peak, part.total = own.total;
  }
  if (cluster.size > 1) {
    cluster.synchronize();
  } else {
    __syncthreads();
  }
  for (int at = threadIdx.x * 2; at < queries * width && cluster.rank == 0; at += P::warps * 64) {
    const Part<2> all = merged<P::warps>(of_blocks + at / width * P::warps, cluster.size, at % width);
    const bool is_zero = p.keys() == 0 || P::is_zeroed(all.total);
    const f32 pair[2] = {is_zero ? 0 : all.result[0] / all.total, is_zero ? 0 : all.result[1] / all.total};
    p.store(head, at / width, at % width / 2, pair, p.compute(head, at / width, at % width / 2, pair));
  }
}
