// Products of a few rows, which are bound by reading the weights.
//
// There is a block for each SM, or two. Each warp owns a run of the weights, which it streams through a ring in shared
// memory. Two kernels' rings fit on an SM, so one fills while the kernel before it still runs, and the memory is never
// idle. The rows go to shared memory too, through the prologue, and are rounded on the way. Rows that each have
// their own expert share the blocks out among them.
//
// A problem `P` has: Element; rows, columns, depth, share, stages, prefetched_bytes, is_short; first_row(), block(),
// compute_rows(), weights(), rhs_scale(); compute() and store(), one lane wide. With quantized weights it also has
// Format, rounds and ways.
#pragma once

#include "blocks.cuh"
#include "tiles.cuh"

constexpr int matvec_threads = 512;

struct Piece {
  int bytes;
  i64 advance;
};

// Weights are read once, so they are the first to leave the cache. Code and keys then stay in it.
DEVICE void copy_weights(u32 to, const void* from) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "l"(policy));
}

// Calls `use(step, bytes in shared memory)` for each piece of a warp's run. `prepare` waits for the previous
// kernel. `piece_at` gives a piece's size, and how far the next one is.
template <int Stages, int StageBytes, int PrefetchedBytes, class PieceAt, class Prepare, class Use>
DEVICE void stream(u8* rings, const void* start, int steps, PieceAt piece_at, Prepare prepare, Use use) {
  u8* ring = rings + threadIdx.x / 32 * (Stages * StageBytes);
  const int mine = threadIdx.x % 32 * 16;
  const u8* next = static_cast<const u8*>(start) + mine;
  const auto fetch = [&](int step, int stage) {
    const Piece piece = piece_at(step);
    // The shuffle keeps the address in one register. If ptxas splits it, a copy with a policy is an illegal
    // instruction.
    const u32 to = __shfl_sync(~0u, shared_address(ring) + stage * StageBytes + mine, threadIdx.x % 32);
    UNROLLED for (int first = 0; first < StageBytes; first += 32 * 16) {
      if (step < steps && first + mine < piece.bytes) copy_weights(to + first, next + first);
    }
    next += piece.advance;
    commit_copies();
  };
  UNROLLED for (int step = 0; step < Stages; ++step) fetch(step, step);
  // What follows the ring waits in the second-level cache.
  const u8* later = next - mine;
  _Pragma("unroll 1") for (int step = Stages; step < min(steps, Stages + PrefetchedBytes / StageBytes); ++step) {
    if (const int at = threadIdx.x % 32 * 128; at < piece_at(step).bytes) prefetch(later + at);
    later += piece_at(step).advance;
  }
  prepare();
  _Pragma("unroll 1") for (int step = 0, stage = 0; step < steps; ++step, stage = stage + 1 == Stages ? 0 : stage + 1) {
    await_copies<Stages - 1>();
    __syncwarp();
    use(step, ring + stage * StageBytes);
    __syncwarp();
    fetch(step + Stages, stage);
  }
}

template <class P>
DEVICE int warp_number() {
  return (P::block() * matvec_threads + threadIdx.x) / 32;
}

// Waits for the previous kernel, and calls `keep(row, first, values, exists)` for each 8 elements, with whole warps.
template <class P, class Keep>
DEVICE void read_rows(const P& p, int column, Keep keep) {
  // Prefetch: running the epilogue of `column` on a made-up sum brings its residual into the cache.
  typename P::Result unused;
  const auto wait = [&] {
    wait_for_previous_kernel(P::is_short);
    f32 anything = 0;
    asm volatile("" : "+f"(anything));
    unused = p.compute(0, P::first_row(), min(column, P::columns - 1), &anything);
  };
  p.compute_rows(wait, keep);
  // The compiler would drop those loads unless their result is used.
  if (bit_cast<Pack<u8, sizeof unused>>(unused).at[0] == 1) asm volatile("nanosleep.u32 0;");
  __syncthreads();
}

template <class P>
DEVICE void copy_rows(const P& p, int column, typename P::Element* to) {
  read_rows(p, column, [&](int row, int first, const f32(&values)[8], bool exists) {
    Pack<typename P::Element, 8> piece;
    UNROLLED for (int k = 0; k < 8; ++k) assign(piece.at[k], values[k]);
    if (exists) store_pack(to + row * P::depth + first, piece);
  });
}

