// Attention that never stores its scores, and the products of the same form that make its gradient.
//
// A block has 64 queries, and walks the keys 64 at a time while the next ones are
// copied. Each query keeps its largest logit and its sum of weights so far, and rescales its result whenever the
// largest grows. The scores come out of the first product in the very layout that the second one takes. Keys that a
// mask hides from all of a block's queries are never read.
//
// A problem `P` has: Element, weighing; key_width, value_width, second_width; is_zeroed(),
// values_are_keys, favours_late_queries; queries(), keys(); q(), k(), v(), and q2() and k2() for a second product;
// shows_any(), shows_all() and logit(); compute() and store(), two lanes wide.
#pragma once

#include "tiles.cuh"

enum class Weighing { softmax, as_given, statistics };

constexpr int block_threads = 128;
constexpr int block_rows = 64;
constexpr int key_block = 64;

// One side of a product of queries and keys, or the values.
template <int Width>
struct Rows {
  static constexpr int steps = (Width + 15) / 16;
  static constexpr int panels = (Width + 63) / 64;
  static constexpr int bytes = panels * panel_bytes;

  template <class RowAt>
  static DEVICE void copy(u32 to, int first, int count, RowAt row_at) {
    UNROLLED for (int i = 0; i < key_block; i += block_threads / 8) {
      const int row = first + i + threadIdx.x / 8;
      UNROLLED for (int panel = 0; panel < panels; ++panel) {
        const int column = panel * 64 + threadIdx.x % 8 * 8;
        if (Width % 64 != 0 && column >= steps * 16) continue;
        copy_async(to + panel * panel_bytes + i * row_bytes + swizzled(threadIdx.x / 8, threadIdx.x % 8),
                   row_at(min(row, count - 1)) + column, row < count && (Width % 16 == 0 || column < Width));
      }
    }
  }

  template <class T>
  static DEVICE void multiply(T type, f32 (&scores)[32], u32 queries, u32 keys) {
    UNROLLED for (int step = 0; step < steps; ++step)
        multiply_step(type, scores, queries + step / 4 * panel_bytes, keys + step / 4 * panel_bytes, step % 4);
  }
};

// Of a lane's two queries.
struct RunningSoftmax {
  f32 peak[2] = {minus_infinity(), minus_infinity()};
  f32 total[2] = {};

  template <int Panels>
  DEVICE void weigh(f32 (&logits)[32], f32 (&result)[Panels][32]) {
    f32 largest[2] = {peak[0], peak[1]};
    UNROLLED for (int i = 0; i < 32; ++i) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], logits[i]);
    f32 shift[2], rescale[2];
    UNROLLED for (int row = 0; row < 2; ++row) {
      largest[row] = across_row<4>(largest[row], [](f32 a, f32 b) { return fmaxf(a, b); });
      // Keys that are all masked so far must weigh 0, not NaN.
      shift[row] = largest[row] == minus_infinity() ? 0 : largest[row];
      rescale[row] = quick_exp(peak[row] - shift[row]);
      peak[row] = largest[row];
      total[row] *= rescale[row];
    }
    UNROLLED for (int i = 0; i < 32; ++i) total[i / 2 % 2] += logits[i] = quick_exp(logits[i] - shift[i / 2 % 2]);
    UNROLLED for (int i = 0; i < Panels * 32; ++i) result[i / 32][i % 32] *= rescale[i / 2 % 2];
  }
};

template <class P, int Panels>
DEVICE void finish_query(const P& p, int head, int query, int row, const RunningSoftmax& softmax,
                         const f32 (&result)[Panels][32]) {
  const f32 total = across_row<4>(softmax.total[row], [](f32 a, f32 b) { return a + b; });
  if (query >= p.queries()) return;
  if constexpr (P::weighing == Weighing::statistics) {
    // A query that sees nothing has the total that exp(-inf + inf) would give it.
    const f32 pair[2] = {softmax.peak[row], total + (softmax.peak[row] - softmax.peak[row])};
    if (threadIdx.x % 4 == 0) p.store(head, query, 0, pair, p.compute(head, query, 0, pair));
  } else {
    const bool is_zero = p.keys() == 0 || P::is_zeroed(total);
    const f32 scale = P::weighing == Weighing::softmax ? 1 / total : 1;
    UNROLLED for (int i = 0; i < P::value_width / 8; ++i) {
      const f32* sums = result[i / 8] + i % 8 * 4 + 2 * row;
      const f32 pair[2] = {is_zero ? 0 : sums[0] * scale, is_zero ? 0 : sums[1] * scale};
      const int group = i * 4 + threadIdx.x % 4;
      p.store(head, query, group, pair, p.compute(head, query, group, pair));
    }
  }
}

