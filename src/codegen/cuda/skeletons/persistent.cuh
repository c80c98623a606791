// Large products on Hopper: warp-specialised and persistent.
//
// There is one block for each SM, which goes from tile to tile. Its producer warpgroup keeps a ring of stages full,
// also across the ends of tiles. Two consumers multiply, and run the epilogue from their registers. They either share
// each tile (cooperative), which moves the fewest bytes, or take a tile each in turn (ping-pong), so that one's
// epilogue runs under the other's products. Two blocks of a cluster may have tiles one above the other, and then each
// loads half of the right operand for both (multicast).
//
// A problem `P` is as for contract.cuh, and has: takes_turns, multicast, producer_registers; lhs_feed and rhs_feed;
// lhs_start() and rhs_start(); for windows, window_of() and tap_of(); and prefetch_epilogue().
#pragma once

#include "fragments.cuh"
#include "operands.cuh"
#include "pipeline.cuh"

// How an operand reaches shared memory. The first three are by TMA.
enum class Feed { strided, interleaved, windows, gathered, decoded };

struct TensorMaps {
  TensorMap lhs, rhs;
};

template <class P>
struct PersistentProduct {
  using Element = typename P::Element;
  using Sum = typename P::Sum;
  static constexpr int lhs_bytes = P::tile_rows * row_bytes, rhs_bytes = P::tile_columns * row_bytes;
  static constexpr int tma_bytes =
      (P::lhs_feed < Feed::gathered ? lhs_bytes : 0) + (P::rhs_feed < Feed::gathered ? rhs_bytes : 0);
  static constexpr bool gathers = P::lhs_feed == Feed::gathered || P::rhs_feed == Feed::gathered;
  static constexpr bool decodes = P::rhs_feed == Feed::decoded;
  static constexpr bool is_interleaved = P::rhs_feed == Feed::interleaved || (decodes && P::lanes > 2);
  static constexpr int consumers_per_tile = P::takes_turns ? 1 : 2;
  // A consumer has so many blocks of 64 rows, and a thread so many sums in each.
  static constexpr int row_blocks = P::tile_rows / 64 / consumers_per_tile, count = P::tile_columns / 2;
  static constexpr int cluster_rows = P::tile_rows * P::multicast;
  static constexpr int band_rows = 2048;
  using Stages = Ring<P::stages, lhs_bytes + rhs_bytes>;

  const P& p;
  const TensorMaps& maps;
  Stages ring;
  const int steps = (p.depth() + stage_terms<P> - 1) / stage_terms<P>;
  // Clusters count their tiles as one.
  const u32 tiles = p.batches() * ((p.rows() + cluster_rows - 1) / cluster_rows) *
                    ((p.columns() + P::tile_columns - 1) / P::tile_columns);
  const u32 cluster = blockIdx.x / P::multicast, clusters = gridDim.x / P::multicast;
  const int rank = blockIdx.x % P::multicast;

  DEVICE Tile tile_numbered(u32 number) const {
    Tile tile = tile_at<cluster_rows, band_rows / cluster_rows>(p, number);
    tile.first_row += rank * P::tile_rows;
    return tile;
  }

  // This block's share of an operand, for all `Blocks`.
  template <Feed How, int Lines, bool DepthIsOuter, int Blocks>
  DEVICE void load(const TensorMap& map, u32 to, i64 start, int first_line, int step) const {
    const int term = step * stage_terms<P>;
    const int skipped = Blocks == 1 ? 0 : rank * (DepthIsOuter ? stage_terms<P> : Lines) / Blocks;
    to += skipped * row_bytes;
    start *= sizeof(Element);
    if constexpr (How == Feed::interleaved) {
      map.load<Blocks>(to, TensorMap::interleaved(term, first_line + skipped), ring.full());
    } else if constexpr (How == Feed::strided && DepthIsOuter) {
      UNROLLED for (int panel = 0; panel < Lines / 64; ++panel) {
        map.load<Blocks>(to + panel * panel_bytes, TensorMap::strided(start, first_line + 64 * panel, term + skipped),
                         ring.full());
      }
    } else if constexpr (How == Feed::strided) {
      map.load<Blocks>(to, TensorMap::strided(start, term, first_line + skipped), ring.full());
    }
  }

