// Products of up to 64 columns and many rows, such as the first and last layers of a convolutional network.
//
// Each element of the left operand then serves so few sums that copying it to shared memory, once for each tap that
// sees it, would take longer than the products. So warps load it straight into the registers of the tensor cores, and
// the first-level cache holds the pixels that windows share. The whole right operand stays in shared memory. Any order
// of the depth will do if both operands have it, so a lane takes 8 neighbouring terms of every 32.
//
// A problem `P` is as for contract.cuh, with a constant depth.
#pragma once

#include "fragments.cuh"
#include "operands.cuh"

template <class P>
DEVICE void few_columns_contract(const P& p) {
  constexpr int warp_rows = 32, groups = P::tile_columns / 8;
  constexpr bool is_interleaved = P::lanes > 2 && groups >= 4;
  // `finish_fragments` takes 32 columns at a time.
  constexpr int count = groups < 4 ? 16 : 4 * groups;
  extern __shared__ __align__(16) u8 shared[];
  const int quad = threadIdx.x % 32 / 4, first_term = threadIdx.x % 4 * 8;
  const int steps = (p.depth() + 31) / 32;
  const Tile tile = tile_at<P::tile_rows, 1>(p, blockIdx.x);

  // For each step and each 8 columns, the 16 bytes of each lane.
  if constexpr (!P::has_constant_rhs) wait_for_previous_kernel();
  for (int at = threadIdx.x; at < steps * groups * 32; at += P::threads) {
    const int line = at / 32 % groups * 8 + quad, term = at / 32 / groups * 32 + first_term;
    const int column = min(is_interleaved ? interleaved_column(line) : line, p.columns() - 1);
    copy_async(shared_address(shared) + 16 * at, p.rhs(tile.batch, column, min(term, p.depth() - 8)), term < p.depth());
  }
  commit_copies();
  if constexpr (P::has_constant_rhs) wait_for_previous_kernel();
  await_copies<0>();
  __syncthreads();

  const int end_row = min(tile.first_row + P::tile_rows, p.rows());
  _Pragma("unroll 1") for (int first_row = tile.first_row + threadIdx.x / 32 * warp_rows; first_row < end_row;
                           first_row += P::threads) {
    f32 sums[2][count] = {};
    _Pragma("unroll 2") for (int step = 0; step < steps; ++step) {
      const int term = min(32 * step + first_term, p.depth() - 8);
      Pack<u32, 4> x[4];
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int row = min(first_row + 8 * i + quad, p.rows() - 1);
        x[i] = load_pack<4>(
            static_cast<const u32*>(p.lhs(tile.batch, row, term)),
            (p.depth() % 32 == 0 || 32 * step + first_term < p.depth()) & p.lhs_exists(tile.batch, row, term));
      }
      UNROLLED for (int group = 0; group < groups; ++group) {
        const auto w =
            load_pack<4>(reinterpret_cast<const u32*>(shared) + ((step * groups + group) * 32 + threadIdx.x % 32) * 4);
        UNROLLED for (int i = 0; i < 4; ++i) {
          const int upper = i % 2 * 2, word = i / 2 * 2;
          const u32 a[4] = {x[upper].at[word], x[upper + 1].at[word], x[upper].at[word + 1], x[upper + 1].at[word + 1]};
          multiply_16x8(typename P::Element(), sums[i % 2] + 4 * group, a, w.at[word], w.at[word + 1]);
        }
      }
    }
    UNROLLED for (int i = 0; i < 2; ++i) finish_fragments<count, is_interleaved>(
        p, sums[i], tile.batch, first_row + 16 * i + quad, p.rows(), 0, p.columns());
  }
}
