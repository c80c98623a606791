// Batched Fourier transforms: mixed-radix Cooley-Tukey with decimation in frequency, on a tile of rows in shared
// memory.
//
// Global memory is read once and written once, along whichever axis is contiguous. A thread does whole butterflies in
// registers. The passes work in place, so each needs one barrier and no second buffer. That leaves the bins in
// digit-reversed order, which is undone as they are written.
//
// A problem `P` has: Real, is_real, is_packed, is_inverse, is_symbolic, reads_across, layout; rows(), points(), bins(),
// tile_rows(), block_rows(); cosine(), sine(), scale(), re(), im(); and butterfly() for each radix.
#pragma once

#include "prelude.cuh"

enum class Layout { rows, columns, power };

DEVICE f32 multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f64 multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;

  DEVICE Complex operator*(const Complex& w) const {
    return {multiply_add(re, w.re, -(im * w.im)), multiply_add(im, w.re, re * w.im)};
  }
};

template <class P, int Threads, int... Radices>
struct Fft {
  using Real = typename P::Real;
  using Point = Complex<Real>;

  const P& p;
  Point* tile;
  const int points = int(p.points());
  const int length = int(p.row_length());
  const int bins = int(p.bins());
  const int tile_rows = int(p.tile_rows());
  // Of a symbolic length.
  const int bits = 31 - __clz(points | 1);

  DEVICE Fft(const P& problem) : p(problem) {
    extern __shared__ __align__(16) u8 shared[];
    tile = reinterpret_cast<Point*>(shared);
  }

  // The padding spreads strides of 8 to 512 points over the banks, and an odd pitch does so for neighbouring rows.
  static DEVICE u32 padded(u32 i) { return i + i / 16 + i / 256; }
  DEVICE Point& at(u32 row, u32 i) const { return tile[row * (padded(points) | 1) + padded(i)]; }
  DEVICE Point root(int turns) const { return {p.cosine(0, 0, turns), p.sine(0, 0, turns)}; }
  // The inverse transform is the conjugate of the transform of the conjugate.
  static DEVICE Point oriented(Point x) { return {x.re, P::is_inverse ? -x.im : x.im}; }

  // Which row, and which of its `count` elements, the thread with this number takes.
  template <bool IsAcross>
  DEVICE uint2 element(u32 number, u32 count) const {
    return IsAcross ? uint2{number % tile_rows, number / tile_rows} : uint2{number / count, number % count};
  }

  // Rows past the last repeat it.
  DEVICE void load(i64 group, i64 first_row, int rows) const {
    // This many elements are in flight.
    constexpr int ahead = 8;
    const int count = tile_rows * length;
    _Pragma("unroll 1") for (int first = threadIdx.x; first < count; first += ahead * Threads) {
      Point values[ahead];
      UNROLLED for (int j = 0; j < ahead; ++j) {
        const uint2 from = element<P::reads_across>(min(first + j * Threads, count - 1), length);
        const i64 row = first_row + min(int(from.x), rows - 1);
        values[j] = {p.re(group, row, from.y), 0};
        if constexpr (!P::is_real) values[j].im = p.im(group, row, from.y);
      }
      UNROLLED for (int j = 0; j < ahead; ++j) {
        if (first + j * Threads >= count) continue;
        const uint2 to = element<P::reads_across>(first + j * Threads, length);
        if constexpr (P::is_packed)
          (&at(to.x, to.y / 2).re)[to.y % 2] = values[j].re;
        else
          at(to.x, to.y) = oriented(values[j]);
      }
    }
    __syncthreads();
  }

