// Attention and its gradient's products on Hopper, in the manner of FlashAttention-3.
//
// There is one block for each SM, which goes from one block of queries to the next. A producer loads queries, keys and
// values by TMA. Each consumer has 64 of the queries. The exponentials take about as long as the products, so they
// overlap twice: consumers take turns at the tensor cores, and each weighs one block of keys while its product with
// the values before is still running.
//
// A problem `P` is as for online_softmax.cuh, and has: tile_rows, tile_columns (of keys), stages; heads(); the starts
// q_start(), k_start(), v_start(), q2_start() and k2_start(); and multiply_keys() and multiply_values().
#pragma once

#include "online_softmax.cuh"
#include "pipeline.cuh"

struct TensorMaps {
  TensorMap q, k, q2, k2, v;
};

template <class P>
struct PersistentAttention {
  static constexpr int consumers = P::tile_rows / 64, key_block = P::tile_columns;
  static constexpr int producer_registers = consumers == 2 ? 40 : 32;
  static constexpr bool has_second = P::second_width > 0, has_values = P::weighing != Weighing::statistics;
  // A panel is 64 columns of all the rows.
  static constexpr int key_panels = (P::key_width + 63) / 64, score_panels = key_panels + (P::second_width + 63) / 64;
  static constexpr int value_panels = has_values ? (P::value_width + 63) / 64 : 0;
  static constexpr int query_panel_bytes = P::tile_rows * row_bytes, key_panel_bytes = key_block * row_bytes;
  static constexpr int query_bytes = score_panels * query_panel_bytes, key_bytes = score_panels * key_panel_bytes;
  static constexpr int value_bytes = value_panels * key_panel_bytes;
  using Block = QueryBlock<P::tile_rows, key_block>;

  const P& p;
  const TensorMaps& maps;
  Ring<1, query_bytes> queries;
  Ring<P::stages, key_bytes> keys;
  Ring<P::stages, value_bytes> values;

  DEVICE PersistentAttention(const P& problem, const TensorMaps& tensor_maps, u32 memory)
      : p(problem),
        maps(tensor_maps),
        queries{memory, memory + query_bytes + P::stages * (key_bytes + value_bytes)},
        keys{memory + query_bytes, queries.barriers + queries.barrier_bytes},
        values{keys.memory + P::stages * key_bytes, keys.barriers + keys.barrier_bytes} {}

  // Under a causal mask, a head's blocks of queries make pairs of equal work from its two ends.
  template <class Visit>
  DEVICE void for_each_block(Visit visit) const {
    const u32 blocks = (p.queries() + P::tile_rows - 1) / P::tile_rows;
    const bool pairs = P::has_masks && p.heads() * blocks > gridDim.x;
    const u32 head_shares = pairs ? (blocks + 1) / 2 : blocks;
    bool is_partner = false;
    _Pragma("unroll 1") for (u32 share = blockIdx.x; share < p.heads() * head_shares;) {
      const u32 early = share % head_shares, late = blocks - 1 - early;
      visit(Block(p, share / head_shares, is_partner ? early : late));
      is_partner = pairs && !is_partner && early != late;
      if (!is_partner) share += gridDim.x;
    }
  }

  template <int Panels, class Into>
  static DEVICE void load(const Into& ring, int first_panel, int panel_stride, const TensorMap& map, i64 start,
                          int row) {
    UNROLLED for (int i = 0; i < Panels; ++i) {
      map.load(ring.address() + (first_panel + i) * panel_stride, TensorMap::strided(2 * start, 64 * i, row),
               ring.full());
    }
  }

  template <class Into, class Loads>
  static DEVICE void fill(Into& ring, int bytes, Loads loads) {
    ring.wait_until_empty();
    if (threadIdx.x == 0) {
      ring.expect_bytes(bytes);
      loads();
    }
    ring.advance();
  }

  DEVICE void produce(const Block& block) {
    constexpr int second_panels = score_panels - key_panels;
    _Pragma("unroll 1") for (int step = 0; step < block.key_blocks; ++step) {
      const int key = block.first_key + step * key_block;
      fill(keys, key_bytes, [&] {
        load<key_panels>(keys, 0, key_panel_bytes, maps.k, p.k_start(block.head), key);
        if constexpr (has_second)
          load<second_panels>(keys, key_panels, key_panel_bytes, maps.k2, p.k2_start(block.head), key);
      });
      // The first keys need not wait until the queries before these have been used.
      if (step == 0) {
        fill(queries, query_bytes, [&] {
          load<key_panels>(queries, 0, query_panel_bytes, maps.q, p.q_start(block.head), block.first);
          if constexpr (has_second)
            load<second_panels>(queries, key_panels, query_panel_bytes, maps.q2, p.q2_start(block.head), block.first);
        });
      }
      if constexpr (has_values) {
        fill(values, value_bytes,
             [&] { load<value_panels>(values, 0, key_panel_bytes, maps.v, p.v_start(block.head), key); });
      }
    }
  }

