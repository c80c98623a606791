// Runs an epilogue on sums where the tensor cores left them.
//
// A thread has two rows, 8 apart, and of every 8 columns two. To load and store 16 bytes at a time it needs 8
// neighbouring columns. It gets them by a transpose within its quad, or for nothing if the right operand's columns were
// interleaved on their way to shared memory.
#pragma once

#include "prelude.cuh"

// The column that belongs in this line of an interleaved operand.
DEVICE int interleaved_column(int line) { return (line & ~30) | (line & 6) << 2 | (line & 24) >> 2; }

// Of 4 x 4 pairs.
template <class Sum>
DEVICE void transpose_in_quad(Sum (&values)[8]) {
  UNROLLED for (int bit = 1; bit <= 2; ++bit) {
    const bool is_odd = threadIdx.x & bit;
    UNROLLED for (int i = 0; i < 8; ++i) {
      if (i & 2 * bit) continue;
      const Sum received = __shfl_xor_sync(~0u, is_odd ? values[i] : values[i + 2 * bit], bit);
      values[i] = is_odd ? received : values[i];
      values[i + 2 * bit] = is_odd ? values[i + 2 * bit] : received;
    }
  }
}

// Finishes `Count` sums of each thread, which are twice as many columns. Every load is issued before the first store.
template <int Count, bool IsInterleaved, class P, class Sum>
DEVICE void finish_fragments(const P& p, const Sum* sums, int batch, int upper_row, int rows, int first_column,
                             int columns) {
  constexpr int run = P::lanes > 2 ? 8 : 2;
  constexpr int groups = run / P::lanes;
  Sum values[Count / run][run];
  UNROLLED for (int i = 0; i < Count / run; ++i) {
    UNROLLED for (int j = 0; j < run; ++j) values[i][j] = sums[i / 2 * 2 * run + j / 2 * 4 + i % 2 * 2 + j % 2];
    if constexpr (run == 8 && !IsInterleaved) transpose_in_quad(values[i]);
  }
  const int first_group = first_column / P::lanes + threadIdx.x % 4 * groups;
  const int last_group = columns / P::lanes - 1;
  const auto row_of = [&](int i) { return upper_row + i / groups % 2 * 8; };
  const auto group_of = [&](int i) { return first_group + i / groups / 2 * 4 * groups + i % groups; };
  const auto sums_of = [&](int i) { return values[i / groups] + i % groups * P::lanes; };

  typename P::Result results[Count / P::lanes];
  UNROLLED for (int i = 0; i < Count / P::lanes; ++i) {
    results[i] = p.compute(batch, min(row_of(i), rows - 1), min(group_of(i), last_group), sums_of(i));
  }
  UNROLLED for (int i = 0; i < Count / P::lanes; ++i) {
    if (row_of(i) < rows && group_of(i) <= last_group) p.store(batch, row_of(i), group_of(i), sums_of(i), results[i]);
  }
}
