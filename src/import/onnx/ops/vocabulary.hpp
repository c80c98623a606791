// What several families of converters share, beyond the graph's own vocabulary.
#pragma once

#include "import/onnx/call.hpp"
#include "ops/vocabulary.hpp"

namespace ferrule::onnx {

using namespace ir;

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
/// Converts the node as the built-in op `name`, once its inputs and attributes have been replaced to suit that.
Item convert_as(Call& call, Text name);
/// The same for an op on [batch, channels, positions...], where input 0 and the result may have their channels last.
Value convert_in_layout(Call& call, Text name, bool has_channels_last);
/// Refuses the node if it has this input.
void refuse_input(Call& call, std::size_t i, Text name);

// Constants.
Value integer_vector(Builder& b, const Ints& elements);
Value real_vector(Builder& b, const std::vector<double>& elements, DType dtype = DType::f32);
/// From an attribute that lists strings.
Item string_vector(Call& call, Text name);

// Axes.
/// Non-negative, in the given order. Refuses repeats.
Ints distinct_axes(Ints axes, Int rank);

// Elementwise.
/// Clamps to the finite range of `to`, and casts.
Value saturating_cast(Builder& b, Value x, DType to);
/// An activation, named as its op is. It takes the parameters that it has from the front of `alphas` and `betas`.
using Activation = std::function<Value(Builder&, Value)>;
Activation activation_named(Text name, std::span<const double>& alphas, std::span<const double>& betas);

// Movement.
Value vector_of(Builder& b, const Exprs& elements);
/// A vector with one entry for each channel, shaped to broadcast along axis 1 of `x`.
Value per_channel(Builder& b, Value vector, Value x);
/// One position along an axis, which disappears.
Value pick(Builder& b, Value x, Int axis, Value position);
using ir::pick;

/// As `loop`, but unrolled if `trips` is a small enough number.
Values repeat(Call& call, Builder& b, Expr trips, const Values& initial, const LoopBody& body);
using ir::repeat;

// Attention.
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
