// Convolution and pooling.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

// Far past any real stride or pad, and small enough that products of a few do not overflow.
constexpr Int max_step = Int{1} << 24;

/// A list with `count` entries, none below `least`, which is also their default.
Ints steps_attribute(Call& call, Text name, std::size_t count, Int least) {
  const Ints list = call.integers(name, Ints(count, std::max<Int>(least, 0)));
  if (list.size() != count) fail("the attribute '{}' has {} entries, and needs {}", name, list.size(), count);
  for (const Int entry : list) {
    if (entry < least || entry > max_step) fail("the attribute '{}' is {}, which is out of range", name, list);
  }
  return list;
}

Window explicit_window(Call& call, std::size_t rank) {
  const Ints pads = steps_attribute(call, "pads", 2 * rank, -max_step);
  const auto middle = pads.begin() + static_cast<Int>(rank);
  return {steps_attribute(call, "strides", rank, 1), steps_attribute(call, "dilations", rank, 1),
          Exprs(pads.begin(), middle), Exprs(middle, pads.end())};
}

Text padding_mode(Call& call) { return call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}); }

Shape kernel_of_weights(Call& call, Value weights) {
  const Shape kernel = axes_from(weights, checked_axis(2, weights->rank()));
  if (!call.has_attribute("kernel_shape")) return kernel;
  const Ints declared = steps_attribute(call, "kernel_shape", kernel.size(), 1);
  for (std::size_t i = 0; i < kernel.size(); ++i)
    call.b.unify(kernel[i], declared[i], "kernel_shape must fit the weights");
  return kernel;
}

Value with_bias(Call& call, Value y) { return call.has(2) ? add(call.b, y, per_channel(call.b, call.input(2), y)) : y; }

Item transposed_convolution(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const Value weights = input_of_rank(call, 1, x->rank());
  const Shape kernel = kernel_of_weights(call, weights);
  const int rank = static_cast<int>(kernel.size());
  Window window = explicit_window(call, rank);
  const Text mode = padding_mode(call);
  const Ints extra = steps_attribute(call, "output_padding", rank, 0);
  const Ints wanted = call.integers("output_shape", Ints{});
  if (!wanted.empty() && std::ssize(wanted) != rank && std::ssize(wanted) != rank + 2) {
    fail("output_shape {} does not fit {}", wanted, to_string(x->type));
  }
  Shape lengths;
  for (int i = 0; i < rank; ++i) {
    const Int stride = window.strides[i];
    const Expr size = x->extent(2 + i);
    const Expr whole = span_of_all(size, kernel, window, i) + extra[i];
    Expr& cropped = window.before[i];
    if (mode != "NOTSET") cropped = window.after[i] = 0;
    lengths.push_back(whole - cropped - window.after[i]);
    if (!wanted.empty() || mode.starts_with("SAME")) {
      lengths[i] = wanted.empty() ? size * stride : wanted.end()[i - rank];
      cropped = sym::floor_div(sym::max(whole - lengths[i], 0) + (mode == "SAME_UPPER" ? 0 : 1), 2);
    }
    b.require(lengths[i], "the padding crops more than the result has");
  }
  return with_bias(call, conv_transpose(b, x, weights, lengths, window, count_attribute(call, "group", 1)));
}

Item causal_convolution(Call& call) {
  Builder& b = call.b;
  const Value x = input_of_rank(call, 0, 3);
  const Value weights = input_of_rank(call, 1, 3);
  const Int dilation = count_attribute(call, "dilation", 1);
  const Expr history = (weights->extent(2) - 1) * dilation;
  const Value all = call.has(3) ? concat(b, {call.input(3), x}, 2) : pad_axis(b, x, 2, history, 0);
  b.unify(all->extent(2), history + x->extent(2), "the state must be as long as the kernel reaches back");
  call.set(1, slice(b, all, 2, x->extent(2), history));
  const Window window{{1}, {dilation}, {0}, {0}};
  const Value y =
      with_bias(call, conv(b, widened(b, all), widened(b, weights), window, call.fixed(weights->extent(0))));
  return cast(b, call.choice("activation", {"none", "silu", "swish"}) == "none" ? y : silu(b, y), x->dtype());
}

Shape kernel_attribute(Call& call) {
  const Ints sizes = steps_attribute(call, "kernel_shape", call.integers("kernel_shape").size(), 1);
  return {sizes.begin(), sizes.end()};
}

Pooling pool_of(Call& call) {
  const Shape kernel = kernel_attribute(call);
  return {kernel, window_of(call, call.input(0), kernel), call.flag("ceil_mode") && padding_mode(call) == "NOTSET"};
}

/// For each row-major offset among `positions`, the column-major one.
Value column_major_offsets(Builder& b, const Shape& positions) {
  const Exprs at = coordinates_of(positions);
  const Expr offset = flatten(Exprs(at.rbegin(), at.rend()), Shape(positions.rbegin(), positions.rend()));
  return flattened(b, index(b, positions, offset));
}

