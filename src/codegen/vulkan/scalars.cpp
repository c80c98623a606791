#include "codegen/vulkan/scalars.hpp"

#include <cmath>

#include "base/check.hpp"
#include "codegen/vulkan/functions.hpp"

namespace ferrule::vulkan {
namespace {

using spirv::Glsl;

Value cast(const Value& x, DType from, DType to) {
  if (is_half(to)) return unpack(pack({x}, to), to, 1).front();
  // A comparison may take a subnormal number for zero.
  if (to == DType::boolean && is_float(from))
    return (bitcast(x, words_in(x.type) == 2 ? DType::u64 : DType::u32) << 1) != 0;
  // Through a wider integer, so that a value out of range wraps, as it does in NumPy.
  const bool wraps = is_float(from) && is_integer(to) && to != DType::u64;
  const Value whole = wraps ? convert(x, bits_of(to) < 32 || to == DType::i32 ? DType::i32 : DType::i64) : x;
  return wrapped(convert(whole, register_type(to)), to);
}

Value on_floats(Scalar op, const Value& a, const Value& b, Accuracy accuracy) {
  const bool approximates = accuracy == Accuracy::half && a.type == DType::f32;
  switch (op) {
    case Scalar::abs: return glsl(Glsl::FAbs, a);
    case Scalar::floor: return glsl(Glsl::Floor, a);
    case Scalar::ceil: return glsl(Glsl::Ceil, a);
    case Scalar::min: return select(is_nan(b) | (b < a), b, a);
    case Scalar::max: return select(is_nan(b) | (b > a), b, a);
    case Scalar::exp: return approximates ? quick_exp(a) : float_function(op, a, b);
    case Scalar::div: return approximates ? a / b : float_function(op, a, b);
    case Scalar::sqrt: return approximates ? quick_root(a) : float_function(op, a, b);
    default: return float_function(op, a, b);
  }
}

// Of the magnitudes, since drivers get remainders of negative numbers wrong. A zero divisor gives 0.
Value divide(Scalar op, const Value& a, const Value& b) {
  const DType word = words_in(a.type) == 2 ? DType::u64 : DType::u32;
  const auto magnitude = [&](const Value& x) { return convert(select(x < 0, -x, x), word); };
  const Value divisor = max(magnitude(b), 1);
  const Value size = convert(op == Scalar::rem ? magnitude(a) % divisor : magnitude(a) / divisor, a.type);
  return select(b == 0, 0, select(op == Scalar::rem ? a < 0 : (a < 0) ^ (b < 0), -size, size));
}

Value shift(Scalar op, DType dtype, const Value& a, const Value& b) {
  const Value count = convert(b, words_in(b.type) == 2 ? DType::u64 : DType::u32);
  const Value within = min(count, bits_of(dtype) - 1);
  if (op == Scalar::shift_right && is_signed_integer(dtype)) return a >> within;
  return select(count < bits_of(dtype), op == Scalar::shift_left ? a << within : a >> within, 0);
}

Value on_integers(Scalar op, DType dtype, const Value& a, const Value& b) {
  switch (op) {
    case Scalar::abs: return is_signed_integer(dtype) ? max(a, -a) : a;
    case Scalar::bit_not: return ~a;
    case Scalar::div:
    case Scalar::rem: return divide(op, a, b);
    case Scalar::min: return dtype == DType::boolean ? a & b : min(a, b);
    case Scalar::max: return dtype == DType::boolean ? a | b : max(a, b);
    case Scalar::bit_and: return a & b;
    case Scalar::bit_or: return a | b;
    case Scalar::bit_xor: return a ^ b;
    case Scalar::shift_left:
    case Scalar::shift_right: return shift(op, dtype, a, b);
    default: internal_error("this op does not take integers");
  }
}

}  // namespace

Value operation(Scalar op, DType from, DType to, const Values& operands, Accuracy accuracy) {
  const Value& a = operands.front();
  const Value& b = operands.back();
  switch (op) {
    case Scalar::cast: return cast(a, from, to);
    case Scalar::bitcast: return unpack(pack({a}, from), to, 1).front();
    case Scalar::select: return select(a, operands[1], b);
    case Scalar::neg: return wrapped(-a, to);
    case Scalar::add: return wrapped(a + b, to);
    case Scalar::sub: return wrapped(a - b, to);
    case Scalar::mul: return wrapped(a * b, to);
    case Scalar::eq: return a == b;
    case Scalar::ne: return a != b;
    case Scalar::lt: return a < b;
    case Scalar::le: return a <= b;
    default: return is_float(from) ? on_floats(op, a, b, accuracy) : wrapped(on_integers(op, from, a, b), to);
  }
}

Combine combining_by(Scalar op, DType dtype) {
  return [=](const Value& a, const Value& b) { return operation(op, dtype, dtype, {a, b}); };
}

Value add_compensated(const Value& total, const Value& term, const Variable& lost) {
  const Value corrected = term + lost.get();
  const Value sum = total + corrected;
  const Value error = corrected - (sum - total);
  // An infinite sum has lost nothing, though the difference would be NaN.
  lost.set(select(glsl(Glsl::FAbs, error) < HUGE_VAL, error, 0));
  return sum;
}

}  // namespace ferrule::vulkan
