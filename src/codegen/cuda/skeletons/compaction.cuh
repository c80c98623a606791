// The two ends of a stream compaction. A warp has a block of 32 words of 32 flags. Lanes take neighbouring flags, so
// that reads and writes are coalesced, and each lane holds one of the words.
#pragma once

#include "prelude.cuh"

DEVICE i64 block_of_warp() { return i64(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32; }

// A problem `P` has: blocks() and is_set().
template <class P>
DEVICE void pack_flags(const P& p) {
  // This many loads are in flight.
  constexpr int ahead = 16;
  const int lane = threadIdx.x % 32;
  const i64 block = block_of_warp();
  wait_for_previous_kernel();
  if (block >= p.blocks()) return;
  u32 mine = 0;
  _Pragma("unroll 1") for (int first = 0; first < 32 && (block * 32 + first) * 32 < p.row_length(); first += ahead) {
    bool flags[ahead];
    UNROLLED for (int j = 0; j < ahead; ++j) {
      const i64 position = (block * 32 + first + j) * 32 + lane;
      flags[j] = p.is_set(min(position, p.row_length() - 1)) & (position < p.row_length());
    }
    UNROLLED for (int j = 0; j < ahead; ++j) {
      const u32 word = __ballot_sync(~0u, flags[j]);
      if (lane == first + j) mine = word;
    }
  }
  const u32 count = across_row<32>(u32(__popc(mine)), [](u32 a, u32 b) { return a + b; });
  p.result()[block * 33 + lane] = mine;
  if (lane == 0) p.result()[block * 33 + 32] = count;
}

// A problem `P` has: blocks(), length(), bits() and start().
template <class P>
DEVICE void flag_offsets(const P& p) {
  const int lane = threadIdx.x % 32;
  const i64 block = block_of_warp();
  wait_for_previous_kernel();
  if (block >= p.blocks()) return;
  const u32 mine = p.bits(block, lane);
  i64 next = p.start(block, 0);
  for (u32 occupied = __ballot_sync(~0u, mine != 0); occupied != 0; occupied &= occupied - 1) {
    const int number = __ffs(occupied) - 1;
    const u32 word = __shfl_sync(~0u, mine, number);
    const i64 slot = next + __popc(word & ((1u << lane) - 1));
    if ((word >> lane & 1) != 0 && u64(slot) < u64(p.length())) p.result()[slot] = (block * 32 + number) * 32 + lane;
    next += __popc(word);
  }
}
