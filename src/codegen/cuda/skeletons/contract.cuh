// Matrix products and convolutions, on any GPU and for any size.
//
// A block computes one tile of the result. The operands pass through a ring of stages in shared memory. Each is
// contiguous along the depth, or across it. Where tiles are too few to fill the GPU, the blocks of a cluster split the
// depth (split-K), and add their parts through each other's shared memory. The finished tile goes through shared memory
// to the epilogue, which so reads and writes whole rows.
//
// A problem `P` has: Element, Sum, is_f8; tile_rows, tile_columns, stages, threads, lanes, epilogue_round; is_batched,
// has_constant_rhs, lhs_depth_is_outer, rhs_depth_is_outer; batches(), rows(), columns(), depth(); lhs(), lhs_exists(),
// rhs(); compute() and store(); has_blocks, with Format if so; rhs_scale(); has_experts, runs and starts(); and on
// Hopper, multiply_async().
#pragma once

#include "operands.cuh"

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
  // Whether products go on by themselves, and so are best started before a step's copies.
  static constexpr bool runs_async = true;
  // Each warp has 16 rows.
  Sum sums[count] = {};
  // Products of 8-bit floats are summed with fewer bits than f32 has, so their sums are moved out at each step.
  static constexpr bool promotes = P::is_f8;
  Sum promoted[promotes ? count : 1] = {};

  DEVICE void end_step(int, f32 scale = 1) {
    await<promotes ? 0 : stages_in_use - 1>();
    if constexpr (promotes) {
      UNROLLED for (int i = 0; i < count; ++i) promoted[i] = fmaf(sums[i], scale, promoted[i]), sums[i] = 0;
      pin(sums);
    }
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
      P::multiply_async(sums, descriptor<P::lhs_depth_is_outer>(lhs + threadIdx.x / 128 * panel_bytes, step),
                        descriptor<P::rhs_depth_is_outer>(rhs, step), true);
    }
    commit_products();
  }
#else
  static constexpr int stages_in_use = 1;

  DEVICE void start(u32 lhs, u32 rhs) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    UNROLLED for (int step = 0; step < 4; ++step) {
      u32 a[4];
      if constexpr (P::lhs_depth_is_outer) {
        load_matrices_transposed(a, lhs + warp / 4 * panel_bytes +
                                        swizzled(step * 16 + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2));
      } else {
        load_rows(a, lhs, step);
      }
      UNROLLED for (int pair = 0; pair < P::tile_columns / 16; ++pair)
          multiply_16x16<P::rhs_depth_is_outer>(typename P::Element(), sums, a, rhs, step, pair);
    }
  }
#endif

  DEVICE void write(Sum* tile, int stride) {
    await<0>();
    // Other warps may still be reading the ring.
    __syncthreads();
    if constexpr (promotes) {
      UNROLLED for (int i = 0; i < count; ++i) sums[i] = promoted[i];
    }
    write_fragments(sums, tile, stride);
  }
};

// f64 has tensor cores of its own. A warp has 16 rows, and its sums lie as those of `TensorCores` do. Any order of the
// depth will do if both operands have it, so a thread takes two neighbouring terms with one load.
template <class P>
struct DoubleCores {
  static constexpr bool runs_async = false;
  static constexpr int stages_in_use = 1;
  using Totals = int;
  Totals& totals;
  f64 sums[P::tile_columns / 2] = {};

  DEVICE void end_step(int) {}