// Each slab becomes bytes, and has its scale and the sums of its halves in `factors`.
template <class P>
DEVICE void round_rows(const P& p, int column, i8* codes, Pack<f32, 4>* factors) {
  read_rows(p, column, [&](int row, int first, const f32(&values)[8], bool exists) {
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
      p.store(0, P::first_row() + row, column, sums + row, p.compute(0, P::first_row() + row, column, sums + row));
}

template <class Element, int Count>
DEVICE f32 add_products(const Pack<Element, Count>& a, const Pack<Element, Count>& b, f32, f32 sum) {
  UNROLLED for (int k = 0; k < Count; ++k) sum = fmaf(widen(a.at[k]), widen(b.at[k]), sum);
  return sum;
}

#if __CUDA_ARCH__ >= 890
// Bytes are 8-bit floats, and only those have a scale.
DEVICE f32 add_products(const Pack<u8, 16>& a, const Pack<u8, 16>& b, f32 scale, f32 sum) {
  const auto widened = [](const Pack<u8, 16>& bytes) {
    Pack<u32, 8> pairs;
    UNROLLED for (int i = 0; i < 8; ++i) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.at[i]) :
                                             "h"(bit_cast<Pack<u16, 8>>(bytes).at[i]));
    return bit_cast<Pack<f16, 16>>(pairs);
  };
  return fmaf(add_products(widened(a), widened(b), 1, 0), scale, sum);
}
#endif

// A warp has `share` columns, and takes them one by one, so that all warps together read neighbouring ones. Each lane
// keeps one's result for the epilogue.
template <class P>
DEVICE void matvec(const P& p) {
  using Element = typename P::Element;
  constexpr int piece = 16 / sizeof(Element);
  constexpr int stage_bytes = 1024;
  constexpr int step_terms = stage_bytes / sizeof(Element);
  constexpr u32 column_steps = (P::depth + step_terms - 1) / step_terms;
  extern __shared__ __align__(16) u8 shared[];
  auto* rows = reinterpret_cast<Element*>(shared + matvec_threads / 32 * P::stages * stage_bytes);
  const int lane = threadIdx.x % 32;
  constexpr int stride = (P::columns + P::share - 1) / P::share;
  const int first = warp_number<P>() < stride ? warp_number<P>() : P::columns;
  const int count = min(P::share, (P::columns - first + stride - 1) / stride);
  const auto terms_in = [](int step) {
    return P::depth % step_terms == 0 ? step_terms : min(step_terms, P::depth - int(step % column_steps) * step_terms);
  };
  const auto piece_at = [&](int step) {
    const int bytes = terms_in(step) * sizeof(Element);
    return Piece{
        bytes,
        bytes + (step % column_steps == column_steps - 1 ? i64(stride - 1) * P::depth * i64(sizeof(Element)) : 0)};
  };

  f32 sums[P::rows] = {}, kept[P::rows];
  const auto multiply = [&](int step, const u8* stage) {
    UNROLLED for (int start = 0; start < step_terms; start += 32 * piece) {
      const int at = start + lane * piece;
      if (at >= terms_in(step)) continue;
      const auto weights = load_pack<piece>(reinterpret_cast<const Element*>(stage) + at);
      const f32 scale = p.rhs_scale(first + step / column_steps * stride, step % column_steps * step_terms + at);
      UNROLLED for (int row = 0; row < P::rows; ++row) {
        const auto x = load_pack<piece>(rows + row * P::depth + step % column_steps * step_terms + at);
        sums[row] = add_products(weights, x, scale, sums[row]);
      }
    }
    if (step % column_steps != column_steps - 1) return;
    const int column = step / column_steps;
    UNROLLED for (int row = 0; row < P::rows; ++row) {
      const f32 sum = across_row<32>(sums[row], [](f32 a, f32 b) { return a + b; });
      if (column % 32 == lane) kept[row] = sum;
      sums[row] = 0;
    }
    if ((column % 32 == 31 || column + 1 == count) && lane <= column % 32)
      finish_column(p, first + (column / 32 * 32 + lane) * stride, kept);
  };
  stream<P::stages, stage_bytes, P::prefetched_bytes>(
      shared, p.weights() + i64(first) * P::depth, count * column_steps, piece_at,
      [&] { copy_rows(p, first + lane % P::share * stride, rows); }, multiply);
}

