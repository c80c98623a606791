// One op is a convolution, its transpose and both of its gradients. Each gets the form that suits it.
#include "import/stablehlo/ops/families.hpp"
#include "ops/movement.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

/// The axes named `first` and `second`, and then the spatial ones.
Ints order_of(const Attribute& layout, std::string_view first, std::string_view second, Int rank) {
  std::vector<std::string> names{std::string(first), std::string(second)};
  while (std::ssize(names) < rank) names.push_back(std::to_string(names.size() - 2));
  Ints order;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(layout.items, name, &Attribute::text);
    if (found == layout.items.end() || std::ssize(layout.items) != rank)
      fail("its dimension numbers must name each of {} axes, such as '{}'", rank, name);
    order.push_back(found - layout.items.begin());
  }
  return order;
}

/// x is [batch, channels, positions...], and weights are [outputs, channels / groups, kernel...].
struct Convolution {
  Value x;
  Value weights;
  Window window;
  Ints spacing;  ///< Between the elements of `x`.
  Int groups;

  int spatial_axes() const { return x->rank() - 2; }
  Shape kernel() const { return axes_from(weights, 2); }
  Expr span(int i) const { return (weights->extent(2 + i) - 1) * window.dilations[i] + 1; }
  Expr positions(int i) const {
    const Expr spread = (x->extent(2 + i) - 1) * spacing[i] + 1;
    return sym::floor_div(spread + window.before[i] + window.after[i] - span(i), window.strides[i]) + 1;
  }
};

/// Each group of outputs sees its own part of the batch. Those parts become groups of channels.
Value batch_as_channels(Builder& b, Value x, Int groups) {
  const Expr batch = sym::floor_div(x->extent(0), groups);
  const Value split = reshape(b, x, joined({groups, batch}, axes_from(x, 1)));
  return reshape(b, move_axis(b, split, 0, 1), joined({batch, groups * x->extent(1)}, axes_from(x, 2)));
}

Value channels_as_batch(Builder& b, Value x, Int groups) {
  const Expr channels = sym::floor_div(x->extent(1), groups);
  const Value split = reshape(b, x, joined({x->extent(0), groups, channels}, axes_from(x, 2)));
  return reshape(b, move_axis(b, split, 1, 0), joined({groups * x->extent(0), channels}, axes_from(x, 2)));
}

/// A spread-out input is a transposed convolution, which multiplies none of the zeros between its elements.
Value as_transposed(Builder& b, const Convolution& c) {
  Window window{.strides = c.spacing, .dilations = c.window.dilations};
  Shape lengths;
  Value weights = c.weights;
  for (int i = 0; i < c.spatial_axes(); ++i) {
    weights = flip(b, weights, 2 + i);
    lengths.push_back(c.positions(i));
    b.require(lengths.back(), "the input is smaller than the window");
    window.before.push_back(c.span(i) - 1 - c.window.before[i]);
  }
  const Expr outputs = sym::floor_div(weights->extent(0), c.groups);
  const Value grouped = reshape(b, weights, joined({c.groups, outputs, weights->extent(1)}, c.kernel()));
  weights = reshape(b, move_axis(b, grouped, 1, 2), joined({c.groups * weights->extent(1), outputs}, c.kernel()));
  return conv_transpose(b, c.x, weights, lengths, window, c.groups);
}

/// The gradient of a transposed convolution's weights has a whole image as its kernel. There the operands change
/// places: the spread-out input is a dilated kernel, which slides backwards over the other.
Value with_operands_exchanged(Builder& b, const Convolution& c) {
  Window window{.strides = c.window.strides, .dilations = c.spacing};
  Shape positions;
  for (int i = 0; i < c.spatial_axes(); ++i) {
    positions.push_back(c.positions(i));
    window.before.push_back(positions.back() - 1 - c.window.before[i]);
    window.after.push_back(positions.back() - 1 - c.window.after[i]);
  }
  const Value y =
      conv(b, batch_as_channels(b, c.weights, c.groups), channels_as_batch(b, c.x, c.groups), window, c.groups);
  const Value split = reshape(b, y, joined({y->extent(0), c.groups, c.x->extent(0)}, positions));
  Value result = move_axis(b, move_axis(b, split, 2, 0), 2, 1);
  result = reshape(b, result, joined({c.x->extent(0), c.weights->extent(0)}, positions));
  for (int i = 0; i < c.spatial_axes(); ++i) result = flip(b, result, 2 + i);
  return result;
}

