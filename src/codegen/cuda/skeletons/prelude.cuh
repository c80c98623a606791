// What every kernel uses. It stands in for CUDA's headers, which would take longer to compile than the kernel.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

constexpr f32 log2_e = 1.44269504f;

// One instruction. Subnormal results become 0.
DEVICE f32 quick_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE f32 quick_exp(f32 x) { return quick_exp2(x * log2_e); }

DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

// Kahan summation. An infinite sum has lost nothing, though the difference would be NaN.
DEVICE f32 add_compensated(f32 total, f32 term, f32& lost) {
  const f32 corrected = term + lost;
  const f32 sum = total + corrected;
  const f32 error = corrected - (sum - total);
  lost = fabsf(error) < -minus_infinity() ? error : 0;
  return sum;
}

// Types that exist only in memory. In registers they are f32 or bool.
struct f16 {
  static constexpr int mantissa_bits = 10;
  u16 bits;
};
struct bf16 {
  static constexpr int mantissa_bits = 7;
  u16 bits;
};
struct flag {
  u8 bits;
};

template <class T>
DEVICE T widen(T x) {
  return x;
}
DEVICE bool widen(flag x) { return x.bits != 0; }
DEVICE f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE f32 widen(f16 x) {
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

// The bits of an f8e4m3 are those of an f16 that is 256 times smaller.
DEVICE f32 widen_float8(u32 byte) { return 256 * widen(f16{u16(i8(byte) * 128 & 0xbf80)}); }

template <class T, class From>
DEVICE void assign(T& to, From x) {
  to = x;
}
DEVICE void assign(flag& to, bool x) { to.bits = x; }
DEVICE void assign(f16& to, f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
DEVICE void assign(bf16& to, f32 x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }

// Through the conversions of pairs, which have four times the rate of those of one value.
DEVICE f32 rounded_to(bf16, f32 x) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
  return __uint_as_float(pair);
}
DEVICE f32 rounded_to(f16, f32 x) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
  return widen(f16{u16(pair)});
}

#if __CUDA_ARCH__ >= 890
// The instruction saturates, where a cast gives NaN.
DEVICE u8 float8_code(f32 x) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return u8(fabsf(x) > 464 ? pair | 0x7f : pair);
}
#endif

template <class T, class From>
DEVICE T narrow(From x) {
  T y;
  assign(y, x);
  return y;
}

