// Asynchronous copies into shared memory, the warp-wide matrix instructions, and clusters.
#pragma once

#include "prelude.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Copies 16 bytes, or writes zeros.
DEVICE void copy_async(u32 to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0));
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int Pending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8 x 8 matrices. Each lane gives the address of one row.
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}
DEVICE void load_matrices_transposed(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

// sums[16 x 8] += a[16 x 16] b[16 x 8]. A lane holds columns 2 * (lane % 4) and the next, of rows lane / 4 and 8 below.
#define DEFINE_MULTIPLY(type)                                                     \
  DEVICE void multiply_16x8(type, f32* sums, const u32(&a)[4], u32 b0, u32 b1) {  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type                  \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "                               \
        "{%8, %9}, {%0, %1, %2, %3};"                                             \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));          \
  }                                                                               \
  DEVICE u32 pack_pair(type, f32 low, f32 high) {                                 \
    u32 pair;                                                                     \
    asm("cvt.rn." #type "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); \
    return pair;                                                                  \
  }
DEFINE_MULTIPLY(f16)
DEFINE_MULTIPLY(bf16)

// The same with half the depth, for f32, of which the instruction reads the tf32 part.
DEVICE void multiply_16x8(f32, f32* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with twice the depth, for unsigned bytes times signed ones.
DEVICE void multiply_16x8(u8, i32* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// And for 8-bit floats.
DEVICE void multiply_16x8(u8, f32* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

struct Cluster {
  int size = 1;
  int rank = 0;

#if __CUDA_ARCH__ >= 900
  DEVICE Cluster() {
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  }
  DEVICE void synchronize() const { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
  template <class T>
  DEVICE const T* in_block(const T* local, int other) const {
    u64 remote;
    asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(other));
    return reinterpret_cast<const T*>(remote);
  }
#else
  DEVICE void synchronize() const {}
  template <class T>
  DEVICE const T* in_block(const T* local, int) const {
    return local;
  }
#endif
};
