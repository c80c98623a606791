// Elementwise ops on real numbers. Where the specification leaves a result open, it is XLA's.
#include <cmath>

#include "import/stablehlo/known.hpp"
#include "import/stablehlo/ops/families.hpp"
#include "ops/arithmetic.hpp"
#include "ops/special.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

/// Types that only store numbers are computed in a wider one.
Value computable(Builder& b, Value x) {
  return is_storage_only(x->dtype()) ? cast(b, x, is_float(x->dtype()) ? DType::f32 : DType::i32) : x;
}

Converter elementwise(Int arity, const std::function<Value(Call&, const Values&)>& formula,
                      Converter::OnComplex on_complex = Converter::refused) {
  const auto conversion = [=](Call& call) {
    if (call.size() != arity) fail("it takes {} operands, not {}", arity, call.size());
    if (call.word("mode") == "TOLERANCE") fail("a tolerance in 'result_accuracy' is not supported");
    conform_operands(call);
    Values operands;
    for (Int i = 0; i < arity; ++i) operands.push_back(computable(call.b, call[i]));
    const Value y = formula(call, operands);
    const DType declared = call.result_type().dtype;
    return is_storage_only(declared) ? cast(call.b, y, declared) : folded(call.b, y);
  };
  return {conversion, on_complex};
}

Converter primitive(Scalar op, Converter::OnComplex on_complex = Converter::refused) {
  const auto formula = [op](Call& call, const Values& x) { return map(call.b, op, {x.begin(), x.end()}); };
  return elementwise(info_of(op).arity, formula, on_complex);
}

Converter unary(Value (*formula)(Builder&, Value)) {
  return elementwise(1, [formula](Call& call, const Values& x) { return formula(call.b, x[0]); });
}

/// A formula of several steps, which rounds once.
Converter unary_on_floats(Value (*formula)(Builder&, Value)) {
  return elementwise(1, [formula](Call& call, const Values& x) {
    expect_floats(x[0]);
    return cast(call.b, formula(call.b, widened(call.b, x[0])), x[0]->dtype());
  });
}

Converter binary(Value (*formula)(Builder&, Value, Value), Converter::OnComplex on_complex = Converter::refused) {
  return elementwise(2, [formula](Call& call, const Values& x) { return formula(call.b, x[0], x[1]); }, on_complex);
}

Value sum(Builder& b, Value x, Value y) { return x->dtype() == DType::boolean ? either(b, x, y) : add(b, x, y); }
Value product(Builder& b, Value x, Value y) { return x->dtype() == DType::boolean ? both(b, x, y) : mul(b, x, y); }

Value unless_divisor_is_zero(Builder& b, Value divisor, Value result, Value otherwise) {
  const bool never_is = is_float(divisor->dtype()) || (uniform_value(divisor) && !is_number(divisor, 0));
  return never_is ? result : where(b, equal(b, divisor, 0), otherwise, result);
}

Value quotient(Builder& b, Value x, Value divisor) {
  if (const Value weights = as_softmax(b, x, divisor)) return weights;
  return unless_divisor_is_zero(b, divisor, div(b, x, divisor), scalar(b, -1, x->dtype()));
}

Value truncated_remainder(Builder& b, Value x, Value divisor) {
  return unless_divisor_is_zero(b, divisor, map(b, Scalar::rem, {x, divisor}), x);
}

// JAX starts each maximum of a softmax from minus infinity a second time.
Value larger(Builder& b, Value x, Value y) {
  if (is_number(x, -infinity) && x->dtype() == y->dtype() && x->shape() == y->shape()) return y;
  // Of equal operands the first is kept, and a ReLU must make 0 of -0.
  return is_number(y, 0) ? maximum(b, y, x) : maximum(b, x, y);
}

Value digamma_with_pole_at_zero(Builder& b, Value x) {
  return where(b, equal(b, x, 0), std::numeric_limits<double>::quiet_NaN(), digamma(b, x));
}

Value with_signedness(Builder& b, Value x, bool is_signed) {
  if (!is_integer(x->dtype())) fail("expected integers, not {}", to_string(x->type));
  return bitcast(b, x, integer_type(bits_of(x->dtype()), is_signed));
}

/// The ops on bits, whose results depend on the width, and which take any operand as signed or as unsigned.
Converter on_bits(Int arity, bool is_signed, const std::function<Value(Builder&, const Values&)>& formula) {
  return elementwise(arity, [=](Call& call, const Values&) {
    Values operands;
    for (Int i = 0; i < arity; ++i) operands.push_back(with_signedness(call.b, call[i], is_signed));
    return bitcast(call.b, formula(call.b, operands), call[0]->dtype());
  });
}

