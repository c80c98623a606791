// Ops along axes: reductions, running sums, softmax and the norms.
#include <algorithm>
#include <numeric>

#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

void check_combination(const Node& node) {
  expect_operands(node, 1);
  const Scalar op = node.get<Scalar>("op");
  const bool is_associative = op == Scalar::add || op == Scalar::mul || op == Scalar::min || op == Scalar::max;
  if (!is_associative || !contains(info_of(op).domain, node.input(0)->dtype()) || node.input(0)->rank() == 0) {
    fail("cannot reduce {} by {}", to_string(node.input(0)->type), info_of(op).name);
  }
}

Type infer_reduce(const Node& node) {
  check_combination(node);
  const Value x = node.input(0);
  return {x->dtype(), part(x->shape(), 0, x->rank() - axis_count(node, "depth", x->rank()))};
}

Type infer_cumulative(const Node& node) {
  check_combination(node);
  return node.input(0)->type;
}

Type infer_normalization(const Node& node) {
  expect_operands(node, 1);
  const Value x = node.input(0);
  if (!contains(Domain::floats, x->dtype()) || x->rank() == 0) {
    fail("{} is not defined for {}", node.op->name, to_string(x->type));
  }
  return x->type;
}

Value decompose_softmax(Builder& b, const Node& node) {
  const Value x = widened(b, node.input(0));
  const Value weights = exp(b, sub(b, x, reduce(b, Scalar::max, x, {-1}, true)));
  return cast(b, mul(b, weights, div(b, 1, reduce(b, Scalar::add, weights, {-1}, true))), node.dtype());
}

Value decompose_norm(Builder& b, const Node& node) {
  const Ints axes = axes_between(-Int{axis_count(node, "depth", node.rank())}, 0);
  Value x = widened(b, node.input(0));
  if (node.is(op::layer_norm)) x = sub(b, x, mean(b, x, axes, true));
  const Value variance = mean(b, mul(b, x, x), axes, true);
  return cast(b, mul(b, x, div(b, 1, sqrt(b, add(b, variance, node.get<double>("epsilon"))))), node.dtype());
}

Value norm(Builder& b, const Op& op, Value x, Int first_axis, double epsilon) {
  return b.add(op, {x}, {{"depth", Int{x->rank() - checked_axis(first_axis, x->rank())}}, {"epsilon", epsilon}});
}

Value reduce_with(Builder& b, Attributes attributes, Value x, const Ints& axes, bool keep_axes) {
  if (axes.empty()) return x;
  std::vector<bool> is_reduced(x->rank());
  for (const Int axis : axes) is_reduced[checked_axis(axis, x->rank())] = true;
  Ints kept;
  Ints reduced;
  Shape with_ones = x->shape();
  for (int axis = 0; axis < x->rank(); ++axis) {
    (is_reduced[axis] ? reduced : kept).push_back(axis);
    if (is_reduced[axis]) with_ones[axis] = 1;
  }
  attributes.emplace_back("depth", Int{std::ssize(reduced)});
  const Value result = b.add(op::reduce, {transpose(b, x, joined(kept, reduced))}, std::move(attributes));
  return keep_axes ? reshape(b, result, with_ones) : result;
}

}  // namespace

const Op op::reduce{"reduce", infer_reduce};
const Op op::cumulative{"cumulative", infer_cumulative};
const Op op::softmax{"softmax", infer_normalization, decompose_softmax};
const Op op::layer_norm{"layer_norm", infer_normalization, decompose_norm};
const Op op::rms_norm{"rms_norm", infer_normalization, decompose_norm};

Value reduce(Builder& b, Scalar combine, Value x, const Ints& axes, bool keep_axes) {
  return reduce_with(b, {{"op", combine}}, x, axes, keep_axes);
}

Value first_extremum(Builder& b, Scalar combine, Value x, const Ints& axes, bool keep_axes) {
  return reduce_with(b, {{"op", combine}, {"first_wins", Int{1}}}, x, axes, keep_axes);
}

Value mean(Builder& b, Value x, const Ints& axes, bool keep_axes) {
  Shape counted(x->rank(), 1);
  for (const Int axis : axes) counted[checked_axis(axis, x->rank())] = x->extent(axis);
  const Value sum = reduce(b, Scalar::add, as_terms(b, x), axes, keep_axes);
  return cast(b, div(b, sum, number(b, sym::product(counted), sum->dtype())), x->dtype());
}

Value cumulative(Builder& b, Scalar combine, Value x, Int axis) {
  return move_axis(b, b.add(op::cumulative, {move_axis(b, x, axis, -1)}, {{"op", combine}}), -1, axis);
}

Value arg_extremum(Builder& b, Scalar combine, Value x, Int axis, bool keep_axis, bool last) {
  Value is_best = equal(b, x, reduce(b, combine, x, {axis}, true));
  if (is_float(x->dtype())) is_best = map(b, Scalar::bit_or, {is_best, is_nan(b, x)});
  const Value elsewhere = index(b, {}, last ? 0 : x->extent(axis));
  return reduce(b, last ? Scalar::max : Scalar::min, where(b, is_best, iota(b, x->shape(), axis), elsewhere), {axis},
                keep_axis);
}

Value softmax(Builder& b, Value x, Int axis) {
  return move_axis(b, b.add(op::softmax, {move_axis(b, x, axis, -1)}), -1, axis);
}

Value log_softmax(Builder& b, Value x, Int axis) {
  const Value wide = widened(b, x);
  const Value shifted = sub(b, wide, reduce(b, Scalar::max, wide, {axis}, true));
  // The largest element adds exactly 1 to the sum, and would round the others away. So they are summed without it, and
  // what adding it loses is put back after the logarithm.
  const Value is_peak = equal(b, shifted, 0);
  const Value ties = sub(b, reduce(b, Scalar::add, cast(b, is_peak, wide->dtype()), {axis}, true), 1);
  const Value rest = add(b, reduce(b, Scalar::add, where(b, is_peak, 0, exp(b, shifted)), {axis}, true), ties);
  const Value sum = add(b, rest, 1);
  return cast(b, sub(b, shifted, add(b, log(b, sum), div(b, sub(b, rest, sub(b, sum, 1)), sum))), x->dtype());
}

Value layer_norm(Builder& b, Value x, Int first_axis, double epsilon) {
  return norm(b, op::layer_norm, x, first_axis, epsilon);
}

Value rms_norm(Builder& b, Value x, Int first_axis, double epsilon) {
  return norm(b, op::rms_norm, x, first_axis, epsilon);
}

}  // namespace ferrule::ir