template <class P>
DEVICE void attention(const P& p) {
  using Keys = Rows<P::key_width>;
  using Second = Rows<P::second_width>;
  using Values = Rows<P::value_width>;
  constexpr bool has_values = P::weighing != Weighing::statistics;
  constexpr bool copies_values = has_values && !P::values_are_keys;
  constexpr int values_at = copies_values ? Keys::bytes + Second::bytes : 0;
  constexpr int stage_bytes = Keys::bytes + Second::bytes + (copies_values ? Values::bytes : 0);
  // The blocks of this many heads run together: the longest first, and near enough to share their keys in the cache.
  constexpr u32 band = 32;
  const typename P::Element type{};
  extern __shared__ __align__(1024) u8 shared[];
  const u32 queries = shared_address(shared);
  const auto stage_of = [&](int first_key) {
    return queries + Keys::bytes + Second::bytes + u32(first_key) / key_block % 2 * stage_bytes;
  };

  const u32 blocks = (p.queries() + block_rows - 1) / block_rows;
  const u32 band_start = blockIdx.x / (band * blocks) * band;
  const u32 band_heads = min(band, gridDim.x / blocks - band_start);
  const u32 in_band = blockIdx.x - band_start * blocks;
  const int head = band_start + in_band % band_heads;
  const int first_query =
      (P::favours_late_queries ? blocks - 1 - in_band / band_heads : in_band / band_heads) * block_rows;
  const int last_query = min(first_query + block_rows, p.queries()) - 1;
  const int lane = threadIdx.x % 32;
  // A lane works on two queries, 8 apart.
  const int upper = first_query + threadIdx.x / 32 * 16 + lane / 4;
  const int mine[2] = {min(upper, last_query), min(upper + 8, last_query)};

  const auto is_seen = [&](int first) {
    return first < p.keys() && p.shows_any(head, first_query, last_query, first, min(first + key_block, p.keys()) - 1);
  };
  const auto copy_keys = [&](int first) {
    Keys::copy(stage_of(first), first, p.keys(), [&](int key) { return p.k(head, key); });
    if constexpr (P::second_width > 0)
      Second::copy(stage_of(first) + Keys::bytes, first, p.keys(), [&](int key) { return p.k2(head, key); });
    if constexpr (copies_values)
      Values::copy(stage_of(first) + values_at, first, p.keys(), [&](int key) { return p.v(head, key); });
    commit_copies();
  };

  wait_for_previous_kernel();
  // What the masks leave is one run of keys.
  int first = 0;
  while (first < p.keys() && !is_seen(first)) first += key_block;
  bool has_more = first < p.keys();
  if (has_more) {
    Keys::copy(queries, first_query, p.queries(), [&](int query) { return p.q(head, query); });
    if constexpr (P::second_width > 0)
      Second::copy(queries + Keys::bytes, first_query, p.queries(), [&](int query) { return p.q2(head, query); });
    copy_keys(first);
  }

  RunningSoftmax softmax;
  f32 result[Values::panels][32] = {};
  _Pragma("unroll 1") for (; has_more; first += key_block) {
    await_copies<0>();
    publish_copies();
    __syncthreads();
    f32 scores[32] = {}, second_scores[32] = {};
    pin(scores);
    if constexpr (P::second_width > 0) pin(second_scores);
    begin_products();
    Keys::multiply(type, scores, queries, stage_of(first));
    Second::multiply(type, second_scores, queries + Keys::bytes, stage_of(first) + Keys::bytes);
    commit_products();
    has_more = is_seen(first + key_block);
    if (has_more) copy_keys(first + key_block);
    await_products<0>();
    pin(scores);
    if constexpr (P::second_width > 0) pin(second_scores);

    const auto make_logits = [&](bool is_inside) {
      UNROLLED for (int i = 0; i < 32; ++i) {
        const int key = first + lane % 4 * 2 + (i / 4 * 8 + i % 2);
        const f32 logit = p.logit(head, mine[i / 2 % 2], is_inside ? key : min(key, p.keys() - 1), scores[i],
                                  second_scores[i], is_inside);
        scores[i] = is_inside || key < p.keys() ? logit : P::weighing == Weighing::as_given ? 0 : minus_infinity();
      }
    };
    const bool is_inside =
        first + key_block <= p.keys() && p.shows_all(head, first_query, last_query, first, first + key_block - 1);
    if (is_inside) {
      make_logits(true);
    } else {
      make_logits(false);
    }
    if constexpr (P::weighing != Weighing::as_given) softmax.weigh(scores, result);

    if constexpr (has_values) {
      u32 weights[4][4];
      UNROLLED for (int i = 0; i < 16; ++i) weights[i / 4][i % 4] = pack_pair(type, scores[2 * i], scores[2 * i + 1]);
      pin(weights);
      pin(result);
      begin_products();
      UNROLLED for (int i = 0; i < 4 * Values::panels; ++i)
          multiply_step(type, result[i / 4], weights[i % 4], stage_of(first) + values_at + i / 4 * panel_bytes, i % 4);
      commit_products();
      await_products<0>();
      pin(result);
    }
  }
  UNROLLED for (int row = 0; row < 2; ++row) finish_query(p, head, upper + 8 * row, row, softmax, result);
}
