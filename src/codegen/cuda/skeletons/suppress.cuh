// Greedy non-maximum suppression. A block of 32 warps has one class of one image, and takes 32 candidates in a step.
//
// Each lane has one candidate. The warps share out the boxes that have been kept, and each also makes one row of the
// bit matrix of overlaps among the candidates. A sweep over that matrix then settles the step. The matrix of all pairs
// would take quadratic memory for every class, and mostly hold pairs of which neither box is kept.
//
// A problem `P` has: classes(); y1(), x1(), y2(), x2(); count(), limit() and threshold().
#pragma once

#include "prelude.cuh"

struct alignas(16) Box {
  f32 top, left, bottom, right;

  DEVICE f32 area() const { return (bottom - top) * (right - left); }
};

// They treat NaN as the host does.
DEVICE f32 lesser(f32 a, f32 b) { return b < a ? b : a; }
DEVICE f32 greater(f32 a, f32 b) { return a < b ? b : a; }

DEVICE f32 overlap(const Box& a, const Box& b) {
  const f32 height = greater(lesser(a.bottom, b.bottom) - greater(a.top, b.top), 0);
  const f32 shared = height * greater(lesser(a.right, b.right) - greater(a.left, b.left), 0);
  return shared > 0 ? shared / (a.area() + b.area() - shared) : 0;
}

template <class P>
DEVICE void suppress(const P& p) {
  // Kept boxes beyond these are read again from global memory.
  constexpr int cached = 2048;
  __shared__ Box cache[cached];
  __shared__ u32 covered[32];
  __shared__ u32 hidden_by[32];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const i64 image = quotient(blockIdx.x, p.classes());
  const i64 kind = modulo(blockIdx.x, p.classes());
  i64* const result = p.result() + blockIdx.x * p.row_length();
  const auto box_at = [&](i64 i) -> Box {
    const f32 y1 = p.y1(image, kind, i), y2 = p.y2(image, kind, i);
    const f32 x1 = p.x1(image, kind, i), x2 = p.x2(image, kind, i);
    return {y2 < y1 ? y2 : y1, x2 < x1 ? x2 : x1, y2 < y1 ? y1 : y2, x2 < x1 ? x1 : x2};
  };
  wait_for_previous_kernel();
  const i64 count = min(p.count(image, kind, 0), p.row_length());
  const i64 limit = p.limit(image, kind, 0);
  const f32 threshold = p.threshold(image, kind, 0);

  i64 kept = 0;
  Box following = box_at(min(i64(lane), p.row_length() - 1));
  for (i64 first = 0; first < count && kept < limit; first += 32) {
    const Box mine = following;
    following = box_at(min(first + 32 + lane, p.row_length() - 1));
    bool is_covered = first + lane >= count;
    for (int j = warp; j < int(min(kept, i64(cached))); j += 32) is_covered |= overlap(mine, cache[j]) > threshold;
    for (i64 j = cached + warp; j < kept; j += 32) is_covered |= overlap(mine, box_at(result[j])) > threshold;
    const Box other{__shfl_sync(~0u, mine.top, warp), __shfl_sync(~0u, mine.left, warp),
                    __shfl_sync(~0u, mine.bottom, warp), __shfl_sync(~0u, mine.right, warp)};
    const u32 covered_here = __ballot_sync(~0u, is_covered);
    const u32 hidden = __ballot_sync(~0u, lane == warp || overlap(mine, other) > threshold);
    if (lane == 0) {
      covered[warp] = covered_here;
      hidden_by[warp] = hidden;
    }
    __syncthreads();

    u32 chosen = 0;
    if (warp == 0) {
      u32 open = ~across_row<32>(covered[lane], [](u32 a, u32 b) { return a | b; });
      for (int room = int(min(limit - kept, i64(32))); open != 0 && room > 0; --room) {
        chosen |= open & -open;
        open &= ~hidden_by[__ffs(open) - 1];
      }
      const i64 slot = kept + __popc(chosen & ((1u << lane) - 1));
      if ((chosen >> lane & 1) != 0) {
        result[slot] = first + lane;
        if (slot < cached) cache[slot] = mine;
      }
    }
    kept += __syncthreads_count(chosen >> lane & 1);
  }
  for (i64 slot = kept + threadIdx.x; slot < p.row_length(); slot += blockDim.x) result[slot] = -1;
}
