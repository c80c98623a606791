// Products of a few rows, which are bound by reading the weights.
//
// There is one block for each core. It copies the rows to shared memory, normalising or rounding them on the way. Each
// warp owns one contiguous stretch of the weights, and keeps the cache ahead of its loads, starting before the previous
// kernel has ended.
//
// A problem `P` has: Element; rows, columns, depth, share; has_gain, epsilon, gain(); lhs(), weights(); compute() and
// store(), one lane wide. With quantized weights it also has Format, rounds and ways.
#pragma once

#include "blocks.cuh"

constexpr int matvec_threads = 512;
// For each warp. All of them together take a third of the second-level cache.
constexpr int prefetch_lead = 8192;

struct Prefetcher {
  const u8* start;
  i64 bytes;
  i64 done = 0;

  DEVICE void reach(i64 position) {
    for (; done < min(position + prefetch_lead, bytes); done += 32 * 128) {
      if (const i64 at = done + threadIdx.x % 32 * 128; at < bytes) prefetch(start + at);
    }
  }
};

DEVICE int warp_number() { return (blockIdx.x * matvec_threads + threadIdx.x) / 32; }

// Calls `keep(row, first, values, exists)` for each 8 elements, with whole warps.
template <class P, class Keep>
DEVICE void read_rows(const P& p, Keep keep) {
  constexpr int rounds = (P::depth / 8 + matvec_threads - 1) / matvec_threads;
  UNROLLED for (int row = 0; row < P::rows; ++row) {
    const auto first_of = [](int round) { return (round * matvec_threads + int(threadIdx.x)) * 8; };
    Pack<typename P::Element, 8> pieces[rounds];
    UNROLLED for (int i = 0; i < rounds; ++i) pieces[i] =
        load_pack<8>(p.lhs(row) + first_of(i), first_of(i) < P::depth);
    Pack<f32, 8> gains[P::has_gain ? rounds : 1];
    f32 scale = 0;
    if constexpr (P::has_gain) {
      UNROLLED for (int i = 0; i < rounds; ++i) {
        gains[i] = load_pack<8>(p.gain() + first_of(i), first_of(i) < P::depth);
        UNROLLED for (int k = 0; k < 8; ++k) scale = fmaf(widen(pieces[i].at[k]), widen(pieces[i].at[k]), scale);
      }
      if (row > 0) __syncthreads();
      scale = rsqrtf(across_row<matvec_threads>(scale, [](f32 a, f32 b) { return a + b; }) / P::depth + P::epsilon);
    }
    UNROLLED for (int i = 0; i < rounds; ++i) {
      f32 values[8];
      UNROLLED for (int k = 0; k < 8; ++k) values[k] =
          widen(pieces[i].at[k]) * (P::has_gain ? scale * gains[P::has_gain ? i : 0].at[k] : 1);
      keep(row, first_of(i), values, first_of(i) < P::depth);
    }
  }
  __syncthreads();
}

template <class P>
DEVICE void copy_rows(const P& p, typename P::Element* to) {
  read_rows(p, [&](int row, int first, const f32(&values)[8], bool exists) {
    Pack<typename P::Element, 8> piece;
    UNROLLED for (int k = 0; k < 8; ++k) assign(piece.at[k], values[k]);
    if (exists) store_pack(to + row * P::depth + first, piece);
  });
}

// Each slab becomes bytes, and has its scale and the sums of its halves in `factors`.
template <class P>
DEVICE void round_rows(const P& p, i8* codes, Pack<f32, 4>* factors) {
  read_rows(p, [&](int row, int first, const f32(&values)[8], bool exists) {
    f32 peak = 0;
    UNROLLED for (int k = 0; k < 8; ++k) peak = maximum(peak, fabsf(values[k]));
    peak = across_row<4>(peak, [](f32 a, f32 b) { return maximum(a, b); });
    const f32 inverse = peak > 1e-36f ? __fdividef(127, peak) : 0;
    Pack<i8, 8> piece;
    int sum = 0;
    UNROLLED for (int k = 0; k < 8; ++k) sum += piece.at[k] = __float2int_rn(values[k] * inverse);
    sum += __shfl_xor_sync(~0u, sum, 1);
    const int other = __shfl_xor_sync(~0u, sum, 2);
    if (exists) store_pack(codes + row * P::depth + first, piece);
    const f32 scale = peak * (1.0f / 127);
    if (exists && first % 32 == 0)
      factors[(row * P::depth + first) / 32] = {{scale, sum * scale, other * scale, (sum + other) * scale}};
  });
}

