// Sorts and selections of 64-bit words, by bitonic networks on a tile in shared memory.
//
// In a round, each thread takes `Held` words into registers and does log2(Held) stages there, so a tile of 4096 needs
// 21 barriers for its 78 stages. Short runs share a tile. To keep k words, groups of k are sorted, and their number is
// then halved again and again: the minima of one group and the reverse of the next are the least of both. What a run
// has beyond one tile passes through a filter, which lets in only what beats the k-th word so far.
//
// A merge's block writes one tile. It finds its share of both runs by a merge-path search, and lays them out as one
// bitonic sequence. So every pass over one long row uses the whole GPU.
#pragma once

#include "prelude.cuh"

constexpr i64 padding_word = 0x7fffffffffffffffll;

DEVICE int ceil_log2(int x) { return x <= 1 ? 0 : 32 - __clz(x - 1); }

template <int Tile, int Held>
struct Network {
  static constexpr int threads = Tile / Held;
  static constexpr int held_bits = Held == 16 ? 4 : 3;
  static_assert(1 << held_bits == Held);

  // A word of padding in 16 spreads every stride over the banks.
  i64 words[Tile + Tile / 16];

  static DEVICE int padded(int i) { return i + i / 16; }
  DEVICE i64& operator[](int i) { return words[padded(i)]; }

  static DEVICE void order(i64& a, i64& b) {
    const bool swaps = b < a;
    const i64 lesser = swaps ? b : a;
    b = swaps ? a : b;
    a = lesser;
  }
  // One stage in registers.
  static DEVICE void exchange(i64 (&held)[Held], int flipped_bits) {
    UNROLLED for (int j = 0; j < Held; ++j) {
      if (j < (j ^ flipped_bits)) order(held[j], held[j ^ flipped_bits]);
    }
  }

  // The words that still take part: groups of 2^group_bits, of which one in 2^gap_bits is left.
  struct Remaining {
    int count;
    int group_bits;
    int gap_bits;

    // It is additive over indices that share no bit.
    DEVICE int place(int i) const {
      return padded((i >> group_bits << (group_bits + gap_bits)) + (i & ((1 << group_bits) - 1)));
    }
  };

  // Does the stages for `stages` bits of the index from `low` up. With `Mirrors`, the first compares a group with the
  // reverse of the next.
  template <bool Mirrors>
  DEVICE void round(const Remaining& remaining, int low, int stages) {
    if (threadIdx.x * Held < remaining.count) {
      const int low_mask = (1 << low) - 1;
      const int first = (threadIdx.x >> low << (low + held_bits)) + (threadIdx.x & low_mask);
      const int lower = remaining.place(first);
      const int upper = Mirrors ? remaining.place(first ^ low_mask) : lower;
      const auto at = [&](int j) -> i64& { return words[(j < Held / 2 ? lower : upper) + remaining.place(j << low)]; };
      i64 held[Held];
      UNROLLED for (int j = 0; j < Held; ++j) held[j] = at(j);
      UNROLLED for (int bit = held_bits - 1; bit >= 0; --bit) {
        if (Mirrors || bit < stages) exchange(held, Mirrors && bit == held_bits - 1 ? Held - 1 : 1 << bit);
      }
      UNROLLED for (int j = 0; j < Held; ++j) at(j) = held[j];
    }
    __syncthreads();
  }

  // Each group of 2^bits words is a bitonic sequence.
  DEVICE void sort_bitonic(const Remaining& remaining, int bits) {
    _Pragma("unroll 1") for (; bits > 0; bits -= held_bits)
        round<false>(remaining, max(bits - held_bits, 0), min(bits, held_bits));
  }

  // Leaves the least 2^kept_bits of each 2^run_bits words at their front, in order.
  DEVICE void keep_least(int count, int run_bits, int kept_bits) {
    if (threadIdx.x * Held < count) {
      i64* const mine = &(*this)[threadIdx.x * Held];
      i64 held[Held];
      UNROLLED for (int j = 0; j < Held; ++j) held[j] = mine[j];
      UNROLLED for (int bits = 1; bits <= held_bits; ++bits) {
        exchange(held, (1 << bits) - 1);
        UNROLLED for (int bit = held_bits - 2; bit >= 0; --bit) {
          if (bit < bits - 1) exchange(held, 1 << bit);
        }
      }
      UNROLLED for (int j = 0; j < Held; ++j) mine[j] = held[j];
    }
    __syncthreads();
    Remaining remaining{count, kept_bits, 0};
    _Pragma("unroll 1") for (int level = held_bits + 1; level <= run_bits; ++level) {
      const int low = min(level, kept_bits + 1) - held_bits;
      round<true>(remaining, low, held_bits);
      if (level > kept_bits) remaining = {remaining.count / 2, kept_bits, remaining.gap_bits + 1};
      sort_bitonic(remaining, low);
    }
  }
};

// Appends the words from `next` on that beat the last of the `kept` sorted ones, until they end or the tile may
// overflow. Gives how many words it then has. They come in any order, but no two are equal.
template <int Tile, int Held, class P>
DEVICE int filter_words(const P& p, Network<Tile, Held>& tile, int kept, i64 row, i64& next, i64 end) {
  constexpr int threads = Tile / Held;
  __shared__ int filled;
  const i64 bound = tile[kept - 1];
  if (threadIdx.x == 0) filled = kept;
  int count = kept;
  for (; next < end && count <= Tile / 2; next += Tile / 2) {
    i64 words[Held / 2];
    UNROLLED for (int j = 0; j < Held / 2; ++j) words[j] = p.word(row, min(next + j * threads + threadIdx.x, end - 1));
    __syncthreads();
    UNROLLED for (int j = 0; j < Held / 2; ++j) {
      if (words[j] < bound && next + j * threads + threadIdx.x < end) tile[atomicAdd(&filled, 1)] = words[j];
    }
    __syncthreads();
    count = filled;
  }
  return count;
}

