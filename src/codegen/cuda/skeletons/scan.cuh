// One chunk of a scan: within each thread, then across a warp by shuffles, then across the warps of a block.
#pragma once

#include "prelude.cuh"

// `Threads` share the chunk, each with neighbouring elements. `carry` is the total of the chunks before, which a long
// sum keeps in f64, and afterwards includes this one.
template <int Threads, class T, int Lanes, class Carry, class Combine>
DEVICE void scan_chunk(T (&values)[Lanes], Carry& carry, Combine combine) {
  constexpr int width = Threads < 32 ? Threads : 32;
  constexpr int warps = Threads / width;
  const int lane = threadIdx.x % 32, member = lane % width;
  UNROLLED for (int i = 1; i < Lanes; ++i) values[i] = combine(values[i - 1], values[i]);

  T total = values[Lanes - 1];
  UNROLLED for (int reach = 1; reach < width; reach *= 2) {
    const T earlier = T(__shfl_sync(~0u, total, (lane - reach) & 31));
    if (member >= reach) total = combine(earlier, total);
  }
  Carry start = carry;
  T whole = width > 1 ? T(__shfl_sync(~0u, total, lane | (width - 1))) : total;
  if constexpr (warps > 1) {
    __shared__ T totals[warps];
    if (lane == 0) totals[threadIdx.x / 32] = whole;
    __syncthreads();
    T running = totals[lane % warps];
    __syncthreads();
    UNROLLED for (int reach = 1; reach < warps; reach *= 2) {
      const T earlier = T(__shfl_sync(~0u, running, (lane - reach) & 31));
      if (lane >= reach) running = combine(earlier, running);
    }
    const T before = T(__shfl_sync(~0u, running, (threadIdx.x / 32 - 1) & 31));
    if (threadIdx.x >= 32) start = combine(start, Carry(before));
    whole = T(__shfl_sync(~0u, running, warps - 1));
  }
  if constexpr (width > 1) {
    const T before = T(__shfl_sync(~0u, total, (lane - 1) & 31));
    if (member > 0) start = combine(start, Carry(before));
  }
  UNROLLED for (int i = 0; i < Lanes; ++i) values[i] = T(combine(start, Carry(values[i])));
  carry = combine(carry, Carry(whole));
}
