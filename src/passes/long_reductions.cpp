// One thread, or one block of a GPU, computes each result of a reduction. Where results are few and long, the pieces of
// each are reduced first, in parallel. The pieces depend on the shape alone, and so does the result.
#include <algorithm>

#include "ops/movement.hpp"
#include "ops/ops.hpp"
#include "ops/primitives.hpp"
#include "ops/shorthand.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// More results than this fill a GPU by themselves.
constexpr Int few_results = 256;
// A shorter one takes no longer than the kernels that splitting adds.
constexpr Int long_reduction = 1 << 17;
constexpr Int least_piece = 256;
constexpr Int usual_piece = 4096;
constexpr Int few_products = 128 * 128;
constexpr Int least_depth_piece = 256;
constexpr Int least_depth_pieces = 32;
constexpr Int max_depth_pieces = 128;
constexpr Int long_scan = 1 << 15;
constexpr Int scan_piece = 2048;

bool is_long(const Node& node) {
  if (!node.is(op::reduce) || node.is_static() || node.elements().range().high > few_results) return false;
  const auto length = sym::product(std::span(node.input(0)->shape()).subspan(node.rank())).constant();
  // A length that is not known yet is taken to be long only if it is that of a whole tensor.
  return length ? *length >= long_reduction : node.rank() == 0;
}

/// Whole axes where they will do, since those need no padding and no division.
Expr piece_of(const Shape& summed) {
  Expr piece = 1;
  for (auto extent = summed.rbegin(); extent + 1 != summed.rend() && piece.range().low < least_piece; ++extent) {
    piece *= *extent;
  }
  return sym::estimate(piece) >= least_piece && sym::estimate(piece) < long_reduction ? piece : usual_piece;
}

/// A view's fill is a double, which cannot hold the ends of a 64-bit integer.
bool can_pad(Scalar combine, DType dtype) {
  return !is_integer(dtype) || bits_of(dtype) < 64 || combine == Scalar::add || combine == Scalar::mul;
}

Value in_pieces(Builder& b, const Node& node, Value x, std::optional<Int> given_piece = std::nullopt) {
  const Scalar combine = node.get<Scalar>("op");
  const Shape summed = part(x->shape(), node.rank(), x->rank());
  const Expr length = sym::product(summed);
  const Expr piece = given_piece ? *given_piece : piece_of(summed);
  const Expr pieces = piece == usual_piece ? sym::ceil_div(length, piece) : sym::floor_div(length, piece);
  if (pieces * piece != length) {
    if (!can_pad(combine, x->dtype())) return nullptr;
    const Exprs none(node.rank(), 0);
    x = pad(b, reshape(b, x, joined(node.shape(), {length})), joined(none, {0}),
            joined(none, {pieces * piece - length}), to_double(identity_of(combine, x->dtype()), x->dtype()));
  }
  x = reshape(b, x, joined(node.shape(), {pieces, piece}));
  // Half precision would round each piece's result.
  x = widened(b, x);
  // The columns stay innermost.
  if (given_piece)
    return cast(b, reduce(b, combine, reduce(b, combine, move_axis(b, x, -2, 0), {-1}), {0}), node.dtype());
  return cast(b, reduce(b, combine, reduce(b, combine, x, {-1}), {-1}), node.dtype());
}

/// Of a sum down the columns of a matrix, as the gradient of a bias is: the rows that one block of a GPU should take.
/// A block reads few columns at once, so it takes pieces to have blocks enough.
std::optional<Int> rows_in_piece(const Node& node) {
  constexpr Int most_columns = 8192;
  constexpr Int long_column = 4096;
  if (!node.is(op::reduce) || node.is_static() || node.rank() == 0 || !node.input(0)->is(op::view) ||
      !is_float(node.dtype()) || node.elements().range().high > most_columns)
    return std::nullopt;
  const Value terms = node.input(0);
  const Int length = sym::product(axes_from(terms, node.rank())).constant().value_or(0);
  const Exprs index = view_of(terms).index;
  if (length < long_column || index.empty() || index.back() != coordinates_of(terms->shape())[node.rank() - 1])
    return std::nullopt;
  for (Int piece = 4 * least_piece; piece >= least_piece; --piece) {
    if (length % piece == 0) return piece;
  }
  return std::nullopt;
}

