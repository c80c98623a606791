// All the steps of a recurrent layer in one persistent kernel.
//
// A block has a slice of 8 units, and keeps their weights for every gate in shared memory. In each step it multiplies
// 16 rows of the hidden state by those, with the depth split among its warps, and then runs the cell for its units.
//
// There is no barrier between steps. Each has its own place for the hidden state, which holds -0 until it is written,
// so a block polls the very values that it needs. That takes one trip through the cache, where a barrier takes three.
// It relies on a cooperative launch, in which all blocks run at once.
//
// A problem `P` has: Element; units, gates, depth, column_bytes; rows(), steps(); weights(), exchange(); first(), which
// is the state before the first step; and cell(), which gives the state after one.
#pragma once

#include "tiles.cuh"

constexpr int slice_units = 8, recurrence_rows = 16, recurrence_warps = 8;

template <class T>
DEVICE void publish(T* to, f32 value) {
  using W = typename Word<sizeof(T)>::Type;
  const W bits = bit_cast<W>(narrow<T>(value));
  *reinterpret_cast<volatile W*>(to) = bits == W(1) << (8 * sizeof(T) - 1) ? 0 : bits;
}

DEVICE Pack<u32, 4> load_afresh(const void* from) {
  Pack<u32, 4> words;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(from)
               : "memory");
  return words;
}

template <class T>
DEVICE bool is_unwritten(const Pack<u32, 4>& words) {
  bool found = false;
  UNROLLED for (int i = 0; i < 4; ++i) {
    const u32 word = words.at[i];
    found |= sizeof(T) == 4 ? word == 0x80000000 : word >> 16 == 0x8000 || u16(word) == 0x8000;
  }
  return found;
}

// Adds a warp's part of the depth to `sums`, which for each gate lie as the tensor cores have them. A thread takes 16
// bytes of two rows at a time. Any order of the depth will do, since the weights are read in the same one.
template <class P>
DEVICE void multiply_state(const P& p, const u8* weights, int step, int first_row, f32 (&sums)[P::gates][4]) {
  using Element = typename P::Element;
  constexpr int piece = 16 / sizeof(Element), pieces = P::depth / piece;
  constexpr int rounds = (pieces + 4 * recurrence_warps - 1) / (4 * recurrence_warps);
  const int line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, warp = threadIdx.x / 32;
  const auto piece_in = [&](int round) { return (round * recurrence_warps + warp) * 4 + quarter; };

  Pack<u32, 4> state[rounds][2] = {};
  for (bool waits = true; waits;) {
    waits = false;
    UNROLLED for (int i = 0; i < 2 * rounds; ++i) {
      const int row = first_row + line + i % 2 * 8;
      if (row < p.rows() && piece_in(i / 2) < pieces)
        state[i / 2][i % 2] = load_afresh(p.exchange(step, row, piece_in(i / 2) * piece));
    }
    UNROLLED for (int i = 0; i < 2 * rounds; ++i) waits |= is_unwritten<Element>(state[i / 2][i % 2]);
  }
  __syncwarp();

  UNROLLED for (int gate = 0; gate < P::gates; ++gate) {
    const auto weights_at = [&](int column, int round) {
      const u8* from = weights + (gate * slice_units + column) * P::column_bytes + piece_in(round) * 16;
      return load_pack<4>(reinterpret_cast<const u32*>(from), piece_in(round) < pieces);
    };
    if constexpr (sizeof(Element) == 2) {
      UNROLLED for (int round = 0; round < rounds; ++round) {
        const auto &upper = state[round][0].at, &lower = state[round][1].at;
        const Pack<u32, 4> b = weights_at(line, round);
        UNROLLED for (int i = 0; i < 4; i += 2) {
          const u32 a[4] = {upper[i], lower[i], upper[i + 1], lower[i + 1]};
          multiply_16x8(Element(), sums[gate], a, b.at[i], b.at[i + 1]);
        }
      }
    } else {
      f32 own[2][slice_units] = {};
      UNROLLED for (int i = 0; i < rounds * slice_units; ++i) {
        const Pack<u32, 4> b = weights_at(i % slice_units, i / slice_units);
        UNROLLED for (int j = 0; j < 8; ++j) {
          f32& sum = own[j / 4][i % slice_units];
          sum = fmaf(__uint_as_float(state[i / slice_units][j / 4].at[j % 4]), __uint_as_float(b.at[j % 4]), sum);
        }
      }
      // The four threads of a row add up their sums, and each is left with two columns.
      UNROLLED for (int half = 0; half < 2; ++half) {
        UNROLLED for (int kept = 4; kept >= 2; kept /= 2) {
          const bool is_upper = (quarter & kept / 2) != 0;
          UNROLLED for (int i = 0; i < kept; ++i) {
            const f32 low = own[half][i], high = own[half][i + kept];
            own[half][i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, kept / 2);
          }
        }
        sums[gate][2 * half] = own[half][0];
        sums[gate][2 * half + 1] = own[half][1];
      }
    }
  }
}