Converter shift(Scalar op, bool is_signed) {
  return on_bits(2, is_signed, [op](Builder& b, const Values& x) { return map(b, op, {x[0], x[1]}); });
}

// Sums neighbouring fields of 1, 2, 4... bits.
Value count_ones(Builder& b, const Values& operands) {
  Value x = operands.front();
  for (int width = 1; width < bits_of(x->dtype()); width *= 2) {
    const auto pattern = static_cast<Int>(~std::uint64_t{0} / ((std::uint64_t{1} << width) + 1));
    const Value mask = constant(b, scalar_tensor(x->dtype(), {.integer = pattern}));
    x = add(b, both(b, x, mask), both(b, map(b, Scalar::shift_right, {x, width}), mask));
  }
  return x;
}

// Spreads the highest bit to all below it.
Value count_leading_zeros(Builder& b, const Values& operands) {
  Value x = operands.front();
  for (int width = 1; width < bits_of(x->dtype()); width *= 2)
    x = either(b, x, map(b, Scalar::shift_right, {x, width}));
  return count_ones(b, {map(b, Scalar::bit_not, {x})});
}

Value compare(Call& call, const Values& operands) {
  Builder& b = call.b;
  const bool is_total = call.word("compare_type") == "TOTALORDER" && is_float(operands[0]->dtype());
  const Value x = is_total ? total_order_key(b, operands[0]) : operands[0];
  const Value y = is_total ? total_order_key(b, operands[1]) : operands[1];
  const std::string_view direction = call.word("comparison_direction");
  if (direction == "EQ") return equal(b, x, y);
  if (direction == "NE") return differ(b, x, y);
  if (direction == "LT") return less(b, x, y);
  if (direction == "LE") return less_equal(b, x, y);
  if (direction == "GT") return less(b, y, x);
  if (direction == "GE") return less_equal(b, y, x);
  fail("'{}' is no direction of a comparison", direction);
}

Value chosen(Call& call) {
  conform_operands(call);
  return folded(call.b, where(call.b, call[0], call[1], call[2]));
}

/// Between types of different widths, the narrow one has a last axis for the pieces. The lowest piece comes first.
Value bitcast_convert(Call& call) {
  Builder& b = call.b;
  const Value x = call[0];
  const DType to = call.result_type().dtype;
  const int from_bits = bits_of(x->dtype());
  const int to_bits = bits_of(to);
  if (from_bits == to_bits) return folded(b, bitcast(b, x, to));
  const Value bits = bitcast(b, x, integer_type(from_bits, false));
  const DType wide = integer_type(std::max(from_bits, to_bits), false);
  const int pieces = bits_of(wide) / std::min(from_bits, to_bits);
  const Value shifts = mul(b, arange(b, pieces, wide), std::min(from_bits, to_bits));
  if (from_bits > to_bits) {
    const Value shifted = map(b, Scalar::shift_right, {unsqueeze(b, bits, -1), shifts});
    return bitcast(b, cast(b, shifted, integer_type(to_bits, false)), to);
  }
  const Value whole = conformed(b, cast(b, bits, wide), with_extent(x->shape(), -1, pieces));
  return bitcast(b, reduce(b, Scalar::add, map(b, Scalar::shift_left, {whole, shifts}), {-1}), to);
}

}  // namespace

void conform_operands(Call& call) {
  const auto has_axes = [](const Item& item) { return item.real->rank() > 0; };
  const auto first = std::ranges::find_if(call.operands, has_axes);
  if (first == call.operands.end()) return;
  const Shape shape = first->real->shape();
  for (Item& item : call.operands) {
    if (!has_axes(item)) continue;
    item = {conformed(call.b, item.real, shape), item.imaginary ? conformed(call.b, item.imaginary, shape) : nullptr};
  }
}

Value converted(Builder& b, Value x, DType to) {
  if (!is_float(x->dtype()) || !is_integer(to)) return folded(b, cast(b, x, to));
  return folded(b, saturated_integer(b, computable(b, x), to));
}

