// The primitives: all that passes, the interpreter and the back ends need to know. Every other op decomposes to them.
#pragma once

#include "graph/builder.hpp"

namespace ferrule::ir::op {

/// {name, dtype, shape}
extern const Op input;
/// {value}
extern const Op constant;
/// {shape, value}: an i64 that is an expression of the coordinates.
extern const Op index;
/// {op, dtype for casts}: one scalar operation on operands of equal shape.
extern const Op map;
/// {shape, index, guards, fill, inverse if it is one-to-one}: see `View`.
extern const Op view;
/// A copy that is stored in row-major order. Nothing fuses across it.
extern const Op contiguous;
/// {axis}
extern const Op concat;
/// (data, indices...) {shape, extents, index}: a view whose index also has a variable for each tensor of indices.
/// Those have the result's shape. A negative index counts from its extent, and one out of range fails the run.
extern const Op gather;
/// (data, updates, indices...) {shape, extents, index, op to combine with}: the reverse, over the shape of `updates`.
extern const Op scatter;
/// {op, depth, first_wins: see `first_extremum`}: combines the last `depth` axes away. {is_product} marks the
/// depth of a product, which is summed and stored as a contraction's is.
extern const Op reduce;
/// {op}: the running combination along the last axis, each element included.
extern const Op cumulative;
/// {batch_axes, depth}: a[batch..., rows..., depth...] times b[batch..., depth..., n] is [batch..., rows..., n].
/// With {dtype}, narrow operands are summed in that type: integers in i32, or 8-bit floats in f32. {depth_is_outer} is
/// the hint that both operands lie in memory with their depth outermost. {rhs_is_small} promises that no element of b
/// is further than 64 from zero. {is_unpacked} says that b has been left as it lies, and {rhs_depth_is_outer}
/// that b alone is read with its depth outermost. One matrix of 8-bit floats may be followed by an f32 scale for
/// each square of it, whose side is `scaled_square`.
extern const Op contract;
/// q[batch..., queries, d] times k[batch..., keys, d]. It appears only under an `attend`, and is never stored.
extern const Op scores;
/// (logits, v) {zeroing, weighing if not the first}: softmax(logits) times v[batch..., keys, d], with logits
/// elementwise in `scores`.
extern const Op attend;

/// Softmax over the last axis. It is no primitive, but stays whole until attention has been recognised.
extern const Op softmax;

/// {label, kind}: the result of a labelled block, unchanged.
extern const Op block;
/// The sum over the segments of [..., segments, n, 2] of the squared magnitudes, for the bins 0 to n / 2.
extern const Op segment_power;

/// For the text form. Null if there is none.
const Op* named(std::string_view name);

}  // namespace ferrule::ir::op

namespace ferrule::ir {

/// As much of the depth as the tensor cores sum before their result is added up in f32.
constexpr Int scaled_square = 128;

/// Element `p` of the result is element `index(p)` of the operand if no guard is negative there, and otherwise `fill`.
struct View {
  Shape shape;
  Exprs index;
  Exprs guards;
  double fill = 0;
  /// For a view that only rearranges: where each element of the operand goes, in the operand's coordinates.
  std::optional<Exprs> inverse;
};

/// What a view node does. For any other node, the view that changes nothing.
View view_of(Value value);
/// The operand of a view node, or any other node itself.
inline Value viewed(Value value) { return value->is(op::view) ? value->input(0) : value; }
/// Each reshape of a transpose may double an index. Past this, storing the elements is cheaper than computing where
/// they are.
inline bool is_too_intricate(std::span<const Expr> position) { return sym::complexity(position) > 200; }
/// Composes with a view underneath, and disappears if it changes nothing.
Value view(Builder& b, Value x, View how);

/// What `attend` makes of its logits. The last two serve its gradient.
enum class Weighing : std::uint8_t {
  softmax,
  as_given,    ///< They are the weights already.
  statistics,  ///< Gives each query's largest logit and its sum of exp(logit - largest). `v` is 2 wide, and is not
               ///< read.
};
inline Weighing weighing_of(const Node& attend) {
  return attend.find<Int>("weighing") ? static_cast<Weighing>(attend.get<Int>("weighing")) : Weighing::softmax;
}
/// The queries whose weights are 0 instead of NaN.
enum class Zeroing : std::uint8_t {
  none,
  masked,  ///< Those whose logits are all minus infinity.
  nan,     ///< All of them, as exported graphs have it.
};
inline Zeroing zeroing_of(const Node& attend) { return static_cast<Zeroing>(attend.get<Int>("zeroing")); }
/// The softmax along the last axis, with those queries zeroed.
Value attention_weights(Builder& b, Value logits, Zeroing zeroing);
Value attend(Builder& b, Value logits, Value values, Weighing weighing);

Value contiguous(Builder& b, Value x);
Value contract(Builder& b, Value lhs, Value rhs, Int batch_axes, Int depth, std::optional<DType> sums = std::nullopt);
/// `index` is over the coordinates of `shape`, and `sym::variable(i, extents[i])` for each of `indices`.
Value gather(Builder& b, Value data, const Values& indices, const Exprs& extents, const Shape& shape,
             const Exprs& index);
Value scatter(Builder& b, Value data, Value updates, const Values& indices, const Exprs& extents, const Exprs& index,
              std::optional<Scalar> combine = std::nullopt);

inline bool is_map(Value value, Scalar scalar) { return value->is(op::map) && value->get<Scalar>("op") == scalar; }
/// The number that every element is known to be.
std::optional<Number> uniform_value(Value value);
inline bool is_number(Value value, double number) {
  const auto known = uniform_value(value);
  return known && to_double(*known, value->dtype()) == number;
}

}  // namespace ferrule::ir
