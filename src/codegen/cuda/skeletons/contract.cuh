// Matrix products and convolutions.
//
// A block computes one tile of the result. Both operands are contiguous along the depth, or for a weight's gradient
// both across it. They pass through a ring of stages in shared memory, 128 bytes of depth at a time. The problem gives
// the address of each 16-byte piece, so a convolution's windows and padding cost no copy. Where tiles are too few to
// fill the GPU, the blocks of a cluster split the depth, and add their parts through each other's shared memory. The
// finished tile goes through shared memory to the epilogue, which so reads and writes whole rows.
//
// A problem `P` has: Element, Sum, is_f8; tile_rows, tile_columns, stages, lanes, epilogue_round, has_constant_rhs,
// depth_is_outer; rows(), columns(), depth(); lhs(), lhs_exists(), rhs(); compute() and store();
// has_blocks, with Format if so; and on Hopper, multiply_async().
#pragma once

#include "blocks.cuh"
#include "tiles.cuh"

template <class Sum, int Count>
DEVICE void write_fragments(const Sum (&sums)[Count], Sum* tile, int stride) {
  Sum* first = tile + (threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) * stride + threadIdx.x % 4 * 2;
  UNROLLED for (int i = 0; i < Count; i += 2) {
    store_pack(first + i / 2 % 2 * 8 * stride + i / 4 * 8, Pack<Sum, 2>{{sums[i], sums[i + 1]}});
  }
}

template <class P>
struct TensorCores {
  static constexpr int count = P::tile_columns / 2;
  using Sum = typename P::Sum;
  using Totals = int;  // See `PlainCores`.
  Totals& totals;
  // Each warp has 16 rows.
  Sum sums[count] = {};
  // Products of 8-bit floats are summed with fewer bits than f32 has, so their sums are moved out now and then.
  static constexpr bool promotes = P::is_f8;
  Sum promoted[promotes ? count : 1] = {};

  DEVICE void end_step(int step) {
    if constexpr (promotes) {
      if (step % 8 == 7) {
        await<0>();
        UNROLLED for (int i = 0; i < count; ++i) promoted[i] += sums[i], sums[i] = 0;
        return;
      }
    }
    await<stages_in_use - 1>();
  }

  template <int Pending>
  DEVICE void await() {
    await_products<Pending>();
    if constexpr (Pending == 0) pin(sums);
  }

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  // Where the ring is long enough, one stage is still being read while the next begins.
  static constexpr int stages_in_use = P::stages > 3 ? 2 : 1;

  DEVICE void start(u32 lhs, u32 rhs) {
    begin_products();
    UNROLLED for (int step = 0; step < 4; ++step) {
      P::multiply_async(sums, descriptor<P::depth_is_outer>(lhs + threadIdx.x / 128 * panel_bytes, step),
                        descriptor<P::depth_is_outer>(rhs, step));
    }
    commit_products();
  }
#else
  static constexpr int stages_in_use = 1;

  DEVICE void start(u32 lhs, u32 rhs) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    UNROLLED for (int step = 0; step < 4; ++step) {
      u32 a[4];
      if constexpr (P::depth_is_outer) {
        load_matrices_transposed(a, lhs + warp / 4 * panel_bytes +
                                        swizzled(step * 16 + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2));
      } else {
        load_rows(a, lhs, step);
      }
      UNROLLED for (int pair = 0; pair < P::tile_columns / 16; ++pair)
          multiply_16x16<P::depth_is_outer>(typename P::Element(), sums, a, rhs, step, pair);
    }
  }
#endif

  DEVICE void write(Sum* tile, int stride) {
    await<0>();
    // Other warps may still be reading the ring.
    __syncthreads();
    if constexpr (promotes) {
      UNROLLED for (int i = 0; i < count; ++i) sums[i] += promoted[i];
    }
    write_fragments(sums, tile, stride);
  }
};

// f64 has tensor cores of its own. A warp has 16 rows, and its sums lie as those of `TensorCores` do. Any order of the
// depth will do if both operands have it, so a thread takes two neighbouring terms with one load.
template <class P>
struct DoubleCores {
  static constexpr int stages_in_use = 1;
  using Totals = int;
  Totals& totals;
  f64 sums[P::tile_columns / 2] = {};

  DEVICE void end_step(int) {}