DEVICE int dot_of_bytes(u32 codes, u32 row, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(row));
  return sum;
}

// `at` counts the slabs of all the rows.
template <class P>
DEVICE f32 dot_of_slab(const Slab<typename P::Format>& slab, const u8* shared, int at, f32 total) {
  constexpr int groups = Slab<typename P::Format>::groups;
  if constexpr (P::rounds) {
    const auto x = load_pack<8>(reinterpret_cast<const u32*>(shared) + at * 8);
    const auto factors = reinterpret_cast<const Pack<f32, 4>*>(shared + P::rows * P::depth)[at];
    UNROLLED for (int group = 0; group < groups; ++group) {
      int sum = 0;
      UNROLLED for (int i = 0; i < 8 / groups; ++i) sum =
          dot_of_bytes(slab.quad(group * 4 + i), x.at[group * 4 + i], sum);
      total = fmaf(sum * factors.at[0], slab.scale(group),
                   fmaf(factors.at[groups == 1 ? 3 : 1 + group], slab.base(group), total));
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
  // A step is 8 slabs.
  constexpr int stage_bytes = 256 / F::size * F::record_bytes;
  constexpr int panel_steps = (slabs + 7) / 8;
  constexpr u32 own_steps = (panel_steps + P::ways - 1) / P::ways;
  extern __shared__ __align__(16) u8 shared[];
  __shared__ f32 partial[matvec_threads / 32][P::rows][8];
  u8* rows = shared + matvec_threads / 32 * P::stages * stage_bytes;
  const int lane = threadIdx.x % 32;
  const int first = min(warp_number<P>() / P::ways * P::share, panels);
  const int count = min(P::share, panels - first);
  const auto in_panel = [](int step) { return int(warp_number<P>() % P::ways * own_steps + step % own_steps); };
  const auto piece_at = [&](int step) {
    const int bytes =
        slabs % (8 * P::ways) == 0 ? stage_bytes : min(stage_bytes, panel_bytes - in_panel(step) * stage_bytes);
    return Piece{bytes, bytes};
  };
  const auto prepare = [&] {
    if constexpr (P::rounds) {
      round_rows(p, first * 8 + lane % (8 * P::share), reinterpret_cast<i8*>(rows),
                 reinterpret_cast<Pack<f32, 4>*>(rows + P::rows * P::depth));
    } else {
      copy_rows(p, first * 8 + lane % (8 * P::share), reinterpret_cast<typename P::Element*>(rows));
    }
  };

  f32 sums[P::rows] = {}, kept[P::rows] = {};
  const auto multiply = [&](int step, const u8* stage) {
    UNROLLED for (int i = 0; i < 8; i += 4) {
      const int number = in_panel(step) * 8 + i + lane / 8;
      if (slabs % (8 * P::ways) != 0 && number >= slabs) continue;
      Slab<F> slab;
      slab.load(stage, lane % 8, i + lane / 8);
      UNROLLED for (int row = 0; row < P::rows; ++row) sums[row] =
          dot_of_slab<P>(slab, rows, row * slabs + number, sums[row]);
    }
    if (step % own_steps != own_steps - 1) return;
    const int panel = step / own_steps;
    UNROLLED for (int row = 0; row < P::rows; ++row) {
      sums[row] += __shfl_xor_sync(~0u, sums[row], 8);
      sums[row] += __shfl_xor_sync(~0u, sums[row], 16);
      if (panel % 4 == lane / 8) kept[row] = sums[row];
      sums[row] = 0;
    }
    const int column = (first + panel / 4 * 4) * 8 + lane;
    if (P::ways == 1 && (panel % 4 == 3 || panel + 1 == count) && lane / 8 <= panel % 4 && column < P::columns)
      finish_column(p, column, kept);
  };
  stream<P::stages, stage_bytes, P::prefetched_bytes>(
      shared, p.weights() + i64(first) * panel_bytes + in_panel(0) * stage_bytes, count * own_steps, piece_at, prepare,
      multiply);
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
