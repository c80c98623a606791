// One thread, or one block of a GPU, computes each result of a reduction. Where results are few and long, the pieces of
// each are reduced first, in parallel. The pieces depend on the shape alone, and so does the result.
#include <algorithm>

#include "ops/ops.hpp"
#include "ops/primitives.hpp"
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

Value in_pieces(Builder& b, const Node& node, Value x) {
  const Scalar combine = node.get<Scalar>("op");
  const Shape summed = part(x->shape(), node.rank(), x->rank());
  const Expr length = sym::product(summed);
  const Expr piece = piece_of(summed);
  const Expr pieces = piece == usual_piece ? sym::ceil_div(length, piece) : sym::floor_div(length, piece);
  if (pieces * piece != length) {
    // A view's fill is a double, which cannot hold the ends of a 64-bit integer.
    if (is_integer(x->dtype()) && bits_of(x->dtype()) == 64 && (combine == Scalar::min || combine == Scalar::max))
      return nullptr;
    const Exprs none(node.rank(), 0);
    x = pad(b, reshape(b, x, joined(node.shape(), {length})), joined(none, {0}),
            joined(none, {pieces * piece - length}), to_double(identity_of(combine, x->dtype()), x->dtype()));
  }
  x = reshape(b, x, joined(node.shape(), {pieces, piece}));
  // Half precision would round each piece's result.
  x = cast(b, x, is_half(x->dtype()) ? DType::f32 : x->dtype());
  return cast(b, reduce(b, combine, reduce(b, combine, x, {-1}), {-1}), node.dtype());
}

}  // namespace

Graph split_long_reductions(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes(), is_long)) return graph;
  return rewrite(graph, [](Builder& b, const Node& old, const Values& inputs) {
    return is_long(old) ? in_pieces(b, old, inputs[0]) : nullptr;
  });
}

}  // namespace ferrule::passes
