// The tiles of a product: their order, and how threads copy their operands, 128 bytes of depth at a time.
//
// The problem gives the address of each 16-byte piece, so a convolution's windows and padding cost no copy.
#pragma once

#include "blocks.cuh"
#include "tiles.cuh"

struct Tile {
  int batch, first_row, first_column;
  int end_of_run;  // With experts. `batch` is then any row of the run, which stands for its expert.
};

template <class P>
DEVICE int end_row_of(const P& p, const Tile& tile) {
  return P::has_experts ? tile.end_of_run : p.rows();
}

// One of `Product::expert_tiles`, which may have no rows. Whole warps call it.
template <class P>
DEVICE Tile expert_tile_at(const P& p, u32 number) {
  const u32 column_tiles = (p.columns() + P::tile_columns - 1) / P::tile_columns;
  const int down = number / column_tiles, first_column = number % column_tiles * P::tile_columns;
  if constexpr (P::runs == 0) {
    return {down, down, first_column, down + 1};
  } else {
    const auto first_tile_of = [&](int run) { return int(u32(p.starts()[run]) / P::tile_rows) + run; };
    int started = 0;
    _Pragma("unroll 4") for (int run = threadIdx.x % 32; run < P::runs; run += 32) started +=
        first_tile_of(run) <= down;
    const int run = __reduce_add_sync(~0u, started) - 1;
    const int first_row = p.starts()[run] + (down - first_tile_of(run)) * P::tile_rows;
    return {first_row, first_row, first_column, int(p.starts()[run + 1])};
  }
}

// Tiles of `Rows` rows go down `Band` times before they move right, so that those in flight share their operands in the
// cache.
template <int Rows, u32 Band, class P>
DEVICE Tile tile_at(const P& p, u32 number) {
  const u32 row_tiles = (p.rows() + Rows - 1) / Rows;
  const u32 column_tiles = (p.columns() + P::tile_columns - 1) / P::tile_columns;
  const int batch = P::is_batched ? number / (row_tiles * column_tiles) : 0;
  const u32 in_batch = number - batch * row_tiles * column_tiles;
  const u32 band_start = in_batch / (Band * column_tiles) * Band;
  const u32 band_height = min(Band, row_tiles - band_start);
  const u32 in_band = in_batch % (Band * column_tiles);
  return {batch, int(band_start + in_band % band_height) * Rows, int(in_band / band_height) * P::tile_columns};
}

template <class P>
constexpr int stage_terms = row_bytes / sizeof(typename P::Element);

// Has the block's first `Threads` call `copy_piece(to, line, term, exists)` for one step of an operand's `Lines`.
template <int Threads, int Lines, bool DepthIsOuter, class P, class CopyPiece>
DEVICE void for_each_piece(const P& p, u32 to, int first_line, int lines, int step, CopyPiece copy_piece) {
  constexpr int piece = stage_terms<P> / 8;
  const int my_row = threadIdx.x / 8, in_row = threadIdx.x % 8 * piece;
  to += swizzled(my_row, threadIdx.x % 8);
  if constexpr (DepthIsOuter) {
    // A row in shared memory is then one term of as many lines as a stage has terms.
    UNROLLED for (int i = 0; i < stage_terms<P>; i += Threads / 8) {
      const int term = step * stage_terms<P> + my_row + i;
      UNROLLED for (int panel = 0; panel < Lines / stage_terms<P>; ++panel) {
        copy_piece(to + (panel * stage_terms<P> + i) * row_bytes,
                   min(first_line + panel * stage_terms<P> + in_row, lines - piece), min(term, p.depth() - 1),
                   term < p.depth());
      }
    }
  } else {
    const int term = step * stage_terms<P> + in_row;
    UNROLLED for (int i = 0; i < Lines; i += Threads / 8) {
      const int line = first_line + my_row + i;
      copy_piece(to + i * row_bytes, min(line, lines - 1), min(term, p.depth() - piece),
                 (term < p.depth()) & (line < lines));
    }
  }
}

template <int Threads, class P>
DEVICE void gather_lhs(const P& p, u32 to, const Tile& tile, int step) {
  for_each_piece<Threads, P::tile_rows, P::lhs_depth_is_outer>(
      p, to, tile.first_row, end_row_of(p, tile), step, [&](u32 place, int row, int term, bool exists) {
        copy_async(place, p.lhs(tile.batch, row, term), exists & p.lhs_exists(tile.batch, row, term));
      });
}

template <int Threads, class P>
DEVICE void gather_rhs(const P& p, u32 to, const Tile& tile, int step) {
  for_each_piece<Threads, P::tile_columns, P::rhs_depth_is_outer>(
      p, to, tile.first_column, p.columns(), step, [&](u32 place, int column, int term, bool exists) {
        copy_async(place, p.rhs(tile.batch, column, term), exists);
      });
}

// Of quantized weights.
template <class P>
DEVICE int panel_bytes_of(const P& p) {
  return p.depth() / P::Format::size * P::Format::record_bytes;
}
template <class P>
DEVICE const u8* panel_of(const P& p, const Tile& tile, int column) {
  return static_cast<const u8*>(p.rhs(tile.batch, 0, 0)) + i64(column / P::Format::width) * panel_bytes_of(p);
}

// Decodes the `number`th slab of one line of a stage.
template <class Element, class F>
DEVICE void store_slab(const Slab<F>& slab, u32 stage, int line, int number) {
  constexpr int pieces = 32 * sizeof(Element) / 16;
  UNROLLED for (int i = 0; i < pieces; ++i) {
    Element* to = in_shared<Element>(stage + swizzled(line, number * pieces + i));
    if constexpr (sizeof(Element) == 2) {
      store_pack(reinterpret_cast<uint2*>(to),
                 Pack<uint2, 2>{{slab.halves(Element(), 2 * i), slab.halves(Element(), 2 * i + 1)}});
    } else {
      store_pack(to, Pack<f32, 4>{
                         {slab.weight(4 * i), slab.weight(4 * i + 1), slab.weight(4 * i + 2), slab.weight(4 * i + 3)}});
    }
  }
}
