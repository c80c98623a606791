// Warp specialisation on Hopper: a producer fills rings of shared memory, mostly by TMA, and consumers empty them.
#pragma once

#include "tiles.cuh"

constexpr int warpgroup_threads = 128;

// The shuffle tells the compiler that it is the same for a whole warp, so descriptors stay in uniform registers.
DEVICE int warpgroup_number() { return __shfl_sync(~0u, threadIdx.x / warpgroup_threads, 0); }

// The producer, which is the first warpgroup, leaves most of its registers to the consumers.
template <int Registers>
DEVICE void become_producer() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int ProducerRegisters, int Consumers>
DEVICE void become_consumer() {
  constexpr int at_launch = 512 / (Consumers + 1) / 8 * 8;
  asm volatile(
      "setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(at_launch + (at_launch - ProducerRegisters) / Consumers / 8 * 8));
}

// Consumers take turns at the tensor cores, through a named barrier each.
DEVICE void wait_for_turn(int consumer) {
  asm volatile("bar.sync %0, %1;" ::"r"(consumer + 1), "n"(2 * warpgroup_threads) : "memory");
}
DEVICE void give_turn_to(int consumer) {
  asm volatile("bar.arrive %0, %1;" ::"r"(consumer + 1), "n"(2 * warpgroup_threads) : "memory");
}

DEVICE void wait_for_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred is_over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 is_over, [%0], %1;\n"
      "@!is_over bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// A place in a ring. Each stage has two mbarriers, which say when it is full and when it is empty again. Every thread
// has a `Ring` of its own, and they all go round the same stages.
template <int Stages, int StageBytes>
struct Ring {
  static constexpr int barrier_bytes = 16 * Stages;
  u32 memory, barriers;
  u32 stage = 0, lap = 0;

  DEVICE u32 address() const { return memory + stage * StageBytes; }
  DEVICE u32 full() const { return barriers + 16 * stage; }
  DEVICE u32 empty() const { return full() + 8; }

  DEVICE void initialize(int writers, int reading_warps) const {
    UNROLLED for (int i = 0; i < 2 * Stages; ++i) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 8 * i),
                   "r"(i % 2 == 0 ? writers : reading_warps)
                   : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  DEVICE void advance() {
    if (++stage == Stages) stage = 0, lap ^= 1;
  }
  DEVICE void skip(u32 count) {
    lap ^= (stage + count) / Stages % 2;
    stage = (stage + count) % Stages;
  }

  // For the producer. A writer arrives in one of three ways.
  DEVICE void wait_until_empty() const { wait_for_phase(empty(), lap ^ 1); }
  DEVICE void expect_bytes(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
  }
  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full()) : "memory");
  }
  DEVICE void arrive_after_stores() const {
    publish_copies();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(full()) : "memory");
  }

  // For consumers. A warp tells each block that writes to the stage.
  DEVICE void wait_until_full() const { wait_for_phase(full(), lap); }
  template <int Blocks = 1>
  DEVICE void release() {
    if (const u32 block = threadIdx.x % 32; block < Blocks) {
      if constexpr (Blocks == 1) {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty()) : "memory");
      } else {
        asm volatile(
            "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
            "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(empty()),
            "r"(block)
            : "memory");
      }
    }
    advance();
  }
};

// The host makes them, in `codegen/cuda/tensor_maps.hpp` and `windows.hpp`.
struct alignas(64) TensorMap {
  u64 opaque[16];

  struct Corner {
    int at[5];
  };
  static DEVICE Corner strided(i64 start_bytes, int element, int line) {
    return {{element, line, int(start_bytes >> 4) & ((1 << 30) - 1), int(start_bytes >> 34), 0}};
  }
  static DEVICE Corner interleaved(int element, int line) { return {{element, 0, 0, 0, line / 32}}; }

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Copies a box to the same place in each of the cluster's `Blocks`. What lies outside the matrix becomes zeros.
  template <int Blocks = 1>
  DEVICE void load(u32 to, Corner corner, u32 barrier) const {
#define LOAD_BOX(multicast, mask)                                                                      \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7]" mask ";" ::"r"(to),                           \
               "l"(this), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3]),  \
               "r"(corner.at[4]), "r"(barrier), "h"(u16((1 << Blocks) - 1))                            \
               : "memory")
    if constexpr (Blocks == 1) {
      LOAD_BOX("", "");
    } else {
      LOAD_BOX(".multicast::cluster", ", %8");
    }
  }

  // The im2col mode: one tap (x, y, first channel) of the windows from this one (x, y, image) on.
  DEVICE void load_windows(u32 to, int3 window, uint3 tap, u32 barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(to),
        "l"(this), "r"(tap.z), "r"(window.x), "r"(window.y), "r"(window.z), "r"(barrier), "h"(u16(tap.x)),
        "h"(u16(tap.y))
        : "memory");
  }
};