  DEVICE void start(u32 lhs, u32 rhs) {
    const int line = threadIdx.x % 32 / 4;
    UNROLLED for (int step = 0; step < 2; ++step) {
      const auto pair_at = [&](u32 tile, int row) {
        return load_pack<2>(in_shared<f64>(tile + swizzled(row, threadIdx.x % 4 * 2 + step)));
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

// f32 means f32, so it does not go through the tensor cores. A thread has 8 rows, and a 16th of the columns.
template <class P, bool has_long_depth = false>
struct PlainCores {
  static constexpr bool runs_async = false;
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

  static DEVICE int row_of(int i) { return threadIdx.x / 16 * 8 + i; }
  // Its columns lie in fours where the depth is outermost.
  static DEVICE int column_of(int j) {
    return P::rhs_depth_is_outer ? j / 4 * 64 + threadIdx.x % 16 * 4 + j % 4 : threadIdx.x % 16 + 16 * j;
  }

  // Four terms of each line. A stage has four `pair`s of such halves.
  template <bool DepthIsOuter, int Lines, class LineOf>
  static DEVICE void load(f32 (&to)[Lines][4], u32 tile, int pair, int half, LineOf line_of) {
    UNROLLED for (int i = 0; i < Lines; ++i) {
      const u32 line = line_of(DepthIsOuter ? i / 4 * 4 : i);
      u32 address = tile + swizzled(line, 2 * pair + half);
      if constexpr (DepthIsOuter) {
        // This is `swizzled`, with constants for the row. Otherwise two instructions in five would go to addresses.
        const u32 row = 4 * half + i % 4;
        const u32 in_first_row = tile + (line / 32 * 32 + 8 * pair) * row_bytes + line % 32 / 4 * 16;
        address = (in_first_row ^ row * 16) + row * row_bytes;
      }
      const auto four = load_pack<4>(in_shared<f32>(address));
      UNROLLED for (int j = 0; j < 4; ++j)(DepthIsOuter ? to[i / 4 * 4 + j][i % 4] : to[i][j]) = four.at[j];
    }
  }

  DEVICE void multiply(u32 lhs, u32 rhs, int pair, int half) {
    f32 b[columns][4];
    load<P::rhs_depth_is_outer>(b, rhs, pair, half, column_of);
    UNROLLED for (int first = 0; first < 8; first += 4) {
      f32 a[4][4];
      load<P::lhs_depth_is_outer>(a, lhs, pair, half, [&](int i) { return row_of(first + i); });
      UNROLLED for (int i = 0; i < 4 * columns; ++i) {
        f32& sum = sums[first + i / columns][i % columns];
        UNROLLED for (int k = 0; k < 4; ++k) sum = fmaf(a[i / columns][k], b[i % columns][k], sum);
      }
    }
  }

  DEVICE void start(u32 lhs, u32 rhs) {
    _Pragma("unroll 1") for (int pair = 0; pair < 4; ++pair) {
      UNROLLED for (int half = 0; half < 2; ++half) multiply(lhs, rhs, pair, half);
    }
  }

  DEVICE void write(f32* tile, int stride) const {
    __syncthreads();
    UNROLLED for (int i = 0; i < 8; ++i) {
      UNROLLED for (int j = 0; j < columns; ++j) tile[row_of(i) * stride + column_of(j)] = sum_at(i, j);
    }
  }
};

// Each block of a cluster finishes its share of the tile's rows.
template <class P>
DEVICE void finish_tile(const P& p, const Cluster& cluster, const typename P::Sum* tile, int stride,
                        const Tile& place) {
  const int batch = place.batch, first_row = place.first_row, first_column = place.first_column;
  constexpr int groups = P::tile_columns / P::lanes;
  constexpr int threads = P::threads;
  // Every load of a round is in flight before its first store.
  constexpr int round = P::epilogue_round;
  const Cluster::Share share = cluster.share_of(P::tile_rows);
  const int end = min(share.end, end_row_of(p, place) - first_row) * groups;
  const int last_group = (p.columns() - first_column) / P::lanes - 1;

  _Pragma("unroll 1") for (int first = share.first * groups + threadIdx.x; first < end; first += round * threads) {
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
    for (int rank = cluster.after(cluster.rank); rank != cluster.rank; rank = cluster.after(rank)) {
      const auto* other = cluster.in_block(tile, rank);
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

// 128 bytes of each row and column. Quantized weights are decoded on their way in, a slab for each thread.
template <class P>
struct PlainStage {
  static constexpr int terms = stage_terms<P>;
  static constexpr int lhs_bytes = P::tile_rows * row_bytes, bytes = lhs_bytes + P::tile_columns * row_bytes;

  const P& p;
  const Tile& tile;

  DEVICE void copy_lhs(u32 to, int step) const { gather_lhs<P::threads>(p, to, tile, step); }

  DEVICE void copy_rhs(u32 to, int step) const {
    if constexpr (P::has_blocks) {
      for (int item = threadIdx.x; item < P::tile_columns * terms / 32; item += P::threads) {
        const int line = item % P::tile_columns, number = item / P::tile_columns;
        const int column = min(tile.first_column + line, p.columns() - 1);
        Slab<typename P::Format> slab;
        // Past the depth, the left operand is zeros.
        slab.load(panel_of(p, tile, column), column % P::Format::width,
                  min(step * (terms / 32) + number, p.depth() / 32 - 1));
        store_slab<typename P::Element>(slab, to, line, number);
      }
    } else {
      gather_rhs<P::threads>(p, to, tile, step);
    }
  }

  DEVICE void prefetch_rhs(int first_step, int end_step) const {
    if constexpr (P::has_blocks || P::rhs_depth_is_outer) return;
    for (int line = first_step * P::tile_columns + threadIdx.x; line < end_step * P::tile_columns; line += P::threads) {
      const int column = min(tile.first_column + line % P::tile_columns, p.columns() - 1);
      prefetch(p.rhs(tile.batch, column, line / P::tile_columns * terms));
    }
  }
};

template <class Cores, class Stage, class P>
DEVICE void contract(const P& p) {
  constexpr int ahead = P::stages - Cores::stages_in_use;
  constexpr int band = 8;
  extern __shared__ __align__(1024) u8 shared[];
  const auto lhs_of = [&](int stage) { return shared_address(shared) + stage * Stage::bytes; };
  const auto rhs_of = [&](int stage) { return lhs_of(stage) + Stage::lhs_bytes; };

  const Cluster cluster;
  const u32 number = blockIdx.x / cluster.size;
  if constexpr (P::has_experts) wait_for_previous_kernel();
  const Tile tile = P::has_experts ? expert_tile_at(p, number) : tile_at<P::tile_rows, band>(p, number);
  if (P::has_experts && tile.first_row >= tile.end_of_run) return;
  const Cluster::Share share = cluster.share_of((p.depth() + Stage::terms - 1) / Stage::terms);
  const int first_step = share.first, steps = share.end - share.first;
  const Stage copier{p, tile};
  const auto copy_lhs = [&](int step, int stage) { copier.copy_lhs(lhs_of(stage), first_step + step); };
  const auto copy_rhs = [&](int step, int stage) { copier.copy_rhs(rhs_of(stage), first_step + step); };

  // Weights do not depend on the previous kernel, so they are on their way before it ends.
  if constexpr (!P::has_constant_rhs) wait_for_previous_kernel();
  _Pragma("unroll 1") for (int step = 0; step < min(ahead, steps); ++step) copy_rhs(step, step);
  if constexpr (P::has_constant_rhs) {
    if (tile.first_row == 0) copier.prefetch_rhs(first_step + ahead, first_step + steps);
    wait_for_previous_kernel();
  }
  _Pragma("unroll 1") for (int step = 0; step < ahead; ++step) {
    if (step < steps) copy_lhs(step, step);
    commit_copies();
  }

  typename Cores::Totals totals;
  Cores cores{totals};
  _Pragma("unroll 1") for (int step = 0, read = 0, write = ahead; step < steps; ++step) {
    const f32 scale = p.rhs_scale(tile.first_column, (first_step + step) * Stage::terms);
    await_copies<ahead - 1>();
    if constexpr (Cores::runs_async) publish_copies();
    __syncthreads();
    if constexpr (Cores::runs_async) cores.start(lhs_of(read), rhs_of(read));
    if (step + ahead < steps) {
      copy_lhs(step + ahead, write);
      copy_rhs(step + ahead, write);
    }
    commit_copies();
    if constexpr (!Cores::runs_async) cores.start(lhs_of(read), rhs_of(read));
    if constexpr (P::is_f8) {
      cores.end_step(step, scale);
    } else {
      cores.end_step(step);
    }
    read = read + 1 == P::stages ? 0 : read + 1;
    write = write + 1 == P::stages ? 0 : write + 1;
  }

  // The padding keeps the rows of a fragment in different banks.
  constexpr int stride = P::tile_columns + 8;
  auto* sums = reinterpret_cast<typename P::Sum*>(shared);
  cores.write(sums, stride);
  if (cluster.size > 1) {
    cluster.synchronize();
  } else {
    __syncthreads();
  }
  finish_tile(p, cluster, sums, stride, tile);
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