  DEVICE void start(u32 lhs, u32 rhs) {
    const int line = threadIdx.x % 32 / 4;
    UNROLLED for (int step = 0; step < 2; ++step) {
      const auto pair_at = [&](u32 tile, int row) {
        return load_pack<2>(
            static_cast<const f64*>(__cvta_shared_to_generic(tile + swizzled(row, threadIdx.x % 4 * 2 + step))));
      };
      const auto upper = pair_at(lhs, threadIdx.x / 32 * 16 + line),
                 lower = pair_at(lhs, threadIdx.x / 32 * 16 + line + 8);
      UNROLLED for (int i = 0; i < P::tile_columns / 8; ++i)
          multiply_16x8(sums + 4 * i, upper, lower, pair_at(rhs, 8 * i + line));
    }
  }

  DEVICE void write(f64* tile, int stride) const {
    __syncthreads();
    write_fragments(sums, tile, stride);
  }
};

// f32 means f32, so it does not go through the tensor cores. A thread has 8 rows, and every 16th column.
template <class P, bool has_long_depth = false>
struct PlainCores {
  static constexpr int stages_in_use = 1;
  static constexpr int columns = P::tile_columns / 16;
  // A long depth is summed in blocks, which rounds less. `volatile` keeps their totals out of the registers.
  static constexpr int steps_per_block = 16;
  using Totals = volatile f32[has_long_depth ? 8 * columns : 1];
  Totals& totals;
  bool has_totals = false;
  f32 sums[8][columns] = {};

  DEVICE void end_step(int step) {
    if constexpr (has_long_depth) {
      if (step % steps_per_block != steps_per_block - 1) return;
      UNROLLED for (int i = 0; i < 8 * columns; ++i) {
        totals[i] = sum_at(i / columns, i % columns);
        sums[i / columns][i % columns] = 0;
      }
      has_totals = true;
    }
  }

  DEVICE f32 sum_at(int i, int j) const { return has_totals ? totals[i * columns + j] + sums[i][j] : sums[i][j]; }

  static DEVICE float4 piece_at(u32 address) { return *static_cast<const float4*>(__cvta_shared_to_generic(address)); }

  DEVICE void start(u32 lhs, u32 rhs) {
    _Pragma("unroll 2") for (int piece = 0; piece < 8; ++piece) {
      float4 b[columns];
      UNROLLED for (int j = 0; j < columns; ++j) b[j] =
          piece_at(rhs + swizzled(threadIdx.x % 16, piece) + j * 16 * row_bytes);
      UNROLLED for (int i = 0; i < 8; ++i) {
        const float4 a = piece_at(lhs + swizzled(threadIdx.x / 16 * 8 + i, piece));
        UNROLLED for (int j = 0; j < columns; ++j) {
          sums[i][j] = fmaf(a.w, b[j].w, fmaf(a.z, b[j].z, fmaf(a.y, b[j].y, fmaf(a.x, b[j].x, sums[i][j]))));
        }
      }
    }
  }

  DEVICE void write(f32* tile, int stride) const {
    __syncthreads();
    UNROLLED for (int i = 0; i < 8; ++i) {
      UNROLLED for (int j = 0; j < columns; ++j) tile[(threadIdx.x / 16 * 8 + i) * stride + threadIdx.x % 16 + 16 * j] =
          sum_at(i, j);
    }
  }
};

// Each block of a cluster finishes an equal share of the tile's rows.
template <class P>
DEVICE void finish_tile(const P& p, const Cluster& cluster, const typename P::Sum* tile, int stride, int batch,
                        int first_row, int first_column) {
  constexpr int groups = P::tile_columns / P::lanes;
  constexpr int threads = P::tile_rows * 2;
  // Every load of a round is in flight before its first store.
  constexpr int round = P::epilogue_round;
  const int share = P::tile_rows / cluster.size * groups;
  const int end = min(share * (cluster.rank + 1), (p.rows() - first_row) * groups);
  const int last_group = (p.columns() - first_column) / P::lanes - 1;

  _Pragma("unroll 1") for (int first = share * cluster.rank + threadIdx.x; first < end; first += round * threads) {
    Pack<typename P::Sum, P::lanes> sums[round];
    typename P::Result results[round];
    int rows[round], at[round], group[round];
    bool exists[round];
    UNROLLED for (int i = 0; i < round; ++i) {
      // A thread that keeps its columns loads their bias once.
      const int in_row = (threads % groups == 0 ? threadIdx.x : u32(first + i * threads)) % groups;
      exists[i] = first + i * threads < end && in_row <= last_group;
      rows[i] = u32(first + i * threads < end ? first + i * threads : first) / groups;
      group[i] = first_column / P::lanes + min(in_row, last_group);
      at[i] = rows[i] * stride + in_row * P::lanes;
      sums[i] = load_pack<P::lanes>(tile + at[i]);
    }
    for (int step = 1; step < cluster.size; ++step) {
      const auto* other = cluster.in_block(tile, (cluster.rank + step) & (cluster.size - 1));
      UNROLLED for (int i = 0; i < round; ++i) {
        const auto part = load_pack<P::lanes>(other + at[i], exists[i]);
        UNROLLED for (int lane = 0; lane < P::lanes; ++lane) sums[i].at[lane] += part.at[lane];
      }
    }
    UNROLLED for (int i = 0; i < round; ++i) results[i] = p.compute(batch, first_row + rows[i], group[i], sums[i].at);
    UNROLLED for (int i = 0; i < round; ++i) {
      if (exists[i]) p.store(batch, first_row + rows[i], group[i], sums[i].at, results[i]);
    }
  }
}