Converters elementwise_ops() {
  using enum Converter::OnComplex;
  const auto rounded = [](Call& call, const Values& x) {
    return reduce_precision(call.b, x[0], call.integer("exponent_bits"), call.integer("mantissa_bits"));
  };
  return {
      {"chlo.acos", primitive(Scalar::acos)},
      {"chlo.acosh", primitive(Scalar::acosh)},
      {"chlo.asin", primitive(Scalar::asin)},
      {"chlo.asinh", primitive(Scalar::asinh)},
      {"chlo.atan", primitive(Scalar::atan)},
      {"chlo.atanh", primitive(Scalar::atanh)},
      {"chlo.cosh", primitive(Scalar::cosh)},
      {"chlo.digamma", unary(digamma_with_pole_at_zero)},
      {"chlo.erf", primitive(Scalar::erf)},
      {"chlo.erf_inv", unary_on_floats(inverse_erf)},
      {"chlo.erfc", unary_on_floats(erfc)},
      {"chlo.lgamma", unary(log_gamma)},
      {"chlo.next_after", {[](Call& c) { return next_after(c.b, c[0], conformed(c.b, c[1], c[0]->shape())); }}},
      {"chlo.sinh", primitive(Scalar::sinh)},
      {"chlo.square", unary(square)},
      {"chlo.tan", primitive(Scalar::tan)},
      {"@mhlo.erf", primitive(Scalar::erf)},
      {"@mhlo.tan", primitive(Scalar::tan)},
      {"stablehlo.abs", primitive(Scalar::abs)},
      {"stablehlo.add", binary(sum, each_part)},
      {"stablehlo.and", primitive(Scalar::bit_and)},
      {"stablehlo.atan2", binary(atan2)},
      {"stablehlo.bitcast_convert", {bitcast_convert}},
      {"stablehlo.cbrt", unary(cube_root)},
      {"stablehlo.ceil", primitive(Scalar::ceil)},
      {"stablehlo.clamp", elementwise(3, [](Call& c, const Values& x) { return clamp(c.b, x[1], x[0], x[2]); })},
      {"stablehlo.compare", elementwise(2, compare)},
      {"stablehlo.convert", {[](Call& c) { return converted(c.b, c[0], c.result_type().dtype); }}},
      {"stablehlo.cosine", primitive(Scalar::cos)},
      {"stablehlo.count_leading_zeros", on_bits(1, false, count_leading_zeros)},
      {"stablehlo.divide", binary(quotient)},
      {"stablehlo.exponential", primitive(Scalar::exp)},
      {"stablehlo.exponential_minus_one", unary_on_floats(expm1)},
      {"stablehlo.floor", primitive(Scalar::floor)},
      {"stablehlo.is_finite", unary([](Builder& b, Value x) { return less(b, abs(b, x), infinity); })},
      {"stablehlo.log", primitive(Scalar::log)},
      {"stablehlo.log_plus_one", unary_on_floats(log1p)},
      {"stablehlo.logistic", unary_on_floats(sigmoid)},
      {"stablehlo.maximum", binary(larger)},
      {"stablehlo.minimum", primitive(Scalar::min)},
      {"stablehlo.multiply", binary(product)},
      {"stablehlo.negate", primitive(Scalar::neg, each_part)},
      {"stablehlo.not", primitive(Scalar::bit_not)},
      {"stablehlo.or", primitive(Scalar::bit_or)},
      {"stablehlo.popcnt", on_bits(1, false, count_ones)},
      {"stablehlo.power", binary(power)},
      {"stablehlo.reduce_precision", elementwise(1, rounded)},
      {"stablehlo.remainder", binary(truncated_remainder)},
      {"stablehlo.round_nearest_afz", unary(round_half_away)},
      {"stablehlo.round_nearest_even", primitive(Scalar::round)},
      {"stablehlo.rsqrt", unary_on_floats([](Builder& b, Value x) { return div(b, 1, sqrt(b, x)); })},
      {"stablehlo.select", {chosen, each_part}},
      {"stablehlo.shift_left", primitive(Scalar::shift_left)},
      {"stablehlo.shift_right_arithmetic", shift(Scalar::shift_right, true)},
      {"stablehlo.shift_right_logical", shift(Scalar::shift_right, false)},
      {"stablehlo.sign", unary(sign)},
      {"stablehlo.sine", primitive(Scalar::sin)},
      {"stablehlo.sqrt", primitive(Scalar::sqrt)},
      {"stablehlo.subtract", primitive(Scalar::sub, each_part)},
      {"stablehlo.tan", primitive(Scalar::tan)},
      {"stablehlo.tanh", primitive(Scalar::tanh)},
      {"stablehlo.xor", primitive(Scalar::bit_xor)},
  };
}

}  // namespace ferrule::stablehlo