template <class To, class From>
DEVICE To bit_cast(const From& x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

// Moves in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int Bytes>
struct Word {
  using Type = uint4;
};
template <>
struct Word<8> {
  using Type = uint2;
};
template <>
struct Word<4> {
  using Type = u32;
};
template <>
struct Word<2> {
  using Type = u16;
};
template <>
struct Word<1> {
  using Type = u8;
};

template <int N, class T>
DEVICE Pack<T, N> load_pack(const T* from, bool exists = true) {
  using W = typename Word<sizeof(T) * N>::Type;
  Pack<W, sizeof(T) * N / sizeof(W)> words{};
  UNROLLED for (int i = 0; i < sizeof words / sizeof(W); ++i) {
    if (exists) words.at[i] = reinterpret_cast<const W*>(from)[i];
  }
  return bit_cast<Pack<T, N>>(words);
}

template <class T, int N>
DEVICE void store_pack(T* to, const Pack<T, N>& values) {
  using W = typename Word<sizeof(T) * N>::Type;
  const auto words = bit_cast<Pack<W, sizeof(T) * N / sizeof(W)>>(values);
  UNROLLED for (int i = 0; i < sizeof words / sizeof(W); ++i) reinterpret_cast<W*>(to)[i] = words.at[i];
}

// Index arithmetic. Dividing in 64 bits is slow, and rarely needed.
DEVICE i64 quotient(i64 a, i64 d) {
  return d <= 0 ? 0 : (a | d) >> 32 == 0 ? i64(u32(a) / u32(d)) : a / d - (a % d < 0);
}
DEVICE i64 modulo(i64 a, i64 d) { return d <= 0 ? 0 : a - quotient(a, d) * d; }
DEVICE int narrow_quotient(u32 a, i64 d) { return d <= 0 || d >> 32 != 0 ? 0 : a / u32(d); }
DEVICE int narrow_modulo(u32 a, i64 d) { return d <= 0 ? 0 : a - narrow_quotient(a, d) * u32(d); }
DEVICE i64 first_not_one(i64 a, i64 b) { return a == 1 ? b : a; }

// The scalar ops that C++ spells otherwise, or leaves undefined.
template <class T>
DEVICE T minimum(T a, T b) {
  return b != b || b < a ? b : a;
}
template <class T>
DEVICE T maximum(T a, T b) {
  return b != b || b > a ? b : a;
}
DEVICE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Half the instructions of the library's, and within 1e-6. Both lie below their tangent at 0, which takes over where
// the difference from 1 would be mostly rounding.
DEVICE f32 quick_erf(f32 x) {
  const f32 t = fabsf(x);
  // A minimax fit of log2(erfc(t)) / t.
  const f32 rate =
      fmaf(fmaf(fmaf(fmaf(-0.00294418936f, t, 0.0295901493f), t, -0.148665745f), t, -0.918509321f), t, -1.62788901f);
  return copysignf(minimum(__saturatef(1.0000004f - quick_exp2(rate * t)), 1.12837917f * t), x);
}
DEVICE f32 quick_tanh(f32 x) {
  const f32 t = fabsf(x), e = quick_exp2(-2 * log2_e * t);
  return copysignf(minimum(__saturatef(__fdividef(1.0000004f - e, 1 + e)), t), x);
}
#if APPROXIMATES
#define expf quick_exp
#define erff quick_erf
#define tanhf quick_tanh
#endif

template <class T>
DEVICE T integer_div(T a, T b) {
  return b == 0 ? T(0) : T(-1) < 0 && b == T(-1) ? T(0 - u64(a)) : T(a / b);
}
template <class T>
DEVICE T integer_rem(T a, T b) {
  return b == 0 || (T(-1) < 0 && b == T(-1)) ? T(0) : T(a % b);
}
template <class T>
DEVICE T shift_left(T a, T b) {
  return u64(b) < sizeof(T) * 8 ? T(u64(a) << b) : T(0);
}
template <class T>
DEVICE T shift_right(T a, T b) {
  return u64(b) < sizeof(T) * 8 ? T(a >> b) : T(a < 1 && a != 0 ? -1 : 0);
}

struct IndexError {
  i64 site_plus_one, index, extent;

  // A thread keeps its failure until it ends. A store here would make each load wait for the check before it.
  DEVICE i64 check(i64 given, i64 limit, int site) {
    const i64 position = given < 0 ? given + limit : given;
    const bool is_inside = u64(position) < u64(limit);
    if (!is_inside && site_plus_one == 0) *this = {site + 1, given, limit};
    return is_inside ? position : 0;
  }

  // The first failure is the cause of any later ones.
  DEVICE void report(IndexError* to, i64 first_site) const {
    if (site_plus_one != 0 && static_cast<volatile IndexError*>(to)->site_plus_one == 0)
      *to = {first_site + site_plus_one, index, extent};
  }
};

// Replaces an element by `combine` of it, however many threads do so at once.
template <class T, class Combine>
DEVICE void update_atomically(T* element, Combine combine) {
  using W = typename Word<sizeof(T)>::Type;
  if constexpr (sizeof(T) == 8) {
    u64* word = reinterpret_cast<u64*>(element);
    for (u64 seen = *word, old = ~seen; seen != old;) {
      old = seen;
      seen = atomicCAS(word, old, bit_cast<u64>(narrow<T>(combine(widen(bit_cast<T>(old))))));
    }
  } else {
    u32* word = reinterpret_cast<u32*>(u64(element) & ~u64(3));
    const int shift = (u64(element) & 3) * 8;
    for (u32 seen = *word, old = ~seen; seen != old;) {
      old = seen;
      const W fresh = bit_cast<W>(narrow<T>(combine(widen(bit_cast<T>(W(old >> shift))))));
      // Most updates of a maximum change nothing.
      if (fresh == W(old >> shift) && old == *static_cast<volatile u32*>(word)) return;
      seen = atomicCAS(word, old, (old & ~(u32(W(~0)) << shift)) | u32(fresh) << shift);
    }
  }
}

// Combines a value over the `Threads` that share a row: part of a warp, or all of a block. The threads of `Rows` rows
// may take turns.
template <int Threads, int Rows = 1, class T, class Combine>
DEVICE T across_row(T value, Combine combine) {
  constexpr int warps = Threads * Rows / 32;
  UNROLLED for (int distance = (warps > 0 ? 32 : Threads * Rows) / 2; distance >= Rows; distance /= 2) {
    value = combine(value, T(__shfl_xor_sync(~0u, value, distance)));
  }
  if constexpr (warps > 1) {
    // Each call has a `Combine` of its own, and so an array of its own.
    __shared__ T partial[warps * Rows];
    if (threadIdx.x % 32 < Rows) partial[threadIdx.x / 32 * Rows + threadIdx.x % 32] = value;
    __syncthreads();
    constexpr int sharing = warps * Rows < 32 ? warps : 32 / Rows;
    value = partial[threadIdx.x % (sharing * Rows)];
    UNROLLED for (int at = 32; at < warps * Rows; at += 32) value = combine(value, partial[at + threadIdx.x % 32]);
    value = across_row<sharing, Rows>(value, combine);
  }
  return value;
}

// Programmatic dependent launch: from Hopper on, a kernel starts while the one before it still runs, and may read
// constants until it calls this. It then lets the next one start, so no more than two are resident. A short kernel lets
// it start at once, so that a product behind several of them is fetching its weights meanwhile.
DEVICE void wait_for_previous_kernel(bool is_short = false) {
#if __CUDA_ARCH__ >= 900
  if (is_short) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Biases and gains have left the cache since the last run, and would be missed at the end of a chain of dependent
// steps.
DEVICE void prefetch_small(const void* constant, int bytes) {
  if (blockIdx.x != 0) return;
  for (int at = threadIdx.x * 128; at < bytes; at += blockDim.x * 128) prefetch(static_cast<const u8*>(constant) + at);
}