  // Fills each stage of a tile. `decode` is called between the loads and the end of each.
  template <class Decode>
  DEVICE void fill(const Tile& tile, Decode decode) {
    const i64 lhs_start = p.lhs_start(tile.batch), rhs_start = p.rhs_start(tile.batch);
    int3 window;
    if constexpr (P::lhs_feed == Feed::windows) window = p.window_of(min(tile.first_row, p.rows() - 1));
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_empty();
      const u32 lhs = ring.address(), rhs = lhs + lhs_bytes;
      if (tma_bytes > 0 && threadIdx.x == 0) {
        ring.expect_bytes(tma_bytes);
        if constexpr (P::lhs_feed == Feed::windows)
          maps.lhs.load_windows(lhs, window, P::tap_of(step * stage_terms<P>), ring.full());
        load<P::lhs_feed, P::tile_rows, P::lhs_depth_is_outer, 1>(maps.lhs, lhs, lhs_start, tile.first_row, step);
        load<P::rhs_feed, P::tile_columns, P::rhs_depth_is_outer, P::multicast>(maps.rhs, rhs, rhs_start,
                                                                                tile.first_column, step);
      }
      if constexpr (P::lhs_feed == Feed::gathered) gather_lhs<warpgroup_threads>(p, lhs, tile, step);
      if constexpr (P::rhs_feed == Feed::gathered) gather_rhs<warpgroup_threads>(p, rhs, tile, step);
      if constexpr (gathers) ring.arrive_after_copies();
      decode(rhs, step);
    }
  }

  // Each thread decodes one column, whose slabs it loads a step ahead.
  DEVICE void fill_decoding(const Tile& tile) {
    using F = typename P::Format;
    static_assert(P::tile_columns == warpgroup_threads);
    constexpr int prefetched_steps = 8;
    const int column =
        min(tile.first_column + (is_interleaved ? interleaved_column(threadIdx.x) : int(threadIdx.x)), p.columns() - 1);
    const u8* panel = panel_of(p, tile, column);
    Slab<F> next[2];
    const auto load_slabs = [&](int step) {
      // Past the depth, the left operand is zeros.
      UNROLLED for (int i = 0; i < 2; ++i) next[i].load(panel, column % F::width,
                                                        min(2 * step + i, p.depth() / 32 - 1));
    };
    load_slabs(0);
    fill(tile, [&](u32 stage, int step) {
      const Slab<F> slabs[2] = {next[0], next[1]};
      load_slabs(step + 1);
      const int ahead = (step + prefetched_steps) * (64 * F::record_bytes / F::size) + column % F::width * 128;
      if (ahead < panel_bytes_of(p)) prefetch(panel + ahead);
      UNROLLED for (int i = 0; i < 2; ++i) store_slab<Element>(slabs[i], stage, threadIdx.x, i);
      ring.arrive_after_stores();
    });
  }

  DEVICE void produce() {
    if (!gathers && !decodes && threadIdx.x != 0) return;
    _Pragma("unroll 1") for (u32 number = cluster; number < tiles; number += clusters) {
      if constexpr (decodes) {
        fill_decoding(tile_numbered(number));
      } else {
        fill(tile_numbered(number), [](u32, int) {});
      }
    }
    // A thread must outlast its copies, or they would never arrive.
    if constexpr (gathers) asm volatile("cp.async.wait_all;" ::: "memory");
  }

  DEVICE void start_step(Sum (&sums)[row_blocks * count], int first_block, bool adds) {
    ring.wait_until_full();
    if constexpr (gathers) publish_copies();
    const u32 lhs = ring.address() + first_block * panel_bytes, rhs = ring.address() + lhs_bytes;
    begin_products();
    UNROLLED for (int i = 0; i < 4; ++i) {
      UNROLLED for (int block = 0; block < row_blocks; ++block) {
        P::multiply_async(sums + block * count, descriptor<P::lhs_depth_is_outer>(lhs + block * panel_bytes, i),
                          descriptor<P::rhs_depth_is_outer>(rhs, i), adds || i > 0);
      }
    }
    commit_products();
    ring.advance();
  }

  // Calls `all_started` once the tensor cores have been given the whole tile.
  template <class Callback>
  DEVICE void multiply(Sum (&sums)[row_blocks * count], const Tile& tile, int first_block, Callback all_started) {
    Stages oldest = ring;
    if constexpr (P::is_f8) {
      // The tensor cores sum 8-bit floats with fewer bits than f32 has, so each step's sums are added up outside them.
      UNROLLED for (int i = 0; i < row_blocks * count; ++i) sums[i] = 0;
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
        Sum part[row_blocks * count];
        const f32 scale = p.rhs_scale(tile.first_column, step * stage_terms<P>);
        start_step(part, first_block, false);
        await_products<0>();
        pin(part);
        oldest.template release<P::multicast>();
        UNROLLED for (int i = 0; i < row_blocks * count; ++i) sums[i] = fmaf(part[i], scale, sums[i]);
      }
      all_started();
    } else {
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
        start_step(sums, first_block, step > 0);
        await_products<1>();
        if (step > 0) oldest.template release<P::multicast>();
      }
      all_started();
      await_products<0>();
      // This returns at once. But it is a loop, past which ptxas cannot move the epilogue up into the products.
      oldest.wait_until_full();
      pin(sums);
      oldest.template release<P::multicast>();
    }
  }

  // Registers cannot be indexed, so the sums move up after each round. Unrolling would take long to compile.
  DEVICE void finish(const Sum (&sums)[row_blocks * count], const Tile& tile, int first_block) const {
    constexpr int round = P::epilogue_round;
    const int upper_row = tile.first_row + first_block * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    Sum left[row_blocks * count];
    UNROLLED for (int i = 0; i < row_blocks * count; ++i) left[i] = sums[i];
    constexpr int unrolled = row_blocks * count > 128 ? row_blocks * count / round : 1;
    _Pragma("unroll unrolled") for (int done = 0; done < row_blocks * count; done += round) {
      finish_fragments<round, is_interleaved>(p, left, tile.batch, upper_row + done / count * 64, p.rows(),
                                              tile.first_column + done % count * 2, p.columns());
      UNROLLED for (int i = round; i < row_blocks * count; ++i) left[i - round] = left[i];
    }
  }

  // An epilogue has few loads in flight, so a residual that came from memory would hold it up.
  DEVICE void prefetch_epilogue(const Tile& tile, int first_block) const {
    constexpr int span = 32, spans = P::tile_columns / span;
    UNROLLED for (int first = 0; first < row_blocks * 64 * spans; first += warpgroup_threads) {
      const int at = first + threadIdx.x % warpgroup_threads;
      const int row = tile.first_row + first_block * 64 + at / spans, column = tile.first_column + at % spans * span;
      if (row < p.rows() && column < p.columns()) p.prefetch_epilogue(tile.batch, row, column);
    }
  }

  DEVICE void consume(int consumer) {
    const int first_block = P::takes_turns ? 0 : consumer * row_blocks;
    u32 number = cluster;
    const auto skip_others_tile = [&] {
      ring.skip(steps);
      number += clusters;
    };
    if (P::takes_turns && consumer == 1) skip_others_tile();
    _Pragma("unroll 1") for (; number < tiles; number += clusters) {
      const Tile tile = tile_numbered(number);
      prefetch_epilogue(tile, first_block);
      if (P::takes_turns && number != cluster) wait_for_turn(consumer);
      Sum sums[row_blocks * count];
      multiply(sums, tile, first_block, [&] {
        if (P::takes_turns && number + clusters < tiles) give_turn_to(1 - consumer);
      });
      finish(sums, tile, first_block);
      if constexpr (P::takes_turns) skip_others_tile();
    }
  }
};

