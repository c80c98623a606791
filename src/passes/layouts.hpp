// How values lie in memory. A layout names the axis that is innermost; the others keep their order.
#pragma once

#include "ops/primitives.hpp"
#include "passes/traits.hpp"

namespace ferrule::passes {

/// A list with the entry for the innermost axis moved to its end.
Exprs in_memory_order(Exprs list, int innermost);
Expr offset_in(const ir::Shape& shape, int innermost, const Exprs& position);
/// Whether that layout is no different from row-major.
bool is_row_major(const ir::Shape& shape, int innermost);

/// A contraction, a `linear`, an expert product or a Winograd convolution: a left operand times a right one that may be
/// packed.
bool is_product(const ir::Node& node);

/// A contraction whose sums are wider than its operands.
inline bool multiplies_codes(const ir::Node& node) { return node.is(ir::op::contract) && node.find<DType>("dtype"); }

/// An operand that its heavy op reads straight from a table, at rows that it looks up. It is a gather whose data has an
/// axis for each tensor of indices, and then the operand's own.
inline bool is_indexed(ir::Value operand) { return operand->is(ir::op::gather) && operand->find<Int>("is_operand"); }

/// Whether the back end follows a contraction's hint that its depth is outermost.
bool has_outer_depth(const ir::Node& node, const Traits& traits);

/// Of a contraction, in each of its batch entries.
Expr row_count(const ir::Node& product);
/// Whether a contraction takes its right operand as it lies, and packs it as it goes.
bool is_unpacked(const ir::Node& node, const Traits& traits);

/// A guarded view, as a view with no guards over a padded operand.
struct Padding {
  Exprs before;
  Exprs after;
  ir::View how;
};
/// Nothing if the guards are not just the edges of the operand.
std::optional<Padding> as_padding(const ir::Shape& operand, ir::View how);

/// An operand that a heavy op streams, and the axis along which it must be contiguous.
struct Streamed {
  std::size_t position;
  int axis;
  DType storage;
};
std::vector<Streamed> streamed_operands(const ir::Node& node, const Traits& traits);

/// The layout of `viewed(operand)` in which `axis` of the operand is contiguous and unguarded, if there is one.
std::optional<int> layout_for_streaming(ir::Value operand, int axis);

/// Inputs, results, constants, and what calls, branches and loops take and give, whose layout and type are not the
/// compiler's to choose.
std::vector<bool> fixed_in_memory(const ir::Graph& graph);

/// The values that are added up on their way into a norm. Every layer adds to them, so their rounding errors add up
/// too. All false unless the back end keeps them wide.
std::vector<bool> wide_residuals(const ir::Graph& graph, const Traits& traits);

struct Layout {
  int innermost = 0;
  std::optional<DType> storage;  ///< Set where a heavy op demands one.
};

/// Heavy ops get the layouts that they stream. Every other value follows its operands, which is how a network of
/// convolutions comes to be channels-last throughout.
std::vector<Layout> choose_layouts(const ir::Graph& graph, const Traits& traits);

}  // namespace ferrule::passes
