// Asynchronous copies into shared memory, the matrix instructions, and clusters.
#pragma once

#include "prelude.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
template <class T>
DEVICE T* in_shared(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Operands lie in shared memory as rows of 128 bytes. Wider ones are cut into panels of 64 such rows.
constexpr int row_bytes = 128;
constexpr int panel_bytes = 64 * row_bytes;

// The pieces of a row are permuted, so that a column of pieces touches every bank. Hopper's instructions expect this.
DEVICE u32 swizzled(int row, int piece) { return row * row_bytes + (piece ^ row % 8) * 16; }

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
  }                                                                               \
  DEVICE u32 fma_pairs(type, u32 a, u32 b, u32 c) {                               \
    asm("fma.rn." #type "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));         \
    return a;                                                                     \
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

// 16 terms of a warp's 16 rows.
DEVICE void load_rows(u32 (&to)[4], u32 tile, int step) {
  load_matrices(to, tile + swizzled(threadIdx.x / 32 * 16 + threadIdx.x % 16, 2 * step + threadIdx.x % 32 / 16));
}

// 16 more columns of a warp's sums, from a right operand whose rows are its columns, or else its depth.
template <bool DepthIsOuter, class T, class Sum>
DEVICE void multiply_16x16(T type, Sum* sums, const u32 (&a)[4], u32 rhs, int step, int pair) {
  const int lane = threadIdx.x % 32;
  u32 b[4];
  if constexpr (DepthIsOuter)
    load_matrices_transposed(b,
                             rhs + pair / 4 * panel_bytes + swizzled(step * 16 + lane % 16, pair % 4 * 2 + lane / 16));
  else
    load_matrices(b, rhs + swizzled(pair * 16 + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
  multiply_16x8(type, sums + 8 * pair, a, b[0], b[1]);
  multiply_16x8(type, sums + 8 * pair + 4, a, b[2], b[3]);
}

// `multiply_step` adds 16 terms to 64 x 64 sums, 16 rows in each warp. It takes two tiles whose rows run along the
// depth, or else registers, and a tile whose depth is outermost. Those registers must be new at every use: ptxas 13.0
// overwrites them even where the next turn of a loop needs them.
template <class T>
DEVICE void multiply_step(T type, f32* sums, u32 lhs, u32 rhs, int step) {
  u32 a[4];
  load_rows(a, lhs, step);
  UNROLLED for (int pair = 0; pair < 4; ++pair) multiply_16x16<false>(type, sums, a, rhs, step, pair);
}
template <class T>
DEVICE void multiply_step(T type, f32* sums, const u32 (&a)[4], u32 rhs, int step) {
  UNROLLED for (int pair = 0; pair < 4; ++pair) multiply_16x16<true>(type, sums, a, rhs, step, pair);
}

// On Hopper, four warps multiply together, straight from shared memory, and go on while the product is computed.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define ON_HOPPER(...) asm volatile(__VA_ARGS__)

// Of the 16 terms (32 bytes) from `step` on.
template <bool DepthIsOuter>
DEVICE u64 descriptor(u32 tile, int step, int panel_stride = panel_bytes) {
  const u32 start = ((tile & 0x3ffff) >> 4) + step * (DepthIsOuter ? 16 * row_bytes : 32) / 16;
  return start | u64(DepthIsOuter ? panel_stride >> 4 : 1) << 16 | u64(8 * row_bytes >> 4) << 32 | u64(1) << 62;
}

#define EIGHT_SUMS(at)                                                                                               \
  "+f"(s[at]), "+f"(s[at + 1]), "+f"(s[at + 2]), "+f"(s[at + 3]), "+f"(s[at + 4]), "+f"(s[at + 5]), "+f"(s[at + 6]), \
      "+f"(s[at + 7])
#define MULTIPLY_64x64(type, operands, ...)                                                                    \
  asm volatile(                                                                                                \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." #type "." #type                                            \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
      "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands                                           \
      : EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24)                                           \
      : __VA_ARGS__)
#define DEFINE_STEPS(type)                                                                                     \
  DEVICE void multiply_step(type, f32* s, u32 lhs, u32 rhs, int step) {                                        \
    MULTIPLY_64x64(type, "%32, %33, 1, 1, 1, 0, 0;", "l"(descriptor<false>(lhs, step)),                        \
                   "l"(descriptor<false>(rhs, step)));                                                         \
  }                                                                                                            \
  DEVICE void multiply_step(type, f32* s, const u32(&a)[4], u32 rhs, int step) {                               \
    MULTIPLY_64x64(type, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
                   "l"(descriptor<true>(rhs, step)));                                                          \
  }
DEFINE_STEPS(f16)
DEFINE_STEPS(bf16)
#else
#define ON_HOPPER(...)
#endif

DEVICE void publish_copies() { ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory"); }
DEVICE void begin_products() { ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory"); }
DEVICE void commit_products() { ON_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory"); }
template <int Pending>
DEVICE void await_products() {
  ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving the use of a register into the time in which a product has it.
DEVICE void pin(f32& x) { ON_HOPPER("" : "+f"(x)::"memory"); }
DEVICE void pin(i32& x) { ON_HOPPER("" : "+r"(x)::"memory"); }
DEVICE void pin(u32& x) { ON_HOPPER("" : "+r"(x)::"memory"); }
template <class T, int N>
DEVICE void pin(T (&all)[N]) {
  UNROLLED for (int i = 0; i < N; ++i) pin(all[i]);
}

// Sums lie just as the left operand of another product must, so they need only be rounded.
template <class T, int Steps>
DEVICE void pack_weights(T type, u32 (&to)[Steps][4], const f32 (&sums)[8 * Steps]) {
  UNROLLED for (int i = 0; i < 4 * Steps; ++i) to[i / 4][i % 4] = pack_pair(type, sums[2 * i], sums[2 * i + 1]);
  pin(to);
}

struct Cluster {
  int size = 1;
  int rank = 0;

  struct Share {
    int first, end;
  };
  // This block's, of so many items.
  DEVICE Share share_of(u32 count) const { return {int(count * rank / size), int(count * (rank + 1) / size)}; }
  DEVICE int after(int other) const { return other + 1 == size ? 0 : other + 1; }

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

// Eight terms in f64. `upper` is of the first eight rows, and `lower` of the others.
DEVICE void multiply_16x8(f64* sums, Pack<f64, 2> upper, Pack<f64, 2> lower, Pack<f64, 2> b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(upper.at[0]), "d"(lower.at[0]), "d"(upper.at[1]), "d"(lower.at[1]), "d"(b.at[0]), "d"(b.at[1]));
#else
  UNROLLED for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
        : "d"((i % 2 == 0 ? upper : lower).at[i / 2]), "d"(b.at[i / 2]));
  }
#endif
}
