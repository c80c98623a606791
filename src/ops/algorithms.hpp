// The primitives that sorts, Fourier transforms and selections are lowered to. Each is one kernel, which runs a fixed
// algorithm over rows. Its operands all have one shape, and are computed as they are read. Its result is row-major.
#pragma once

#include "graph/graph.hpp"

namespace ferrule::ir {

namespace op {
/// (words i64[rows, n]) {run, kept, length} gives i64[rows, length]: the `kept` least words of each `run` of a row, in
/// ascending order, with INT64_MAX where a run has too few. `run` is a multiple of `run_alignment`.
extern const Op sort_runs;
/// (words i64[rows, n], level): merges each pair of sorted runs of `sort_tile << level` words.
extern const Op merge_runs;
/// (flags[n]) gives u32[n / flag_block + 1, flag_words + 1]: the flags of each block as bits, and then how many are
/// set.
extern const Op pack_flags;
/// (bits u32[blocks, flag_words], start i64) {length} gives i64[length]: the offsets of the bits that are set. Those of
/// a block are written from its start on.
extern const Op flag_offsets;
/// (four coordinates of boxes f32[batch, classes, n], count i64, limit i64, threshold f32) gives i64 of that shape: the
/// positions of up to `limit` of a row's first `count` boxes, and then -1. A box is kept unless its intersection over
/// union with an earlier one that is kept exceeds `threshold`.
extern const Op suppress;
/// (cos, sin, scale, re [groups, rows, n], im unless the signal is real) {bins, inverse, layout, shape}: the first
/// `bins` of each row's Fourier transform, times the first element of `scale`. `cos` and `sin` are the powers of
/// exp(-2 pi i / n). A fixed n must have `radices_of`, and a symbolic one must be a power of two. `shape` is any that
/// has as many elements as the layout.
extern const Op fft;
}  // namespace op

/// The words that are sorted at once. They fit a core's first-level cache, and a GPU block's static shared memory.
constexpr Int sort_tile = 4096;
/// No vector then straddles two runs.
constexpr Int run_alignment = 16;
constexpr Int flag_word_bits = 32;
constexpr Int flag_words = 32;
constexpr Int flag_block = flag_words * flag_word_bits;

enum class FftLayout : std::uint8_t {
  rows,     ///< [groups, rows, bins, 2]
  columns,  ///< [groups, bins, rows, 2]
  power,    ///< [groups, rows / summed_rows rounded up, bins]: sums of squared magnitudes.
};
constexpr Int summed_rows = 16;

bool is_algorithm(const Node& node);
/// The attributes that are sizes, in the order above.
Exprs sizes_of_algorithm(const Node& node);

/// The radix of each pass of a transform. Nothing if the length has a large prime factor.
std::optional<Ints> radices_of(Int length);
/// `least`, doubled until it is at least `size`, or is `most`.
Expr doubled_until(Int least, Expr size, Int most);

}  // namespace ferrule::ir