/// Split-K: into how many pieces to cut the depth of a product that has too few tiles for the threads. 1 for any other.
Int pieces_of_depth(const Node& node, const Traits& traits) {
  if (!node.is(op::contract) || node.is_static() || node.find<DType>("dtype") || node.find<Int>("depth_is_outer") ||
      size_of(node.dtype()) < 4 || !is_float(node.dtype()) || node.elements().range().high > few_products)
    return 1;
  const Shape axes = axes_from(node.input(0), node.rank() - 1);
  const Int depth = sym::product(axes).constant().value_or(0);
  // The gradient of a convolution's weights sums over several axes. A GPU cuts the first.
  if (axes.size() > 1) {
    if (!traits.needs_many_rows || depth < least_depth_pieces * least_depth_piece) return 1;
    const Int first = axes.front().constant().value_or(1);
    Int pieces = std::min({first, depth / least_depth_piece, max_depth_pieces});
    while (first % pieces != 0) --pieces;
    return 2 * pieces >= least_depth_pieces ? pieces : 1;
  }
  for (Int pieces = std::min(depth / least_depth_piece, max_depth_pieces); pieces >= least_depth_pieces; --pieces) {
    if (depth % (pieces * 8) == 0) return pieces;
  }
  return 1;
}

// Constant weights of that depth have columns enough, or else a kernel for few rows.
bool is_deep(const Node& node, const Traits& traits) {
  return pieces_of_depth(node, traits) > 1 && !node.input(1)->is_static();
}

Value multiplied_in_pieces(Builder& b, const Node& node, const Values& operands, Int pieces) {
  const Int batch = node.get<Int>("batch_axes");
  const auto cut = [&](Value x, int axis) {
    const Shape depth{pieces, sym::floor_div(x->extent(axis), pieces)};
    return move_axis(b, reshape(b, x, joined(joined(part(x->shape(), 0, axis), depth), axes_from(x, axis + 1))), axis,
                     0);
  };
  const Value parts =
      b.add(op::contract, {cut(operands[0], node.rank() - 1), cut(operands[1], static_cast<int>(batch))},
            {{"batch_axes", batch + 1}, {"depth", node.get<Int>("depth")}, {"stays_wide", Int{1}}});
  return reduce(b, Scalar::add, parts, {0});
}

bool is_long_scan(const Node& node) {
  if (!node.is(op::cumulative) || node.is_static()) return false;
  const Int rows = sym::product(std::span(node.shape()).first(node.rank() - 1)).range().high;
  const auto length = node.extent(-1).constant();
  return length ? *length >= long_scan && rows <= few_results / 4 : rows == 1;
}

/// Reduce, then scan: each piece is scanned by itself, and starts from the total of those before it.
Value scanned_in_pieces(Builder& b, const Node& node, Value x) {
  const Scalar combine = node.get<Scalar>("op");
  if (!can_pad(combine, x->dtype())) return nullptr;
  const double nothing = to_double(identity_of(combine, x->dtype()), x->dtype());
  const Expr length = x->extent(-1);
  const Expr pieces = sym::ceil_div(length, scan_piece);
  const Shape rows = part(x->shape(), 0, x->rank() - 1);
  x = widened(
      b, reshape(b, pad_axis(b, x, -1, 0, pieces * scan_piece - length, nothing), joined(rows, {pieces, scan_piece})));
  const Value earlier = pad_axis(b, reduce(b, combine, x, {-1}), -1, 1, -1, nothing);
  const Value starts = b.add(op::cumulative, {earlier}, {{"op", combine}, {"stays_wide", Int{1}}});
  const Value running = map(b, combine, {unsqueeze(b, starts, -1), cumulative(b, combine, x, -1)});
  return slice(b, reshape(b, cast(b, running, node.dtype()), joined(rows, {pieces * scan_piece})), -1, 0, length);
}

}  // namespace

Graph split_long_scans(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes(), is_long_scan)) return graph;
  return rewrite(graph, [](Builder& b, const Node& old, const Values& inputs) {
    return is_long_scan(old) ? scanned_in_pieces(b, old, inputs[0]) : nullptr;
  });
}

Graph split_long_reductions(const Graph& graph, const Traits& traits) {
  const auto piece_of_column = [&](const Node& node) {
    return traits.needs_many_rows ? rows_in_piece(node) : std::nullopt;
  };
  if (std::ranges::none_of(graph.nodes(), [&](const Node& node) {
        return is_long(node) || is_deep(node, traits) || piece_of_column(node);
      }))
    return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) {
    if (is_deep(old, traits)) return multiplied_in_pieces(b, old, inputs, pieces_of_depth(old, traits));
    if (const auto piece = piece_of_column(old)) return in_pieces(b, old, inputs[0], piece);
    return is_long(old) ? in_pieces(b, old, inputs[0]) : nullptr;
  });
}

}  // namespace ferrule::passes