Item convert_max_pool(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const Pooling pool = pool_of(call);
  const bool is_column_major = call.flag("storage_order");
  if (!call.wants(1)) return max_pool(b, x, pool);
  auto [y, offsets] = max_pool_with_indices(b, x, pool);
  if (is_column_major) offsets = take(b, column_major_offsets(b, axes_from(x, 2)), offsets, 0);
  // ONNX counts from the start of the whole tensor.
  const Expr channel = flatten(part(coordinates_of(y->shape()), 0, 2), part(y->shape(), 0, 2));
  call.set(1, add(b, offsets, index(b, y->shape(), channel * sym::product(axes_from(x, 2)))));
  return y;
}

Item convert_average_pool(Call& call) {
  return average_pool(call.b, call.input(0), pool_of(call), call.flag("count_include_pad"));
}

Value lp_norm(Call& call, Value x, const Ints& axes, bool keep_axes) {
  Builder& b = call.b;
  const auto order = static_cast<double>(count_attribute(call, "p", 2));
  const Value sum = reduce(b, Scalar::add, map(b, Scalar::pow, {abs(b, widened(b, x)), order}), axes, keep_axes);
  return cast(b, map(b, Scalar::pow, {sum, 1 / order}), x->dtype());
}

Item lp_pool(Call& call) {
  const Pooling pool = pool_of(call);
  return lp_norm(call, pool_windows(call.b, call.input(0), pool, 0), pool.taps(), false);
}

Ints spatial_axes(Call& call) { return axes_between(2, call.input(0)->rank()); }

Item max_unpool(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const Shape kernel = kernel_attribute(call);
  input_of_rank(call, 0, static_cast<int>(kernel.size()) + 2);
  const Window window = explicit_window(call, kernel.size());
  Shape shape = x->shape();
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    shape[2 + i] = (shape[2 + i] - 1) * window.strides[i] + kernel[i] - window.before[i] - window.after[i];
    b.require(shape[2 + i], "the padding crops more than the result has");
  }
  if (call.has(2)) shape = call.sizes(call.input(2));
  const Value zeros = full(b, {sym::product(shape)}, 0, x->dtype());
  return reshape(b, scatter_at(b, zeros, x, {call.input(1)}), shape);
}

Item col2im(Call& call) {
  Builder& b = call.b;
  const Value x = input_of_rank(call, 0, 3);
  const Shape image = call.sizes(call.input(1));
  const Shape kernel = call.sizes(call.input(2));
  if (kernel.size() != image.size()) fail("the blocks {} do not fit the image {}", kernel, image);
  const std::size_t rank = image.size();
  const Window window = explicit_window(call, rank);
  const Expr channels = sym::floor_div(x->extent(1), sym::product(kernel));
  b.unify(channels * sym::product(kernel), x->extent(1), "the block size must divide axis 1");
  Shape blocks;
  for (std::size_t i = 0; i < rank; ++i) {
    const Expr room = image[i] + window.before[i] + window.after[i] - span_of(kernel, window, i);
    blocks.push_back(sym::floor_div(room, window.strides[i]) + 1);
    b.require(blocks[i], "the image is smaller than a block");
  }
  b.unify(sym::product(blocks), x->extent(2), "the number of blocks must fit the image");
  const Value by_block =
      move_axis(b, reshape(b, x, {x->extent(0), channels, sym::product(kernel), x->extent(2)}), 2, 3);
  return overlap_add(b, reshape(b, by_block, joined(joined({x->extent(0), channels}, blocks), kernel)), image, window);
}

}  // namespace

Window window_of(Call& call, Value x, const Shape& kernel) {
  if (x->shape().size() != kernel.size() + 2) fail("the kernel {} does not fit {}", kernel, to_string(x->type));
  Window window = explicit_window(call, kernel.size());
  const Text mode = padding_mode(call);
  for (std::size_t i = 0; i < kernel.size() && mode != "NOTSET"; ++i) {
    const Expr size = x->shape()[2 + i];
    const Expr covered = span_of_all(sym::ceil_div(size, window.strides[i]), kernel, window, i);
    const Expr total = mode == "VALID" ? 0 : sym::max(covered - size, 0);
    window.before[i] = sym::floor_div(total + (mode == "SAME_LOWER" ? 1 : 0), 2);
    window.after[i] = total - window.before[i];
  }
  return window;
}

Value convolve(Call& call, Value x, Value weights) {
  const Window window = window_of(call, x, kernel_of_weights(call, weights));
  return conv(call.b, x, weights, window, count_attribute(call, "group", 1));
}

OpRows window_ops() {
  return {
      {"AveragePool", convert_average_pool},
      {"CausalConvWithState", causal_convolution},
      {"Col2Im", col2im},
      {"Conv", [](Call& call) -> Item { return with_bias(call, convolve(call, call.input(0), call.input(1))); }},
      {"ConvTranspose", transposed_convolution},
      {"GlobalAveragePool", [](Call& call) -> Item { return mean(call.b, call.input(0), spatial_axes(call), true); }},
      {"GlobalLpPool", [](Call& call) -> Item { return lp_norm(call, call.input(0), spatial_axes(call), true); }},
      {"GlobalMaxPool",
       [](Call& call) -> Item { return first_extremum(call.b, Scalar::max, call.input(0), spatial_axes(call), true); }},
      {"LpPool", lp_pool},
      {"MaxPool", convert_max_pool},
      {"MaxUnpool", max_unpool},
  };
}

}  // namespace ferrule::onnx