template <class P>
DEVICE void finish_column(const P& p, int column, const f32 (&sums)[P::rows]) {
  UNROLLED for (int row = 0; row < P::rows; ++row)
      p.store(0, row, column, sums + row, p.compute(0, row, column, sums + row));
}

// A warp has `share` columns, and takes them one by one. Each lane keeps one's result for the epilogue.
template <class P>
DEVICE void matvec(const P& p) {
  using Element = typename P::Element;
  constexpr int piece = 16 / sizeof(Element);
  constexpr int unroll = 8;
  extern __shared__ __align__(16) u8 shared[];
  auto* rows = reinterpret_cast<Element*>(shared);
  const int lane = threadIdx.x % 32;
  const int first = min(warp_number() * P::share, P::columns);
  const int count = min(P::share, P::columns - first);
  const Element* weights = p.weights() + i64(first) * P::depth;
  Prefetcher ahead{reinterpret_cast<const u8*>(weights), i64(count) * P::depth * i64(sizeof(Element))};
  ahead.reach(0);
  wait_for_previous_kernel();
  copy_rows(p, rows);

  f32 kept[P::rows];
  _Pragma("unroll 1") for (int column = 0; column < count; ++column) {
    f32 sums[P::rows] = {};
    _Pragma("unroll 1") for (int start = 0; start < P::depth; start += unroll * 32 * piece) {
      const i64 offset = i64(column) * P::depth + start;
      const auto exists = [&](int i) {
        return P::depth % (unroll * 32 * piece) == 0 || start + (i * 32 + lane) * piece < P::depth;
      };
      Pack<Element, piece> loaded[unroll];
      UNROLLED for (int i = 0; i < unroll; ++i) loaded[i] =
          load_pack<piece>(weights + offset + (i * 32 + lane) * piece, exists(i));
      ahead.reach(offset * sizeof(Element) + unroll * 32 * 16);
      UNROLLED for (int i = 0; i < unroll; ++i) {
        UNROLLED for (int row = 0; row < P::rows; ++row) {
          const auto x = load_pack<piece>(rows + row * P::depth + start + (i * 32 + lane) * piece, exists(i));
          UNROLLED for (int k = 0; k < piece; ++k) sums[row] = fmaf(widen(loaded[i].at[k]), widen(x.at[k]), sums[row]);
        }
      }
    }
    UNROLLED for (int row = 0; row < P::rows; ++row) {
      const f32 sum = across_row<32>(sums[row], [](f32 a, f32 b) { return a + b; });
      if (column % 32 == lane) kept[row] = sum;
    }
    if ((column % 32 == 31 || column + 1 == count) && lane <= column % 32)
      finish_column(p, first + column / 32 * 32 + lane, kept);
  }
}

DEVICE int dot_of_bytes(u32 codes, u32 row, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(row));
  return sum;
}

// `at` counts the slabs of all the rows.
template <class P>
DEVICE f32 dot_of_slab(const Slab<typename P::Format>& slab, const u8* shared, int at) {
  constexpr int groups = Slab<typename P::Format>::groups;
  f32 total = 0;
  if constexpr (P::rounds) {
    const auto x = load_pack<8>(reinterpret_cast<const u32*>(shared) + at * 8);
    const auto factors = reinterpret_cast<const Pack<f32, 4>*>(shared + P::rows * P::depth)[at];
    UNROLLED for (int group = 0; group < groups; ++group) {
      int sum = 0;
      UNROLLED for (int i = 0; i < 8 / groups; ++i) sum =
          dot_of_bytes(slab.quad(group * 4 + i), x.at[group * 4 + i], sum);
      total += sum * factors.at[0] * slab.scale(group) + factors.at[groups == 1 ? 3 : 1 + group] * slab.base(group);
    }
  } else {
    const auto x = load_pack<32>(reinterpret_cast<const typename P::Element*>(shared) + at * 32);
    UNROLLED for (int k = 0; k < 32; ++k) total = fmaf(slab.weight(k), widen(x.at[k]), total);
  }
  return total;
}

