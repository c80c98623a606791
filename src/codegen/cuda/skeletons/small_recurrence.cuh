// All the steps of a recurrent layer whose weights fit in the registers of one block.
//
// A block has one sequence at a time, with its hidden state in shared memory, so a step takes one barrier and no trip
// through the cache. `parts` neighbouring threads share a unit, each with every so-manyth four terms of all its gates.
//
// A problem `P` is as for recurrence.cuh, and has `parts`.
#pragma once

#include "prelude.cuh"

template <class P>
DEVICE void recur(const P& p) {
  constexpr int fours = (P::depth + 4 * P::parts - 1) / (4 * P::parts);
  __shared__ Pack<f32, 4> states[2][fours * P::parts];
  const int part = threadIdx.x % P::parts, unit = min(int(threadIdx.x / P::parts), P::units - 1);
  const bool exists = part == 0 && threadIdx.x < P::units * P::parts;

  f32 weights[P::gates][fours][4];
  UNROLLED for (int i = 0; i < P::gates * fours; ++i) {
    const int term = 4 * (i % fours * P::parts + part);
    const auto loaded = load_pack<4>(p.weights(i / fours, unit, term), term < P::depth);
    UNROLLED for (int j = 0; j < 4; ++j) weights[i / fours][i % fours][j] = widen(loaded.at[j]);
  }
  for (int i = threadIdx.x; i < 2 * fours * P::parts; i += blockDim.x) states[i % 2][i / 2] = {};
  __syncthreads();

  const auto publish = [&](int step, f32 value) {
    if (exists) states[step % 2][unit / 4].at[unit % 4] = value;
    __syncthreads();
  };
  for (int row = blockIdx.x; row < p.rows(); row += gridDim.x) {
    publish(0, p.first(row, unit));
    _Pragma("unroll 1") for (int step = 0; step < p.steps(); ++step) {
      const auto multiply = [&] {
        Pack<f32, 4> sums{};
        UNROLLED for (int i = 0; i < fours; ++i) {
          const Pack<f32, 4> state = states[step % 2][i * P::parts + part];
          UNROLLED for (int j = 0; j < 4 * P::gates; ++j) {
            f32& sum = sums.at[j % P::gates];
            sum = fmaf(state.at[j / P::gates], weights[j % P::gates][i][j / P::gates], sum);
          }
        }
        UNROLLED for (int gate = 0; gate < P::gates; ++gate) sums.at[gate] =
            across_row<P::parts>(sums.at[gate], [](f32 a, f32 b) { return a + b; });
        return sums;
      };
      publish(step + 1, p.cell(step, row, unit, exists, multiply));
    }
  }
}
