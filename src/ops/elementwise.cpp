#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/rules.hpp"
#include "ops/training.hpp"

namespace ferrule::ir {
namespace {

Type infer_map(const Node& node) {
  const Scalar scalar = node.get<Scalar>("op");
  const ScalarInfo& info = info_of(scalar);
  expect_operands(node, info.arity);
  const Type& last = node.inputs.back()->type;
  for (int i = 0; i < info.arity; ++i) {
    const Type& type = node.inputs[i]->type;
    const bool is_condition = scalar == Scalar::select && i == 0;
    if (is_condition && type.dtype != DType::boolean) fail("a condition must be bool, not {}", to_string(type));
    if (type.shape != last.shape || (!is_condition && type.dtype != last.dtype)) {
      fail("the operands of {} must have one type, not {} and {}", info.name, to_string(type), to_string(last));
    }
  }
  if (scalar == Scalar::select) return last;
  if (scalar == Scalar::bitcast) {
    const DType to = node.get<DType>("dtype");
    if (size_of(to) != size_of(last.dtype) || to == DType::boolean || last.dtype == DType::boolean) {
      fail("cannot read the bits of {} as {}", name_of(last.dtype), name_of(to));
    }
    return {to, last.shape};
  }
  const DType result = scalar == Scalar::cast ? node.get<DType>("dtype") : last.dtype;
  const bool is_device_rounding = result == DType::f8e4m3 && last.dtype == DType::f32;
  if (!contains(info.domain, last.dtype) || (is_storage_only(result) && !is_device_rounding)) {
    fail("{} is not defined for {}", info.name, to_string(last));
  }
  return {is_comparison(scalar) ? DType::boolean : result, last.shape};
}

bool is_one(Value x) { return uniform_value(x).value_or(Number{}).real == 1; }

Value widen(Builder& b, Value x) {
  const DType from = x->dtype();
  const Value code = bitcast(b, x, DType::u8);
  if (is_integer(from)) {
    const int unused = 8 - bits_of(from);
    const Value high =
        bitcast(b, map(b, Scalar::shift_left, {code, unused}), is_signed_integer(from) ? DType::i8 : DType::u8);
    return map(b, Scalar::shift_right, {high, unused});
  }
  const Tensor table(DType::f32, {256});
  for (int i = 0; i < 256; ++i) store_element(DType::f32, table.data(), i, load_element(from, &i, 0));
  return take(b, constant(b, table), code, 0);
}

// The same steps as `store_element`, so that both round alike.
Value small_float_code(Builder& b, Value x, DType to) {
  const Value bits = bitcast(b, x, DType::i32);
  const auto field = [&](Value value) { return map(b, Scalar::shift_right, {bitcast(b, value, DType::i32), 23}); };
  if (to == DType::f8e8m0) return where(b, less(b, 0, x), field(mul(b, x, 4.0 / 3)), 255);
  const FloatFormat format = format_of(to);
  const Value magnitude = minimum(b, map(b, Scalar::abs, {x}), 0x1p100);
  const Value exponent = maximum(b, sub(b, field(magnitude), 127), 1 - format.bias);
  const Value scale = map(b, Scalar::shift_left, {sub(b, format.mantissa_bits + 127, exponent), 23});
  const Value mantissa = map(b, Scalar::round, {mul(b, magnitude, bitcast(b, scale, DType::f32))});
  Value code = add(b, map(b, Scalar::shift_left, {add(b, exponent, format.bias - 1), format.mantissa_bits}),
                   cast(b, mantissa, DType::i32));
  const int past_range = format.infinity_code >= 0 ? format.infinity_code
                         : format.nan_code >= 0    ? format.nan_code
                                                   : format.largest_code;
  code = where(b, less_equal(b, code, format.largest_code), code, past_range);
  Value is_negative = less(b, bits, 0);
  if (!format.has_negative_zero()) is_negative = map(b, Scalar::bit_and, {is_negative, less(b, 0, code)});
  code = where(b, is_negative, map(b, Scalar::bit_or, {code, format.sign_bit()}), code);
  return where(b, is_nan(b, x), format.nan_code >= 0 ? format.nan_code : format.sign_bit(), code);
}

// As in `ml_dtypes`, an integer out of range wraps, and a float out of range gives 0.
Value small_integer_code(Builder& b, Value x, DType to) {
  if (is_float(x->dtype())) {
    const Value is_above = less(b, to_double(lowest_of(to), to) - 1, x);
    x = where(b, map(b, Scalar::bit_and, {is_above, less(b, x, to_double(highest_of(to), to) + 1)}), x, 0);
  }
  return map(b, Scalar::bit_and, {cast(b, x, DType::i32), (1 << bits_of(to)) - 1});
}

Value narrow(Builder& b, Value x, DType to) {
  const Value code = is_float(to) ? small_float_code(b, cast(b, x, DType::f32), to) : small_integer_code(b, x, to);
  return b.add(op::map, {cast(b, code, DType::u8)}, {{"op", Scalar::bitcast}, {"dtype", to}, {"is_rounding", Int{1}}});
}

}  // namespace

const Op op::map{"map", infer_map};

Value map(Builder& b, Scalar scalar_op, const std::vector<Operand>& operands) {
  Shape shape;
  DType dtype = DType::f32;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].value) continue;
    shape = broadcast_shapes(b, shape, operands[i].value->shape());
    if (scalar_op != Scalar::select || i > 0) dtype = operands[i].value->dtype();
  }
  Values inputs;
  for (const Operand& operand : operands) {
    inputs.push_back(broadcast_to(b, operand.value ? operand.value : scalar(b, operand.number, dtype), shape));
  }
  return b.add(op::map, inputs, {{"op", scalar_op}});
}

