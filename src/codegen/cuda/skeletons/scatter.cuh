// Adds rows into a table, as a graph network or an embedding's gradient does, in the order in which they come.
//
// Floats that are added in any order differ in their last bits from run to run. So each row of the table has one
// owner, a warp for each 32 of its columns. A block looks through all the indices, a segment for each warp, and lists
// in order those that belong to its warps. Each warp then looks through those lists. A thread's atomic additions to one
// address keep their order, and need not be waited for.
//
// A problem `P` has: owners, width; count(); row_of(), which is negative where nothing is added; term() and
// table(). A block has 32 warps.
#pragma once

#include "prelude.cuh"

// Without a branch, so that a warp that is alone with a crowded row can have the next under way.
DEVICE void add_if(bool holds, f32* to, f32 term) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(int(holds)), "l"(to),
               "f"(term));
}
DEVICE void add_if(bool holds, f64* to, f64 term) {
  if (holds) atomicAdd(to, term);
}

// Adds `count` updates, of which each lane names one.
template <class P>
DEVICE void add_updates(const P& p, i64 base, u32 distance, int count) {
  // This many are in flight.
  constexpr int ahead = 64 / sizeof(p.term(0, 0));
  const int wanted = blockIdx.x / P::owners * 32 + threadIdx.x % 32, column = min(wanted, P::width - 1);
  const i64 start = p.row_of(base + distance) * P::width;
  _Pragma("unroll 1") for (int first = 0; first < count; first += ahead) {
    decltype(p.term(0, 0)) terms[ahead];
    UNROLLED for (int i = 0; i < ahead; ++i) terms[i] = p.term(base + __shfl_sync(~0u, distance, first + i), column);
    UNROLLED for (int i = 0; i < ahead; ++i) add_if(first + i < count && wanted == column,
                                                    p.table() + column + __shfl_sync(~0u, start, first + i), terms[i]);
  }
}

constexpr int list_capacity = 256;

// An entry is an update's distance from the first that was looked at, times 32, plus the warp that owns it.
struct Lists {
  u32 entries[32][list_capacity];
  int sizes[32];
  u32 queues[32][64];  // For each warp, its own updates, until it has 32.
};

// Says whether the list has overflowed.
template <class P>
DEVICE bool list_segment(const P& p, Lists& lists, i64 base, u32 segment) {
  constexpr int ahead = 8;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 end = min(i64((warp + 1) * segment), p.count() - base);
  int size = 0;
  for (u32 first = warp * segment + lane; first - lane < end && size <= list_capacity; first += 32 * ahead) {
    i64 rows[ahead];
    UNROLLED for (int i = 0; i < ahead; ++i) rows[i] = p.row_of(base + min(first + 32 * i, end - 1));
    UNROLLED for (int i = 0; i < ahead; ++i) {
      const bool is_ours = first + 32 * i < end && rows[i] >= 0 && u32(rows[i]) % P::owners == blockIdx.x % P::owners;
      const u32 ours = __ballot_sync(~0u, is_ours);
      const int place = size + __popc(ours & ((1u << lane) - 1));
      if (is_ours && place < list_capacity)
        lists.entries[warp][place] = (first + 32 * i) * 32 + u32(rows[i]) / P::owners % 32;
      size += __popc(ours);
    }
  }
  lists.sizes[warp] = size;
  return size > list_capacity;
}

template <class P>
DEVICE void add_listed_rows(const P& p, Lists& lists, i64 base) {
  u32* const queue = lists.queues[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
  int start = 0, end = 0;
  _Pragma("unroll 1") for (int list = 0, first = 0; list < 32 || start < end;) {
    if (list < 32) {
      const u32 entry = lists.entries[list][first + lane];
      const bool is_mine = first + lane < lists.sizes[list] && entry % 32 == threadIdx.x / 32;
      const u32 mine = __ballot_sync(~0u, is_mine);
      if (is_mine) queue[(end + __popc(mine & ((1u << lane) - 1))) % 64] = entry / 32;
      end += __popc(mine);
      first += 32;
      if (first >= lists.sizes[list]) first = 0, ++list;
      if (end - start < 32) continue;
    }
    __syncwarp();
    const int count = min(end - start, 32);
    add_updates(p, base, queue[(start + min(lane, count - 1)) % 64], count);
    start += count;
  }
}

template <class P>
DEVICE void add_rows(const P& p) {
  __shared__ Lists lists;
  wait_for_previous_kernel();
  // Evenly spread indices half fill the lists. Where they crowd, segments shrink until they fit, and then grow again.
  const u32 longest = max(min(i64(list_capacity / 2 * P::owners), (p.count() + 1023) / 1024 * 32), i64(32));
  u32 segment = longest;
  for (i64 base = 0; base < p.count();) {
    if (__syncthreads_or(list_segment(p, lists, base, segment))) {
      segment = max(segment / 8, u32(list_capacity));
      continue;
    }
    add_listed_rows(p, lists, base);
    base += 32 * segment;
    if (__syncthreads_and(lists.sizes[threadIdx.x / 32] <= list_capacity / 4)) segment = min(2 * segment, longest);
  }
}