// Quantized weights are decoded on their way into the ring, a slab for each thread.
template <class P>
DEVICE void decode_stage(const P& p, u8* stage, int first_column, int first_term) {
  using F = typename P::Format;
  using Element = typename P::Element;
  constexpr int piece = 16 / sizeof(Element);
  constexpr int slabs = 8 * piece / 32;
  for (int item = threadIdx.x; item < P::tile_columns * slabs; item += P::tile_rows * 2) {
    const int column = min(first_column + item % P::tile_columns, p.columns() - 1);
    const int term = first_term + item / P::tile_columns * 32;
    Slab<F> slab;
    slab.load(static_cast<const u8*>(p.rhs(0, 0, 0)) + i64(column / F::width) * (p.depth() / F::size * F::record_bytes),
              column % F::width, min(term, p.depth() - 32) / 32);
    UNROLLED for (int i = 0; i < 32 / piece; ++i) {
      Pack<Element, piece> weights;
      UNROLLED for (int k = 0; k < piece; ++k)
          assign(weights.at[k], term < p.depth() ? slab.weight(i * piece + k) : 0.0f);
      store_pack(reinterpret_cast<Element*>(stage + swizzled(P::tile_rows + item % P::tile_columns,
                                                             item / P::tile_columns * (32 / piece) + i)),
                 weights);
    }
  }
}