// A warp's lanes are a panel's 8 columns by 4 slabs. It has `share` panels, or `ways` warps split the depth of one.
template <class P>
DEVICE void block_matvec(const P& p) {
  using F = typename P::Format;
  constexpr int slabs = P::depth / 32;
  constexpr int panels = (P::columns + 7) / 8;
  constexpr int panel_bytes = P::depth / F::size * F::record_bytes;
  constexpr int own_slabs = (slabs + P::ways * 4 - 1) / (P::ways * 4) * 4;
  constexpr int most = F::low_bits == 8 || !P::rounds ? 2 : 4;
  constexpr int unroll = own_slabs / 4 < most ? own_slabs / 4 : most;
  extern __shared__ __align__(16) u8 shared[];
  __shared__ f32 partial[matvec_threads / 32][P::rows][8];
  const int lane = threadIdx.x % 32;
  const int first = min(warp_number() / P::ways * P::share, panels);
  const int count = min(P::share, panels - first);
  const int first_slab = min(warp_number() % P::ways * own_slabs, slabs);
  const int end_slab = min(first_slab + own_slabs, slabs);
  const u8* weights = p.weights() + i64(first) * panel_bytes;
  const auto offset_of = [](int slab) { return i64(slab) * panel_bytes / slabs; };
  Prefetcher ahead{weights + offset_of(first_slab), count * offset_of(end_slab - first_slab)};
  ahead.reach(0);

  Slab<F> loaded[unroll];
  const auto load = [&](int panel, int start) {
    UNROLLED for (int i = 0; i < unroll; ++i) loaded[i].load(weights + i64(panel) * panel_bytes, lane % 8,
                                                             min(start + i * 4 + lane / 8, slabs - 1));
  };
  if (count > 0) load(0, first_slab);
  wait_for_previous_kernel();
  if constexpr (P::rounds) {
    round_rows(p, reinterpret_cast<i8*>(shared), reinterpret_cast<Pack<f32, 4>*>(shared + P::rows * P::depth));
  } else {
    copy_rows(p, reinterpret_cast<typename P::Element*>(shared));
  }

  f32 kept[P::rows] = {};
  _Pragma("unroll 1") for (int panel = 0; panel < count; ++panel) {
    f32 sums[P::rows] = {};
    _Pragma("unroll 1") for (int start = first_slab; start < end_slab; start += unroll * 4) {
      if (panel > 0 || start > first_slab) load(panel, start);
      ahead.reach(offset_of(panel * slabs + start - first_slab));
      UNROLLED for (int i = 0; i < unroll; ++i) {
        const int slab = start + i * 4 + lane / 8;
        if (slab >= end_slab) continue;
        UNROLLED for (int row = 0; row < P::rows; ++row) sums[row] +=
            dot_of_slab<P>(loaded[i], shared, row * slabs + slab);
      }
    }
    UNROLLED for (int row = 0; row < P::rows; ++row) {
      sums[row] += __shfl_xor_sync(~0u, sums[row], 8);
      sums[row] += __shfl_xor_sync(~0u, sums[row], 16);
      if (panel % 4 == lane / 8) kept[row] = sums[row];
    }
    const int column = (first + panel / 4 * 4) * 8 + lane;
    if (P::ways == 1 && (panel % 4 == 3 || panel + 1 == count) && lane / 8 <= panel % 4 && column < P::columns)
      finish_column(p, column, kept);
  }
  if constexpr (P::ways > 1) {
    const int warp = threadIdx.x / 32;
    UNROLLED for (int row = 0; row < P::rows && lane < 8; ++row) partial[warp][row][lane] = kept[row];
    __syncthreads();
    if (warp % P::ways != 0 || lane >= 8 || first * 8 + lane >= P::columns) return;
    UNROLLED for (int row = 0; row < P::rows; ++row) {
      UNROLLED for (int way = 1; way < P::ways; ++way) kept[row] += partial[warp + way][row][lane];
    }
    finish_column(p, first * 8 + lane, kept);
  }
}
