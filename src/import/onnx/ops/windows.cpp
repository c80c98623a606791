// Convolution and pooling.
#include <numeric>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Ints last_axes(Int count) {
  Ints axes(std::max<Int>(count, 0));
  std::iota(axes.begin(), axes.end(), -count);
  return axes;
}

Window window_of(Call& call, Value x, const Shape& kernel) {
  const std::size_t rank = kernel.size();
  Window window{call.integers("strides", Ints(rank, 1)), call.integers("dilations", Ints(rank, 1))};
  const Ints pads = call.integers("pads", Ints(2 * rank, 0));
  if (x->shape().size() != rank + 2 || window.strides.size() != rank || window.dilations.size() != rank ||
      pads.size() != 2 * rank) {
    fail("the kernel {}, strides, dilations and pads do not fit {}", kernel, to_string(x->type));
  }
  const Text mode = call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
  for (std::size_t i = 0; i < rank; ++i) {
    Expr before = mode == "NOTSET" ? pads[i] : 0;
    Expr after = mode == "NOTSET" ? pads[rank + i] : 0;
    if (mode.starts_with("SAME")) {
      const Expr size = x->shape()[2 + i];
      const Expr covered =
          (sym::ceil_div(size, window.strides[i]) - 1) * window.strides[i] + (kernel[i] - 1) * window.dilations[i] + 1;
      const Expr total = sym::max(covered - size, 0);
      before = sym::floor_div(total + (mode == "SAME_LOWER" ? 1 : 0), 2);
      after = total - before;
    }
    window.before.push_back(before);
    window.after.push_back(after);
  }
  return window;
}

Item convolution(Call& call) {
  const Value x = call.input(0);
  const Value weights = call.input(1);
  call.ignore("kernel_shape");
  const Shape kernel = part(weights->shape(), checked_axis(2, weights->rank()), weights->rank());
  const Value y = conv(call.b, x, weights, window_of(call, x, kernel), call.integer("group", 1));
  return call.has(2) ? add(call.b, y, per_channel(call.b, call.input(2), y)) : y;
}

Item max_pool(Call& call) {
  const Value x = call.input(0);
  const Ints sizes = call.integers("kernel_shape");
  const Shape kernel(sizes.begin(), sizes.end());
  if (call.flag("ceil_mode")) fail("ceil_mode is not supported");
  call.ignore("storage_order");
  const double lowest = to_double(lowest_of(x->dtype()), x->dtype());
  return reduce(call.b, Scalar::max, windows(call.b, x, kernel, window_of(call, x, kernel), lowest),
                last_axes(std::ssize(kernel)));
}

Item global_average_pool(Call& call) { return mean(call.b, call.input(0), last_axes(call.input(0)->rank() - 2), true); }

}  // namespace

OpRows window_ops() {
  return {
      {"Conv", convolution},
      {"GlobalAveragePool", global_average_pool},
      {"MaxPool", max_pool},
  };
}

}  // namespace ferrule::onnx