  template <int Width>
  DEVICE void start_scores(f32* scores, int consumer, int first_panel) const {
    UNROLLED for (int step = 0; step < (Width + 15) / 16; ++step) {
      const int panel = first_panel + step / 4;
      P::multiply_keys(
          scores, descriptor<false>(queries.address() + consumer * panel_bytes + panel * query_panel_bytes, step % 4),
          descriptor<false>(keys.address() + panel * key_panel_bytes, step % 4), step > 0);
    }
  }

  DEVICE void consume(const Block& block, int consumer) {
    OnlineSoftmax<P> softmax{p, block.first + consumer * 64 + int(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4)};
    f32 result[P::value_width / 2] = {};
    f32 scores[key_block / 2], second_scores[key_block / 2];
    u32 weights[key_block / 16][4];

    const auto start_keys = [&] {
      wait_for_turn(consumer);
      begin_products();
      start_scores<P::key_width>(scores, consumer, 0);
      start_scores<P::second_width>(second_scores, consumer, key_panels);
      commit_products();
    };
    const auto start_values = [&] {
      if constexpr (has_values) {
        values.wait_until_full();
        pin(result);
        begin_products();
        UNROLLED for (int i = 0; i < key_block / 16; ++i)
            P::multiply_values(result, weights[i], descriptor<true>(values.address(), i, key_panel_bytes), true);
        commit_products();
      }
    };
    const auto end_turn = [&] { give_turn_to(consumer + 1 == consumers ? 0 : consumer + 1); };
    const auto weigh = [&](int step) {
      pin(scores);
      if constexpr (has_second) pin(second_scores);
      keys.release();
      if (step + 1 == block.key_blocks) queries.release();
      softmax.weigh(block, block.first_key + step * key_block, scores, second_scores);
      pin(scores);
      // This loop also keeps ptxas from moving the exponentials below the wait for the values' product.
      if (step + 1 < block.key_blocks) keys.wait_until_full();
    };
    const auto end_values = [&] {
      if constexpr (has_values) {
        await_products<0>();
        pin(result);
        values.release();
      }
    };

    if (block.key_blocks > 0) {
      queries.wait_until_full();
      keys.wait_until_full();
      start_keys();
      end_turn();
      await_products<0>();
      weigh(0);
      if constexpr (has_values) pack_weights(typename P::Element(), weights, scores);
      _Pragma("unroll 1") for (int step = 1; step < block.key_blocks; ++step) {
        start_keys();
        start_values();
        end_turn();
        await_products<has_values ? 1 : 0>();
        weigh(step);
        end_values();
        pin(scores);
        if constexpr (has_values) pack_weights(typename P::Element(), weights, scores);
        softmax.rescale(result);
      }
      start_values();
      end_values();
    }
    softmax.finish(block.head, result);
  }
};

template <class P>
DEVICE void attention(const P& p, const TensorMaps& maps) {
  using Attention = PersistentAttention<P>;
  extern __shared__ __align__(1024) u8 shared[];
  Attention all(p, maps, shared_address(shared));
  if (threadIdx.x == 0) {
    maps.q.prefetch();
    maps.k.prefetch();
    all.queries.initialize(1, 4 * Attention::consumers);
    all.keys.initialize(1, 4 * Attention::consumers);
    all.values.initialize(1, 4 * Attention::consumers);
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (const int warpgroup = warpgroup_number(); warpgroup == 0) {
    become_producer<Attention::producer_registers>();
    if (threadIdx.x < 32) all.for_each_block([&](const auto& block) { all.produce(block); });
  } else {
    become_consumer<Attention::producer_registers, Attention::consumers>();
    if (warpgroup == Attention::consumers) give_turn_to(0);
    all.for_each_block([&](const auto& block) { all.consume(block, warpgroup - 1); });
    // The last turn that was given is taken, so that no barrier is left half full.
    if (warpgroup == 1) wait_for_turn(0);
  }
}
