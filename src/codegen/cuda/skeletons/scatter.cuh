// Adds rows into a table, as a graph network or an embedding's gradient does, in the order in which they come.
//
// Floats that are added in any order differ in their last bits from run to run. So each row of the table has one
// owner, a warp for each part of its columns. A block looks through all the indices, and lists in order those that
// belong to its warps. Each warp then looks through that list. A thread's atomic additions to one address keep their
// order, and need not be waited for.
//
// A problem `P` has: owners, width, part; count(); row_of(), which is negative where nothing is added; term() and
// table(). A block has 32 warps.
#pragma once

#include "prelude.cuh"

// Adds `count` updates, of which each lane names one. Those in a run for the same row are summed first.
template <class P>
DEVICE void add_updates(const P& p, i64 at, int count) {
  // This many rows are in flight.
  constexpr int ahead = 8;
  constexpr int each = P::part / 32;
  const int first_column = blockIdx.x / P::owners * P::part + threadIdx.x % 32;
  const i64 row = p.row_of(at);
  const u32 run_ends = __ballot_sync(~0u, row != __shfl_down_sync(~0u, row, 1)) | 1u << (count - 1);
  decltype(p.term(0, 0)) terms[ahead][each], sums[each];
  bool is_in_run = false;
  for (int first = 0; first < count; first += ahead) {
    UNROLLED for (int i = 0; i < ahead; ++i) {
      const i64 update = __shfl_sync(~0u, at, first + i);
      UNROLLED for (int j = 0; j < each; ++j) terms[i][j] = p.term(update, min(first_column + 32 * j, P::width - 1));
    }
    UNROLLED for (int i = 0; i < ahead && first + i < count; ++i) {
      UNROLLED for (int j = 0; j < each; ++j) sums[j] = is_in_run ? sums[j] + terms[i][j] : terms[i][j];
      is_in_run = (run_ends >> (first + i) & 1) == 0;
      if (is_in_run) continue;
      auto* const to = p.table() + __shfl_sync(~0u, row, first + i) * P::width + first_column;
      UNROLLED for (int j = 0; j < each; ++j) {
        if (first_column + 32 * j < P::width) atomicAdd(to + 32 * j, sums[j]);
      }
    }
  }
}

// An entry of the list is an update's distance from `base`, times 32, plus its warp. A warp collects its own in a queue.
template <class P>
DEVICE void add_listed_rows(const P& p, const u32* list, int size, i64 base) {
  __shared__ u32 queues[32][64];
  u32* const queue = queues[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
  int start = 0, end = 0;
  for (int first = 0; first < size || start < end; first += 32) {
    const u32 entry = list[min(first + lane, size - 1)];
    const bool is_mine = first + lane < size && entry % 32 == threadIdx.x / 32;
    const u32 mine = __ballot_sync(~0u, is_mine);
    if (is_mine) queue[(end + __popc(mine & ((1u << lane) - 1))) % 64] = entry / 32;
    end += __popc(mine);
    __syncwarp();
    if (end == start || (end - start < 32 && first + 32 < size)) continue;
    const int count = min(end - start, 32);
    add_updates(p, base + queue[(start + min(lane, count - 1)) % 64], count);
    start += count;
  }
}

template <class P>
DEVICE void add_rows(const P& p) {
  constexpr int each = 4, chunk = 1024 * each, capacity = 2 * chunk;
  constexpr i64 max_distance = 1 << 26;
  __shared__ u32 list[capacity];
  __shared__ int counts[2][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto row_at = [&](i64 first, int i) {
    const i64 at = first + (warp * each + i) * 32 + lane;
    return at < p.count() ? p.row_of(at) : -1;
  };
  wait_for_previous_kernel();
  i64 base = 0, rows[each];
  int size = 0;
  UNROLLED for (int i = 0; i < each; ++i) rows[i] = row_at(0, i);
  for (i64 first = 0; first < p.count(); first += chunk) {
    u32 matches[each], warps[each];
    int found = 0;
    UNROLLED for (int i = 0; i < each; ++i) {
      matches[i] = __ballot_sync(~0u, rows[i] >= 0 && u32(rows[i]) % P::owners == blockIdx.x % P::owners);
      warps[i] = u32(rows[i]) / P::owners % 32;
      found += __popc(matches[i]);
      rows[i] = row_at(first + chunk, i);
    }
    int* const all = counts[first / chunk % 2];
    if (lane == 0) all[warp] = found;
    __syncthreads();
    const auto sum = [](int a, int b) { return a + b; };
    int place = size + across_row<32>(lane < warp ? all[lane] : 0, sum);
    size += across_row<32>(all[lane], sum);
    UNROLLED for (int i = 0; i < each; ++i) {
      const u32 distance = first - base + (warp * each + i) * 32 + lane;
      if (matches[i] >> lane & 1) list[place + __popc(matches[i] & ((1u << lane) - 1))] = distance * 32 + warps[i];
      place += __popc(matches[i]);
    }
    if (size <= capacity - chunk && first + chunk < p.count() && first - base < max_distance) continue;
    __syncthreads();
    add_listed_rows(p, list, size, base);
    size = 0;
    base = first + chunk;
  }
}
