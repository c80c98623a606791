// Adds rows into a table, as an embedding's gradient does, in the order in which they come.
//
// Floats that are added in any order differ in their last bits from run to run. So each row of the table has one
// owner, a warp for each 32 columns, which looks through all the indices for its own. A thread's atomic additions to
// one address keep their order, and need not be waited for.
//
// A problem `P` has: owners, width; count(); row_of(), which is negative where nothing is added; term() and table().
#pragma once

#include "prelude.cuh"

template <class P>
DEVICE void add_rows(const P& p) {
  // This many loads are in flight, of indices and of terms.
  constexpr int ahead = 4;
  const int column = blockIdx.x / P::owners * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  for (i64 first = 0; first < p.count(); first += 32 * ahead) {
    i64 rows[ahead];
    UNROLLED for (int i = 0; i < ahead; ++i) rows[i] = p.row_of(min(first + 32 * i + threadIdx.x % 32, p.count() - 1));
    UNROLLED for (int i = 0; i < ahead; ++i) {
      const bool exists = first + 32 * i + threadIdx.x % 32 < p.count() && rows[i] >= 0;
      for (u32 mine = __ballot_sync(~0u, exists && rows[i] % P::owners == blockIdx.x % P::owners); mine != 0;) {
        decltype(p.term(0, 0)) terms[ahead];
        u32 rest = mine;
        UNROLLED for (int j = 0; j < ahead; ++j, rest &= rest - 1) {
          if (rest != 0) terms[j] = p.term(first + 32 * i + __ffs(rest) - 1, min(column, P::width - 1));
        }
        UNROLLED for (int j = 0; j < ahead; ++j, mine &= mine - 1) {
          const i64 row = __shfl_sync(~0u, rows[i], __ffs(mine) - 1);
          if (mine != 0 && column < P::width) atomicAdd(p.table() + row * P::width + column, terms[j]);
        }
      }
    }
  }
}