// A problem `P` has: filters; rows(), runs(), run(), kept(), length(); width(), the power of two that a run is padded
// to, or else a whole tile; and word().
template <int Tile, int Held, class P>
DEVICE void sort_runs(const P& p) {
  using Sorter = Network<Tile, Held>;
  __shared__ Sorter tile;
  const int width_bits = ceil_log2(int(p.width()));
  const int kept = int(min(p.kept(), p.width()));
  const int kept_bits = max(ceil_log2(kept), Sorter::held_bits);
  // A tile holds the same run of neighbouring rows.
  const i64 first_row = quotient(blockIdx.x, p.runs()) * (Tile >> width_bits);
  const int rows = int(min(p.rows() - first_row, i64(Tile >> width_bits)));
  const i64 run = modulo(blockIdx.x, p.runs());
  const i64 start = run * p.run();
  const i64 end = min(start + p.run(), p.row_length());
  const int loaded = int(max(min(end - start, i64(Tile)), i64(0)));
  wait_for_previous_kernel();

  i64 words[Held];
  UNROLLED for (int j = 0; j < Held; ++j) {
    const int slot = j * Sorter::threads + threadIdx.x;
    const int row = slot >> width_bits;
    const int i = slot & ((1 << width_bits) - 1);
    words[j] = row < rows && i < loaded ? p.word(first_row + row, start + i) : padding_word;
  }
  UNROLLED for (int j = 0; j < Held; ++j) tile[j * Sorter::threads + threadIdx.x] = words[j];
  __syncthreads();

  i64 next = start + Tile;
  for (int count = Tile, run_bits = width_bits;;) {
    tile.keep_least(count, run_bits, kept_bits);
    if (!P::filters || next >= end) break;
    const int filled = filter_words(p, tile, kept, first_row, next, end);
    if (filled == kept) break;
    run_bits = max(ceil_log2(filled), kept_bits);
    count = 1 << run_bits;
    for (int slot = filled + threadIdx.x; slot < count; slot += Sorter::threads) tile[slot] = padding_word;
    __syncthreads();
  }

  const int wanted = int(min(i64(kept), p.length() - run * p.kept()));
  i64* const to = p.result() + first_row * p.length() + run * p.kept();
  for (int slot = threadIdx.x; slot < rows << kept_bits; slot += Sorter::threads) {
    const int row = slot >> kept_bits;
    const int rank = slot & ((1 << kept_bits) - 1);
    if (rank < wanted) to[row * p.length() + rank] = tile[(row << width_bits) + rank];
  }
}

// Where the run [start, middle) has got to once its merge with [middle, end) has written everything before `position`.
// A warp probes 32 places at once, so a run of a million takes four steps.
template <class P>
DEVICE i64 search_merge_path(const P& p, i64 row, i64 start, i64 middle, i64 end, i64 position) {
  i64 low = max(start, position + middle - end);
  i64 high = min(position, middle);
  while (low < high) {
    const i64 step = (high - low + 31) / 32;
    const i64 probe = low + (threadIdx.x % 32 + 1) * step - 1;
    const bool is_taken = probe < high && p.word(row, probe) <= p.word(row, position + middle - probe - 1);
    low += __popc(__ballot_sync(~0u, is_taken)) * step;
    high = min(high, low + step - 1);
  }
  return low;
}

// A problem `P` has: word() and level().
template <int Tile, int Held, class P>
DEVICE void merge_runs(const P& p) {
  using Sorter = Network<Tile, Held>;
  __shared__ Sorter tile;
  __shared__ i64 splits[2];
  const i64 tiles = (p.row_length() + Tile - 1) / Tile;
  const i64 row = quotient(blockIdx.x, tiles);
  const i64 first = modulo(blockIdx.x, tiles) * Tile;
  const int count = int(min(p.row_length() - first, i64(Tile)));
  wait_for_previous_kernel();

  const i64 run = i64(Tile) << (p.level(row, 0) & 31);
  const i64 start = first & -(2 * run);
  const i64 middle = min(start + run, p.row_length());
  if (const int warp = threadIdx.x / 32; warp < 2) {
    const i64 end = min(start + 2 * run, p.row_length());
    splits[warp] = search_merge_path(p, row, start, middle, end, first + warp * count);
  }
  __syncthreads();
  const i64 left = splits[0];
  const i64 right = first + middle - left;
  const int from_left = int(max(min(splits[1] - left, i64(count)), i64(0)));

  // The second run's share is reversed at the far end, and any gap holds the largest word.
  i64 words[Held];
  UNROLLED for (int j = 0; j < Held; ++j) {
    const int slot = j * Sorter::threads + threadIdx.x;
    const int from_end = Tile - 1 - slot;
    const bool exists = slot < from_left || from_end < count - from_left;
    words[j] = exists ? p.word(row, slot < from_left ? left + slot : right + from_end) : padding_word;
  }
  UNROLLED for (int j = 0; j < Held; ++j) tile[j * Sorter::threads + threadIdx.x] = words[j];
  __syncthreads();
  tile.sort_bitonic({Tile, 0, 0}, ceil_log2(Tile));
  for (int slot = threadIdx.x; slot < count; slot += Sorter::threads)
    p.result()[row * p.row_length() + first + slot] = tile[slot];
}
