// What both kernels for blocks of queries do between their products, on scores that lie as the tensor cores left them.
//
// Each query keeps its largest logit and its sum of weights so far, and rescales its result whenever the largest grows.
//
// A problem `P` has: Element, weighing; key_width, value_width, second_width; is_zeroed(); queries(), keys();
// has_masks, shows_any() and shows_all(); logit() and only_scales; compute() and store().
#pragma once

#include "fragments.cuh"

enum class Weighing { softmax, as_given, statistics };

// `Rows` queries of one head, and the one run of blocks of `Keys` keys that the masks leave them. Whole warps make it.
template <int Rows, int Keys>
struct QueryBlock {
  int head, first, last;
  int first_key = 0, key_blocks = 0;

  template <class P>
  DEVICE QueryBlock(const P& p, int head_number, int number)
      : head(head_number), first(number * Rows), last(min(first + Rows, p.queries()) - 1) {
    if constexpr (!P::has_masks) key_blocks = (p.keys() + Keys - 1) / Keys;
    _Pragma("unroll 1") for (int start = 0; P::has_masks && start < p.keys(); start += 32 * Keys) {
      const int key = start + threadIdx.x % 32 * Keys;
      const u32 seen =
          __ballot_sync(~0u, key < p.keys() && p.shows_any(head, first, last, key, min(key + Keys, p.keys()) - 1));
      if (key_blocks == 0) first_key = start + (__ffs(seen) - 1) * Keys;
      key_blocks += __popc(seen);
    }
  }
};

// Of a lane's two queries, which are `upper` and the eighth after it.
template <class P>
struct OnlineSoftmax {
  const P& p;
  int upper;
  f32 peak[2] = {minus_infinity(), minus_infinity()};
  f32 total[2] = {}, kept[2] = {};

  // The logits are `factor` times the values.
  template <int Count>
  DEVICE void exponentiate(f32 (&values)[Count], f32 factor) {
    // Up to here, the rounding of a shift that is multiplied out changes no weight by more than 2^-15.
    constexpr f32 most_fused_shift = 128;
    f32 largest[2] = {values[0], values[2]}, shift[2];
    UNROLLED for (int i = 1; i < Count; ++i) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], values[i]);
    UNROLLED for (int row = 0; row < 2; ++row) {
      const f32 grown =
          fmaxf(peak[row], factor * across_row<4>(largest[row], [](f32 a, f32 b) { return fmaxf(a, b); }));
      // Keys that are all masked so far must weigh 0, not NaN.
      shift[row] = grown == minus_infinity() ? 0 : grown;
      kept[row] = quick_exp(peak[row] - shift[row]);
      peak[row] = grown;
      total[row] *= kept[row];
    }
    if (__any_sync(~0u, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > most_fused_shift)) {
      UNROLLED for (int i = 0; i < Count; ++i) values[i] = values[i] * factor - shift[i / 2 % 2];
      factor = 1;
      shift[0] = shift[1] = 0;
    }
    UNROLLED for (int i = 0; i < Count; ++i) {
      values[i] = quick_exp2(fmaf(values[i], factor * log2_e, shift[i / 2 % 2] * -log2_e));
      total[i / 2 % 2] += values[i];
    }
  }

  // Turns the scores of the keys from `first_key` on into weights.
  template <class Block, int Count>
  DEVICE void weigh(const Block& block, int first_key, f32 (&scores)[Count], const f32 (&second_scores)[Count]) {
    const auto make_logits = [&](bool is_inside) {
      UNROLLED for (int i = 0; i < Count; ++i) {
        const int key = first_key + threadIdx.x % 4 * 2 + (i / 4 * 8 + i % 2);
        const f32 logit = p.logit(block.head, min(upper + i / 2 % 2 * 8, block.last),
                                  is_inside ? key : min(key, p.keys() - 1), scores[i], second_scores[i], is_inside);
        scores[i] = is_inside || key < p.keys() ? logit : P::weighing == Weighing::as_given ? 0 : minus_infinity();
      }
    };
    const int last_key = first_key + 2 * Count - 1;
    const bool is_inside = last_key < p.keys() && p.shows_all(block.head, block.first, block.last, first_key, last_key);
    // Where logits are only scaled scores, the factor joins the one that the exponential has anyway.
    const f32 scale = P::only_scales ? p.logit(block.head, block.first, first_key, 1, 0, true) : 0;
    const bool defers_scale = is_inside && scale > 0 && scale < 1e30f;
    if (!P::only_scales && is_inside) {
      make_logits(true);
    } else if (!defers_scale) {
      make_logits(false);
    }
    if constexpr (P::weighing != Weighing::as_given) exponentiate(scores, defers_scale ? scale : 1);
  }

  // For what the last `weigh` found.
  template <int Count>
  DEVICE void rescale(f32 (&result)[Count]) const {
    if constexpr (P::weighing == Weighing::softmax) {
      UNROLLED for (int i = 0; i < Count; ++i) result[i] *= kept[i / 2 % 2];
    }
  }

  template <int Count>
  DEVICE void finish(int head, const f32 (&result)[Count]) {
    UNROLLED for (f32& each : total) each = across_row<4>(each, [](f32 a, f32 b) { return a + b; });
    if constexpr (P::weighing == Weighing::statistics) {
      UNROLLED for (int row = 0; row < 2; ++row) {
        // A query that sees nothing has the total that exp(-inf + inf) would give it.
        const f32 pair[2] = {peak[row], total[row] + (peak[row] - peak[row])};
        const int query = upper + 8 * row;
        if (threadIdx.x % 4 == 0 && query < p.queries()) p.store(head, query, 0, pair, p.compute(head, query, 0, pair));
      }
    } else {
      constexpr int padded = (P::value_width + 31) / 32 * 16;
      f32 scaled[padded];
      UNROLLED for (int row = 0; row < 2; ++row) {
        const bool is_zero = p.keys() == 0 || P::is_zeroed(total[row]);
        const f32 scale = P::weighing == Weighing::softmax ? 1 / total[row] : 1;
        UNROLLED for (int i = 0; i < padded; ++i) {
          if (i / 2 % 2 == row) scaled[i] = is_zero || i >= Count ? 0 : result[i < Count ? i : 0] * scale;
        }
      }
      finish_fragments<padded, false>(p, scaled, head, upper, p.queries(), 0, P::value_width);
    }
  }
};