  // Splits each transform of `span` points into `Radix` shorter ones, and gives their length.
  template <int Radix>
  DEVICE int split(int span) const {
    const u32 part = span / Radix;
    const u32 in_row = (P::is_symbolic ? 1 << bits : points) / Radix;
    _Pragma("unroll 1") for (u32 number = threadIdx.x; number < tile_rows * in_row; number += Threads) {
      const u32 row = number / in_row;
      const u32 i = number % in_row % part;
      const u32 first = (number % in_row - i) * Radix + i;
      Point x[Radix];
      UNROLLED for (int j = 0; j < Radix; ++j) x[j] = at(row, first + j * part);
      P::butterfly(x);
      if (part > 1) {
        // Loads from the table are not coalesced, so only the powers of two come from there.
        Point twiddles[Radix];
        UNROLLED for (int j = 1; j < Radix; ++j) {
          const int rest = j & (j - 1);
          twiddles[j] = rest == 0 ? root(i * j * (length / span)) : twiddles[rest] * twiddles[j - rest];
          x[j] = x[j] * twiddles[j];
        }
      }
      UNROLLED for (int j = 0; j < Radix; ++j) {
        // With the middle two exchanged, a pass of radix 4 orders its results as two of radix 2 would.
        const int place = P::is_symbolic && Radix == 4 ? j % 2 * 2 + j / 2 : j;
        at(row, first + place * part) = x[j];
      }
    }
    __syncthreads();
    return part;
  }

  DEVICE void transform() const {
    if constexpr (P::is_symbolic) {
      int span = 1 << bits;
      if (bits % 2 != 0) span = split<2>(span);
      while (span > 1) span = split<4>(span);
    } else {
      int span = points;
      ((span = split<Radices>(span)), ...);
    }
  }

  // The passes' result for `bin`, modulo the number of points.
  DEVICE Point transformed(int row, u32 bin) const {
    if constexpr (P::is_symbolic) return at(row, __brev(bin) >> 1 >> (31 - bits));
    u32 place = 0;
    ((place = place * Radices + bin % Radices, bin /= Radices), ...);
    return at(row, place);
  }

  DEVICE Point spectrum_at(int row, u32 bin) const {
    const Point z = transformed(row, bin);
    const Real scale = p.scale(0, 0, 0);
    if constexpr (!P::is_packed) return oriented({z.re * scale, z.im * scale});
    // Z = E + i O, where E and O are the transforms of the even and the odd elements, and are symmetric.
    const Point mirrored = transformed(row, length - bin % length);
    const Point odd = Point{z.im + mirrored.im, mirrored.re - z.re} * root(bin % length);
    const Real half = scale * Real(0.5);
    return oriented({(z.re + mirrored.re + odd.re) * half, (z.im - mirrored.im + odd.im) * half});
  }

  DEVICE void store(i64 group, i64 first_row, int rows) const {
    constexpr bool is_across = P::layout == Layout::columns;
    Point* const to = reinterpret_cast<Point*>(p.result()) + group * p.rows() * bins;
    _Pragma("unroll 4") for (int number = threadIdx.x; number < tile_rows * bins; number += Threads) {
      const uint2 from = element<is_across>(number, bins);
      const i64 row = first_row + from.x;
      if (from.x < rows) to[is_across ? from.y * p.rows() + row : row * bins + from.y] = spectrum_at(from.x, from.y);
    }
  }

  DEVICE void add_power(int rows, bool has_started) const {
    for (int bin = threadIdx.x; bin < bins; bin += Threads) {
      Real& to = p.result()[i64(blockIdx.x) * bins + bin];
      Real sum = has_started ? to : 0;
      for (int row = 0; row < rows; ++row) {
        const Point x = spectrum_at(row, bin);
        sum += multiply_add(x.re, x.re, x.im * x.im);
      }
      to = sum;
    }
    __syncthreads();
  }

  DEVICE void run() const {
    const i64 in_group = quotient(p.rows() + p.block_rows() - 1, p.block_rows());
    const i64 group = quotient(blockIdx.x, in_group);
    const i64 start = modulo(blockIdx.x, in_group) * p.block_rows();
    const i64 end = min(start + p.block_rows(), p.rows());
    wait_for_previous_kernel();
    _Pragma("unroll 1") for (i64 first = start; first < end; first += tile_rows) {
      const int rows = int(min(end - first, i64(tile_rows)));
      load(group, first, rows);
      transform();
      if constexpr (P::layout == Layout::power)
        add_power(rows, first != start);
      else
        store(group, first, rows);
    }
  }
};