template <class P>
DEVICE void recur(const P& p) {
  using Element = typename P::Element;
  constexpr int piece = 16 / sizeof(Element), pieces = P::depth / piece;
  constexpr int slices = (P::units + slice_units - 1) / slice_units, cells = recurrence_rows * slice_units;
  extern __shared__ __align__(1024) u8 shared[];
  // Two sets, so that a warp may write the next while another still reads this one.
  const auto partial =
      reinterpret_cast<f32(*)[recurrence_warps][P::gates][cells]>(shared + P::gates * slice_units * P::column_bytes);
  const int items = slices * ((p.rows() + recurrence_rows - 1) / recurrence_rows);
  const int cell = threadIdx.x % cells;

  int resident = -1, turn = 0;
  // Step -1 only publishes the first state.
  for (int step = -1; step < p.steps(); ++step) {
    for (int item = blockIdx.x; item < items; item += gridDim.x, turn ^= 1) {
      const int first_unit = item % slices * slice_units, first_row = item / slices * recurrence_rows;
      if (resident != first_unit) {
        __syncthreads();
        for (int i = threadIdx.x; i < P::gates * slice_units * pieces; i += blockDim.x) {
          const int column = i / pieces, unit = min(first_unit + column % slice_units, P::units - 1);
          store_pack(reinterpret_cast<Element*>(shared + column * P::column_bytes) + i % pieces * piece,
                     load_pack<piece>(p.weights(column / slice_units, unit, i % pieces * piece)));
        }
        __syncthreads();
        resident = first_unit;
      }
      const auto multiply = [&] {
        f32 sums[P::gates][4] = {};
        multiply_state(p, shared, step, first_row, sums);
        UNROLLED for (int i = 0; i < 2 * P::gates; ++i) {
          store_pack(&partial[turn][threadIdx.x / 32][i / 2][i % 2 * cells / 2 + threadIdx.x % 32 * 2],
                     Pack<f32, 2>{{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]}});
        }
        __syncthreads();
        Pack<f32, 4> gates{};
        if (threadIdx.x >= cells) return gates;
        UNROLLED for (int i = 0; i < recurrence_warps * P::gates; ++i) gates.at[i % P::gates] +=
            partial[turn][i / P::gates][i % P::gates][cell];
        return gates;
      };
      const int row = first_row + cell / slice_units, unit = first_unit + cell % slice_units;
      const bool is_in_state = threadIdx.x < cells && row < p.rows() && unit < P::depth;
      const bool exists = is_in_state && unit < P::units;
      const int some_row = min(row, p.rows() - 1), some_unit = min(unit, P::units - 1);
      const f32 next = step < 0 ? p.first(some_row, some_unit) : p.cell(step, some_row, some_unit, exists, multiply);
      if (is_in_state && step + 1 < p.steps()) publish(p.exchange(step + 1, row, unit), exists ? next : 0);
    }
  }
}
