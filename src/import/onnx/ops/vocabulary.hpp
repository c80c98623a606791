// What several families of converters share, beyond the graph's own vocabulary.
#pragma once

#include <limits>

#include "import/onnx/call.hpp"
#include "ops/host.hpp"

namespace ferrule::onnx {

using namespace ir;

constexpr double infinity = std::numeric_limits<double>::infinity();

// Reading a node.
/// The `axes` attribute before opset `input_since`, and input 1 from then on.
std::optional<Ints> axes_of(Call& call, Int input_since);
/// Input `i`, which must have this many axes.
Value input_of_rank(Call& call, std::size_t i, int rank);
/// Input `i`, which must have one element, with no axes.
Value scalar_input(Call& call, std::size_t i);
/// An integer attribute that counts something: from 1 to 2^31.
Int count_attribute(Call& call, Text name, std::optional<Int> otherwise = std::nullopt);
/// An attribute that names an element type. 0 means that it is absent.
DType type_attribute(Call& call, Text name, DType otherwise);
/// Refuses the node if it has this input.
void refuse_input(Call& call, std::size_t i, Text name);

// Axes.
/// `first`, `first + 1`... up to but without `end`.
Ints axis_range(Int first, Int end);
/// Non-negative, in the given order. Refuses repeats.
Ints distinct_axes(Ints axes, Int rank);
inline Shape axes_from(Value x, int first) { return part(x->shape(), std::min(first, x->rank()), x->rank()); }
Shape with_extent(Shape shape, int axis, Expr extent);

// Elementwise.
inline Value abs(Builder& b, Value x) { return map(b, Scalar::abs, {x}); }
inline Value floor(Builder& b, Value x) { return map(b, Scalar::floor, {x}); }
inline Value ceil(Builder& b, Value x) { return map(b, Scalar::ceil, {x}); }
inline Value round(Builder& b, Value x) { return map(b, Scalar::round, {x}); }
inline Value square(Builder& b, Value x) { return mul(b, x, x); }
inline Value both(Builder& b, Value x, Value y) { return x && y ? map(b, Scalar::bit_and, {x, y}) : x ? x : y; }
inline Value either(Builder& b, Value x, Value y) { return map(b, Scalar::bit_or, {x, y}); }
inline Value differ(Builder& b, Operand x, Operand y) { return map(b, Scalar::ne, {x, y}); }
inline Value between(Builder& b, Value x, Operand low, Operand high) {
  return both(b, less_equal(b, low, x), less_equal(b, x, high));
}
/// Adds `term` unless it is null.
inline Value plus(Builder& b, Value x, Value term) { return x && term ? add(b, x, term) : x ? x : term; }
/// Half precision becomes f32, so that a formula of several steps rounds once.
inline Value widened(Builder& b, Value x) { return is_half(x->dtype()) ? cast(b, x, DType::f32) : x; }
/// A size as a number with no axes.
inline Value number(Builder& b, Expr size, DType dtype = DType::i64) { return cast(b, index(b, {}, size), dtype); }
/// 0, 1... as a vector.
inline Value arange(Builder& b, Expr length, DType dtype = DType::i64) { return cast(b, iota(b, {length}, 0), dtype); }
/// The weight of a pixel at this distance, in cubic convolution.
Value cubic_weight(Builder& b, Value distance, double coefficient);
/// Clamps to the finite range of `to`, and casts.
Value saturating_cast(Builder& b, Value x, DType to);
/// An activation, named as its op is. It takes the parameters that it has from the front of `alphas` and `betas`.
using Activation = std::function<Value(Builder&, Value)>;
Activation activation_named(Text name, std::span<const double>& alphas, std::span<const double>& betas);

// Movement.
Value vector_of(Builder& b, const Exprs& elements);
/// A vector, shaped to broadcast along `axis` of a tensor with `rank` axes.
Value along(Builder& b, Value vector, Int axis, Int rank);
/// A vector with one entry for each channel, shaped to broadcast along axis 1 of `x`.
Value per_channel(Builder& b, Value vector, Value x);
inline Value flattened(Builder& b, Value x) { return reshape(b, x, {x->elements()}); }
/// One position along an axis, which disappears.
Value pick(Builder& b, Value x, Int axis, Expr position);
Value pick(Builder& b, Value x, Int axis, Value position);
Value stack(Builder& b, Values pieces, Int axis);
Value flip(Builder& b, Value x, Int axis);
Value pad_axis(Builder& b, Value x, Int axis, Expr before, Expr after, double fill = 0);

/// Where to go along one axis: an expression of the coordinates, or a tensor of indices that broadcasts.
using Place = std::variant<Expr, Value>;
using Places = std::vector<Place>;
inline Places places_of(const Exprs& position) { return {position.begin(), position.end()}; }
Value gather_at(Builder& b, Value data, const Shape& shape, const Places& places);
Value scatter_at(Builder& b, Value data, Value updates, const Places& places, std::optional<Scalar> combine = {});

/// As `loop`, but unrolled if `trips` is a small enough number.
Values repeat(Call& call, Builder& b, Expr trips, const Values& initial, const LoopBody& body);

// Attention.
/// [batch, positions, heads * width] to [batch, heads, positions, width], and back.
Value split_heads(Builder& b, Value x, Expr heads);
Value merge_heads(Builder& b, Value x);
/// One mask from booleans that keep keys and floats to add. Either may be null.
Value joint_mask(Builder& b, Value keep, Value bias);
/// Rotates the first channels of x[batch, heads, positions, width] by angles [batch, positions, pairs].
Value rotate(Builder& b, Value x, Value cosines, Value sines, bool is_interleaved);

// Convolution.
/// From the attributes `strides`, `dilations`, `pads` and `auto_pad`.
Window window_of(Call& call, Value x, const Shape& kernel);
/// With those attributes, `group` and `kernel_shape`.
Value convolve(Call& call, Value x, Value weights);

}  // namespace ferrule::onnx