Value convolved(Builder& b, Convolution c) {
  if (c.spatial_axes() == 0) {
    const Window single{{1}, {1}, {0}, {0}};
    return squeeze(b, conv(b, unsqueeze(b, c.x, -1), unsqueeze(b, c.weights, -1), single, c.groups), -1);
  }
  const Ints ones(c.spatial_axes(), 1);
  if (c.spacing != ones && c.window.strides == ones) {
    Expr positions = 1;
    for (int i = 0; i < c.spatial_axes(); ++i) positions *= c.positions(i);
    if (sym::estimate(sym::product(c.kernel())) <= sym::estimate(positions)) return as_transposed(b, c);
    if (c.window.dilations == ones) return with_operands_exchanged(b, c);
  }
  Exprs between(c.x->rank(), 0);
  for (int i = 0; i < c.spatial_axes(); ++i) between[2 + i] = c.spacing[i] - 1;
  const Exprs none(c.x->rank(), 0);
  c.x = padded(b, c.x, scalar(b, 0, c.x->dtype()), none, none, between);
  return conv(b, c.x, c.weights, c.window, c.groups);
}

/// The gradient of a depthwise convolution's weights: `x` and the weights are both [groups, batch, positions...]. Each
/// group would be a product with one column, so this is a plain sum, with the groups side by side in a vector.
Value depthwise_gradient(Builder& b, const Convolution& c) {
  const int rank = c.x->rank();
  const Value patches = windows(b, c.x, c.kernel(), c.window, 0);
  const Shape each_position = joined(joined(part(c.x->shape(), 0, 2), Shape(c.spatial_axes(), 1)), c.kernel());
  // [positions..., groups, batch, kernel...]
  const Ints order = joined(joined(axes_between(2, rank), {0, 1}), axes_between(rank, patches->rank()));
  const Value factors = broadcast_to(b, reshape(b, c.weights, each_position), patches->shape());
  const Value terms = mul(b, widened(b, transpose(b, patches, order)), widened(b, transpose(b, factors, order)));
  const Value sums = reduce(b, Scalar::add, terms, axes_between(rank - 1, terms->rank()));
  return unsqueeze(b, move_axis(b, cast(b, sums, c.x->dtype()), -1, 0), 0);
}

Value convolved_in_batch_groups(Builder& b, Convolution c) {
  const bool is_depthwise = c.x->extent(0) == c.groups && c.weights->extent(0) == c.groups;
  if (is_depthwise && c.x->extent(1) == c.weights->extent(1) && c.spacing == Ints(c.spatial_axes(), 1))
    return depthwise_gradient(b, c);
  c.x = batch_as_channels(b, c.x, c.groups);
  return convolved(b, c);
}

Results convolution(Call& call, const Exprs& padding) {
  Builder& b = call.b;
  const Int rank = call[0]->rank();
  const Attributes& layouts = call.attribute("dimension_numbers").items;
  if (layouts.size() != 3) fail("its dimension numbers must have three layouts");
  const Ints input_order = order_of(layouts[0], "b", "f", rank);
  const Ints weight_order = order_of(layouts[1], "o", "i", rank);
  const Ints output_order = order_of(layouts[2], "b", "f", rank);
  const Int spatial = rank - 2;
  Window window{call.positive_integers("window_strides", spatial), call.positive_integers("rhs_dilation", spatial)};
  for (Int i = 0; i < spatial; ++i) {
    window.before.push_back(padding[2 * i]);
    window.after.push_back(padding[2 * i + 1]);
  }
  const Ints is_reversed = call.integers("window_reversal", spatial, 0);
  const Int feature_groups = call.integer("feature_group_count", 1);
  const Int batch_groups = call.integer("batch_group_count", 1);
  if (std::min(feature_groups, batch_groups) != 1) fail("one of its group counts must be 1, and the other positive");
  const DType result = call.result_type().dtype;
  // The kernel may be longer than the input, and the gradient of that has an empty operand.
  const std::optional<Items> zeros = call.declared_zeros();
  if (zeros && std::ranges::any_of(joined(*zeros, {call.item(0), call.item(1)}), is_empty)) return *zeros;

  return bilinear(b, call.item(0), call.item(1), [&](Value x, Value weights) {
    const bool is_narrowed = is_float(x->dtype()) && (!is_float(result) || bits_of(x->dtype()) > bits_of(result));
    const DType sums = is_narrowed ? x->dtype() : result;
    Convolution c{transpose(b, cast(b, x, sums), input_order), transpose(b, cast(b, weights, sums), weight_order),
                  window, call.positive_integers("lhs_dilation", spatial), feature_groups * batch_groups};
    for (Int i = 0; i < spatial; ++i) {
      if (is_reversed[i] != 0) c.weights = flip(b, c.weights, 2 + i);
    }
    const Value y = batch_groups > 1 ? convolved_in_batch_groups(b, c) : convolved(b, c);
    return transpose(b, converted(b, y, result), inverse_of(output_order));
  });
}

Int padded_ends(const Call& call) { return 2 * std::max(call[0]->rank() - 2, 0); }

}  // namespace

Converters convolution_ops() {
  const auto fixed = [](Call& call) {
    return convolution(call, as_exprs(call.integers("padding", padded_ends(call), 0)));
  };
  const auto dynamic = [](Call& call) { return convolution(call, call.sizes(2, padded_ends(call))); };
  return {{"stablehlo.convolution", {fixed, Converter::handled}},
          {"stablehlo.dynamic_conv", {dynamic, Converter::handled}}};
}

}  // namespace ferrule::stablehlo