Value cast(Builder& b, Value x, DType to) {
  if (x->dtype() == to) return x;
  if (is_storage_only(x->dtype())) return cast(b, widen(b, x), to);
  if (is_storage_only(to)) return narrow(b, x, to);
  return b.add(op::map, {x}, {{"op", Scalar::cast}, {"dtype", to}});
}

Value bitcast(Builder& b, Value x, DType to) {
  return x->dtype() == to ? x : b.add(op::map, {x}, {{"op", Scalar::bitcast}, {"dtype", to}});
}

// Here and in `expm1`, the second factor cancels the rounding error of the first.
Value log1p(Builder& b, Value x) {
  const Value sum = add(b, x, 1);
  const Value correction = where(b, less(b, x, 1), div(b, x, sub(b, sum, 1)), 1);
  // The correction's own gradient would be rounding noise.
  return straight_through(b, where(b, equal(b, sum, 1), x, mul(b, log(b, sum), correction)), log(b, sum));
}

Value expm1(Builder& b, Value x) {
  const Value power = exp(b, x);
  const Value correction = where(b, less(b, map(b, Scalar::abs, {x}), 1), div(b, x, log(b, power)), 1);
  return straight_through(b, where(b, equal(b, power, 1), x, mul(b, sub(b, power, 1), correction)), power);
}

// Both terms take the same side at 0, which keeps the gradient there right.
Value softplus(Builder& b, Value x) {
  const Value is_positive = less(b, 0, x);
  return add(b, where(b, is_positive, x, 0), log1p(b, exp(b, where(b, is_positive, neg(b, x), x))));
}

Value stable_log(Builder& b, Value x) {
  const bool is_complement = is_map(x, Scalar::sub) && is_one(x->input(0));
  Value chance = is_complement ? x->input(1) : x;
  if (is_map(chance, Scalar::cast) && is_half(chance->dtype())) chance = chance->input(0);
  const Value u = sigmoid_exponent(chance);
  if (!u) return log(b, x);
  return cast(b, neg(b, softplus(b, is_complement ? neg(b, u) : u)), x->dtype());
}

Value fair_extremum(Builder& b, Scalar combine, Value x, Value y) {
  const Value plain = map(b, combine, {x, y});
  return b.add(op::map, plain->inputs, joined(plain->attributes, {{"shares_ties", Int{1}}}));
}

Value sigmoid_exponent(Value x) {
  if (!is_map(x, Scalar::div) || !is_one(x->input(0))) return nullptr;
  const Value sum = x->input(1);
  const bool matches = is_map(sum, Scalar::add) && is_one(sum->input(1)) && is_map(sum->input(0), Scalar::exp);
  return matches ? sum->input(0)->input(0) : nullptr;
}

Value sigmoid(Builder& b, Value x) { return div(b, 1, add(b, exp(b, neg(b, x)), 1)); }

Value silu(Builder& b, Value x) { return mul(b, x, sigmoid(b, x)); }

Value gelu(Builder& b, Value x, bool tanh_approximation) {
  if (!tanh_approximation) return mul(b, mul(b, x, 0.5), add(b, map(b, Scalar::erf, {mul(b, x, std::sqrt(0.5))}), 1));
  // (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
  const Value doubled = mul(b, mul(b, x, std::sqrt(8 / std::numbers::pi)), add(b, mul(b, mul(b, x, x), 0.044715), 1));
  return mul(b, x, sigmoid(b, doubled));
}

}  // namespace ferrule::ir