// The depth is not 0.
template <class P>
DEVICE void persistent_contract(const P& p, const TensorMaps& maps) {
  using Product = PersistentProduct<P>;
  extern __shared__ __align__(1024) u8 shared[];
  const u32 memory = shared_address(shared);
  Product product{p, maps, {memory, memory + P::stages * (Product::lhs_bytes + Product::rhs_bytes)}};
  if (threadIdx.x == 0) {
    if constexpr (P::lhs_feed < Feed::gathered) maps.lhs.prefetch();
    if constexpr (P::rhs_feed < Feed::gathered) maps.rhs.prefetch();
    product.ring.initialize((Product::tma_bytes > 0) + (Product::gathers + Product::decodes) * warpgroup_threads,
                            4 * Product::consumers_per_tile * P::multicast);
  }
  // A block's barriers must be there before its neighbour uses them, and for as long as it does.
  const auto meet_neighbour = [] {
    if constexpr (P::multicast > 1) asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
  };
  __syncthreads();
  meet_neighbour();
  wait_for_previous_kernel();
  if (const int warpgroup = warpgroup_number(); warpgroup == 0) {
    become_producer<P::producer_registers>();
    product.produce();
    meet_neighbour();
  } else {
    become_consumer<P::producer_registers, 2>();
    product.consume(warpgroup - 1);
    meet_neighbour();
  }
}
