#include <numbers>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Ints reduced_axes(Call& call) {
  const Ints axes = axes_of(call, call.op_type() == "ReduceSum" ? 13 : 18).value_or(Ints{});
  return !call.flag("noop_with_empty_axes") && axes.empty() ? axes_between(0, call.input(0)->rank()) : axes;
}

template <Scalar op>
Value reduced(Call& call, Value x) {
  return reduce(call.b, op, x, reduced_axes(call), call.flag("keepdims", true));
}

template <Scalar op>
Item plain(Call& call) {
  return reduced<op>(call, call.input(0));
}

/// At a tie, PyTorch's `max(dim)` and pools differ from `amax` in their gradients. Where the exporter does not say
/// which it was, one axis means `max(dim)`.
template <Scalar op>
Item extremum(Call& call) {
  const bool has_one_axis = axes_of(call, 18).value_or(Ints{}).size() == 1;
  const bool is_amax = call.is_traced_from(op == Scalar::max ? "aten.amax" : "aten.amin");
  if (!call.is_traced_from("pooling.AdaptiveMaxPool") && (is_amax || !has_one_axis)) return plain<op>(call);
  return first_extremum(call.b, op, call.input(0), reduced_axes(call), call.flag("keepdims", true));
}

Item reduce_mean(Call& call) { return mean(call.b, call.input(0), reduced_axes(call), call.flag("keepdims", true)); }

Value unchanged(Builder&, Value x) { return x; }

Value as_real(Builder& b, Value x) { return is_float(x->dtype()) ? widened(b, x) : cast(b, x, DType::f64); }

/// after(sum(before(x)))
template <Value (*before)(Builder&, Value), Value (*after)(Builder&, Value)>
Item sum_between(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const Value wide = after == unchanged ? widened(b, x) : as_real(b, x);
  return cast(b, after(b, reduced<Scalar::add>(call, before(b, wide))), x->dtype());
}

Item reduce_log_sum_exp(Call& call) {
  const Value x = as_real(call.b, call.input(0));
  return cast(call.b, log_sum_exp(call.b, x, reduced_axes(call), call.flag("keepdims", true)), call.input(0)->dtype());
}

template <Scalar op>
Item position_of(Call& call) {
  return position_of_extremum(call.b, op, call.input(0), call.integer("axis", 0), call.flag("keepdims", true),
                              call.flag("select_last_index"));
}

template <Scalar op>
Item running(Call& call) {
  Builder& b = call.b;
  const Int axis = call.fixed_integers(scalar_input(call, 1)).front();
  const bool is_reversed = call.flag("reverse");
  Value x = is_reversed ? flip(b, call.input(0), axis) : call.input(0);
  if (call.flag("exclusive")) x = pad_axis(b, x, axis, 1, -1, op == Scalar::mul ? 1 : 0);
  x = cast(b, cumulative(b, op, widened(b, x), axis), x->dtype());
  return is_reversed ? flip(b, x, axis) : x;
}

/// No one shift suits every prefix, so prefixes double in length, each pair with its own shift.
Item running_log_sum_exp(Call& call) {
  Builder& outer = call.b;
  const Value x = widened(outer, call.input(0));
  const int axis = checked_axis(call.integer("axis", 0), x->rank());
  const Expr length = x->extent(axis);
  const Value doublings = div(outer, log(outer, number(outer, length + 1, DType::f64)), std::numbers::ln2);
  const auto extend = [&](Builder& b, Value round, const Values& carried) -> LoopStep {
    const Value source = sub(b, arange(b, length), map(b, Scalar::shift_left, {1, round}));
    const Value exists = along(b, less_equal(b, 0, source), axis, x->rank());
    const Value earlier = where(b, exists, take(b, carried[0], relu(b, source), axis), -infinity);
    const Value high = maximum(b, earlier, carried[0]);
    const Value gap = sub(b, minimum(b, earlier, carried[0]), high);
    return {.carried = {where(b, is_nan(b, gap), high, add(b, high, log1p(b, exp(b, gap))))}};
  };
  const Expr rounds = call.sizes(cast(outer, ceil(outer, doublings), DType::i64)).front();
  return cast(outer, repeat(call, outer, rounds, {x}, extend).front(), call.input(0)->dtype());
}

Value hardmax(Builder& b, Value x, Int axis) {
  return cast(b, equal(b, iota(b, x->shape(), axis), arg_extremum(b, Scalar::max, x, axis, true)), x->dtype());
}

/// Before opset 13, the axis and all after it count as one.
template <Value (*function)(Builder&, Value, Int)>
Item along_axis(Call& call) {
  const Value x = call.input(0);
  const int axis = checked_axis(call.integer("axis", call.opset < 13 ? 1 : -1), x->rank());
  if (call.opset >= 13) return function(call.b, x, axis);
  const Shape merged = joined(part(x->shape(), 0, axis), {sym::product(axes_from(x, axis))});
  return reshape(call.b, function(call.b, reshape(call.b, x, merged), axis), x->shape());
}

}  // namespace

OpRows reduction_ops() {
  return {
      {"ArgMax", position_of<Scalar::max>},
      {"ArgMin", position_of<Scalar::min>},
      {"CumProd", running<Scalar::mul>},
      {"CumSum", running<Scalar::add>},
      {"Hardmax", along_axis<hardmax>},
      {"LogCumSumExp", running_log_sum_exp},
      {"LogSoftmax", along_axis<log_softmax>},
      {"ReduceL1", sum_between<abs, unchanged>},
      {"ReduceL2", sum_between<square, sqrt>},
      {"ReduceLogSum", sum_between<unchanged, log>},
      {"ReduceLogSumExp", reduce_log_sum_exp},
      {"ReduceMax", extremum<Scalar::max>},
      {"ReduceMean", reduce_mean},
      {"ReduceMin", extremum<Scalar::min>},
      {"ReduceProd", plain<Scalar::mul>},
      {"ReduceSum", plain<Scalar::add>},
      {"ReduceSumSquare", sum_between<square, unchanged>},
      {"Softmax", along_axis<softmax>},
  };
}

}  // namespace ferrule::onnx
