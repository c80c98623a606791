#include <numeric>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Ints reduced_axes(Call& call) {
  Ints axes = axes_of(call, call.op_type() == "ReduceSum" ? 13 : 18).value_or(Ints{});
  if (!call.flag("noop_with_empty_axes") && axes.empty()) {
    axes.resize(call.input(0)->rank());
    std::iota(axes.begin(), axes.end(), 0);
  }
  return axes;
}

template <Scalar op>
Item plain(Call& call) {
  return reduce(call.b, op, call.input(0), reduced_axes(call), call.flag("keepdims", true));
}

Item reduce_mean(Call& call) { return mean(call.b, call.input(0), reduced_axes(call), call.flag("keepdims", true)); }

/// Before opset 13, the axis and all after it count as one.
template <Value (*function)(Builder&, Value, Int)>
Item along_axis(Call& call) {
  const Value x = call.input(0);
  const int axis = checked_axis(call.integer("axis", call.opset < 13 ? 1 : -1), x->rank());
  if (call.opset >= 13) return function(call.b, x, axis);
  const Shape merged = joined(part(x->shape(), 0, axis), {sym::product(part(x->shape(), axis, x->rank()))});
  return reshape(call.b, function(call.b, reshape(call.b, x, merged), axis), x->shape());
}

}  // namespace

OpRows reduction_ops() {
  return {
      {"LogSoftmax", along_axis<log_softmax>}, {"ReduceMax", plain<Scalar::max>},  {"ReduceMean", reduce_mean},
      {"ReduceMin", plain<Scalar::min>},       {"ReduceProd", plain<Scalar::mul>}, {"ReduceSum", plain<Scalar::add>},
      {"Softmax", along_axis<softmax>},
  };
}

}  // namespace ferrule::onnx
