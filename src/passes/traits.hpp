// All that the passes know about a back end.
#pragma once

#include <functional>
#include <optional>

#include "base/block_format.hpp"
#include "graph/graph.hpp"

namespace ferrule::passes {

/// A right operand is packed as [panels of columns, depth / group, width, group].
struct Panel {
  Int width;
  Int group = 1;  ///< The elements along the depth that one lane multiplies at once.
  Int steps = 1;  ///< The number of groups is padded to a multiple of this.
};

/// How sorts and Fourier transforms are cut into kernels. The defaults suit a CPU.
struct RowLimits {
  /// The most words that one pass over a row can keep. More take a whole sort.
  Int most_kept = 1 << 15;
  /// A selection from few rows is cut into about this many pieces in all, if they are long enough.
  Int wanted_pieces = 16;
  Int least_piece = 1 << 16;
  /// The most complex points that one kernel transforms well, and at all.
  Int fft_points = 2048;
  Int most_fft_points = 1 << 16;
  /// With fewer rows than this, a transform is split so that it has more.
  Int least_fft_rows = 8;
};

struct Traits {
  /// The types that an f32 product wants its operands stored in. Those of half-precision products are listed too.
  std::function<DType(DType product)> activation_storage;
  std::function<DType(DType product)> weight_storage;
  /// How to pack the right operand for a left one that is stored in this type. Without this function it is read as the
  /// left one is, along its depth.
  std::function<Panel(DType lhs, Int columns)> panel_for;
  /// The types of the fastest exact product of integers: unsigned codes on the left, and signed ones on the right.
  std::optional<std::pair<DType, DType>> integer_operands;
  /// Whether u8 times i8 is faster than that, and exact for a right operand within 64 of zero.
  bool multiplies_small_bytes = false;
  bool multiplies_f8 = false;
  /// Operands are read in aligned pieces of this many bytes.
  Int operand_alignment = 1;
  std::function<bool(DType product, Int key_width, Int value_width)> fuses_attention;
  /// Whether attention on operands stored in this type can also weigh as its gradient needs.
  std::function<bool(DType stored, Int widest)> fuses_attention_gradient;
  /// Whether attention with so many queries, which are stored in this type, can read its keys and values as bytes.
  std::function<bool(DType stored, Int queries, Int key_width, Int value_width)> attends_to_codes;
  /// Whether a product can take operands that are stored in this type with their depth outermost.
  std::function<bool(DType stored)> takes_outer_depth;
  bool has_winograd = false;
  /// Whether one kernel can run all the steps of a recurrent layer, with weights of this type that stay on the chip.
  std::function<bool(DType weights, Expr rows, Int units, Int gates)> fuses_recurrence;
  /// Whether a product can pack its right operand as it goes. Only such a one multiplies f64 where there are panels.
  bool packs_as_it_goes = false;
  /// A convolution whose groups have no more channels than this runs without a product.
  Int direct_group_channels = 0;
  /// Whether it takes so many rows to fill the device that long scans and norms are better done in pieces.
  bool needs_many_rows = false;
  std::function<BlockLayout(const BlockFormat&)> block_layout;
  /// Whether what norms read stays in f32, at the cost of a narrow copy where a product reads it too.
  bool keeps_residuals_wide = false;
  RowLimits rows;

  // The options have a say too. The compiler fills these in.
  /// The type to ask the functions above about, for a product by itself or as part of attention.
  std::function<DType(const ir::Node& product, bool in_attention)> type_of = [](const ir::Node& product, bool) {
    return product.dtype();
  };
  /// Whether a contraction must run as a plain reduction.
  std::function<bool(const ir::Node& product)> is_decomposed = [](const ir::Node&) { return false; };

  /// The elements in one aligned piece of an operand.
  Int piece_of(DType stored) const { return std::max<Int>(operand_alignment / static_cast<Int>(size_of(stored)), 1); }
};

}  // namespace ferrule::passes