template <class Cores, class P>
DEVICE void contract(const P& p) {
  constexpr int piece_elements = 16 / sizeof(typename P::Element);
  constexpr int stage_depth = 8 * piece_elements;
  constexpr int stage_bytes = (P::tile_rows + P::tile_columns) * row_bytes;
  constexpr int rows_per_pass = P::tile_rows / 4;
  constexpr int ahead = P::stages - Cores::stages_in_use;
  // Tiles go down this many rows before they move right, so that those in flight share their operands in the cache.
  constexpr int band = 8;
  extern __shared__ __align__(1024) u8 shared[];
  const u32 ring = shared_address(shared);

  const Cluster cluster;
  const u32 row_tiles = (p.rows() + P::tile_rows - 1) / P::tile_rows;
  const u32 column_tiles = (p.columns() + P::tile_columns - 1) / P::tile_columns;
  const u32 number = blockIdx.x >> (__ffs(cluster.size) - 1);
  const int batch = P::is_batched ? number / (row_tiles * column_tiles) : 0;
  const u32 in_batch = number - batch * row_tiles * column_tiles;
  const u32 band_start = in_batch / (band * column_tiles) * band;
  const u32 band_height = min(u32(band), row_tiles - band_start);
  const u32 in_band = in_batch % (band * column_tiles);
  const int first_row = (band_start + in_band % band_height) * P::tile_rows;
  const int first_column = in_band / band_height * P::tile_columns;
  const int all_steps = (p.depth() + stage_depth - 1) / stage_depth;
  const int first_step = all_steps * cluster.rank >> (__ffs(cluster.size) - 1);
  const int steps = (all_steps * (cluster.rank + 1) >> (__ffs(cluster.size) - 1)) - first_step;

  const int my_row = threadIdx.x / 8;
  const u32 my_place = ring + swizzled(my_row, threadIdx.x % 8);
  const auto depth_at = [&](int step) {
    return (first_step + step) * stage_depth + int(threadIdx.x % 8) * piece_elements;
  };
  // With the depth outermost, a row in shared memory is one term of 64 rows or columns.
  const auto copy_panels = [&](int step, u32 to, int first, int count, int limit, auto copy_piece) {
    UNROLLED for (int i = 0; i < stage_depth; i += rows_per_pass) {
      const int k = (first_step + step) * stage_depth + my_row + i;
      UNROLLED for (int panel = 0; panel < count / 64; ++panel) {
        copy_piece(to + panel * panel_bytes + i * row_bytes,
                   min(first + panel * 64 + int(threadIdx.x % 8) * 8, limit - 8), min(k, p.depth() - 1), k < p.depth());
      }
    }
  };
  const auto copy_lhs = [&](int step, int stage) {
    if constexpr (P::depth_is_outer) {
      return copy_panels(step, my_place + stage * stage_bytes, first_row, P::tile_rows, p.rows(),
                         [&](u32 to, int row, int k, bool exists) {
                           copy_async(to, p.lhs(batch, row, k), exists && p.lhs_exists(batch, row, k));
                         });
    }
    const int k = min(depth_at(step), p.depth() - piece_elements);
    UNROLLED for (int i = 0; i < P::tile_rows; i += rows_per_pass) {
      const int row = min(first_row + my_row + i, p.rows() - 1);
      const bool exists = k == depth_at(step) && first_row + my_row + i < p.rows() && p.lhs_exists(batch, row, k);
      copy_async(my_place + stage * stage_bytes + i * row_bytes, p.lhs(batch, row, k), exists);
    }
  };
  const auto copy_rhs = [&](int step, int stage) {
    if constexpr (P::depth_is_outer) {
      return copy_panels(
          step, my_place + stage * stage_bytes + P::tile_rows * row_bytes, first_column, P::tile_columns, p.columns(),
          [&](u32 to, int column, int k, bool exists) { copy_async(to, p.rhs(batch, column, k), exists); });
    }
    if constexpr (P::has_blocks)
      return decode_stage(p, shared + stage * stage_bytes, first_column, (first_step + step) * stage_depth);
    const int k = min(depth_at(step), p.depth() - piece_elements);
    UNROLLED for (int i = 0; i < P::tile_columns; i += rows_per_pass) {
      const int column = min(first_column + my_row + i, p.columns() - 1);
      copy_async(my_place + stage * stage_bytes + (P::tile_rows + i) * row_bytes, p.rhs(batch, column, k),
                 k == depth_at(step));
    }
  };

  // Weights do not depend on the previous kernel, so they are on their way before it ends.
  if constexpr (!P::has_constant_rhs) wait_for_previous_kernel();
  _Pragma("unroll 1") for (int step = 0; step < min(ahead, steps); ++step) copy_rhs(step, step);
  if constexpr (P::has_constant_rhs) {
    if (first_row == 0 && !P::has_blocks && !P::depth_is_outer) {
      for (int line = ahead * P::tile_columns + threadIdx.x; line < steps * P::tile_columns; line += blockDim.x) {
        const int column = min(first_column + line % P::tile_columns, p.columns() - 1);
        prefetch(p.rhs(batch, column, (first_step + line / P::tile_columns) * stage_depth));
      }
    }
    wait_for_previous_kernel();
  }
  _Pragma("unroll 1") for (int step = 0; step < ahead; ++step) {
    if (step < steps) copy_lhs(step, step);
    commit_copies();
  }

  typename Cores::Totals totals;
  Cores cores{totals};
  _Pragma("unroll 1") for (int step = 0, read = 0, write = ahead; step < steps; ++step) {
    await_copies<ahead - 1>();
    publish_copies();
    __syncthreads();
    cores.start(ring + read * stage_bytes, ring + read * stage_bytes + P::tile_rows * row_bytes);
    if (step + ahead < steps) {
      copy_lhs(step + ahead, write);
      copy_rhs(step + ahead, write);
    }
    commit_copies();
    cores.end_step(step);
    read = read + 1 == P::stages ? 0 : read + 1;
    write = write + 1 == P::stages ? 0 : write + 1;
  }

  // The padding keeps the rows of a fragment in different banks.
  constexpr int stride = P::tile_columns + 8;
  auto* tile = reinterpret_cast<typename P::Sum*>(shared);
  cores.write(tile, stride);
  if (cluster.size > 1) {
    cluster.synchronize();
  } else {
    __syncthreads();
  }
  finish_tile(p, cluster, tile, stride, batch, first_row, first_column);
  // A block's shared memory must outlast its readers.
  if (cluster.size > 1) cluster.synchronize();
}

// The inner loop with nothing to wait for: the limit that profiles compare with.
template <class Cores, class P>
DEVICE void multiply_alone(int steps, typename P::Sum* unused) {
  extern __shared__ __align__(1024) u8 shared[];
  // Varied, finite numbers in every type. Zeros would use less power, and so run faster.
  for (u32 i = threadIdx.x; i < (P::tile_rows + P::tile_columns) * row_bytes; i += blockDim.x)
    shared[i] = i * 2654435761u >> 24 & 0xb7;
  publish_copies();
  __syncthreads();
  typename Cores::Totals totals;
  Cores cores{totals};
  _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
    cores.start(shared_address(shared), shared_address(shared) + P::tile_rows * row_bytes);
    cores.end_step(step);
    asm volatile("" ::: "memory");
  }
  if (unused) cores.write(unused, P::tile_columns);
}
