#include "codegen/vulkan/functions.hpp"

#include <cmath>
#include <numbers>

#include "base/check.hpp"
#include "codegen/math/transcendental.hpp"

namespace ferrule::vulkan {
namespace {

using spirv::Glsl;

/// A float's fields.
struct Format {
  explicit Format(DType type)
      : word(type == DType::f64 ? DType::u64 : DType::u32),
        mantissa_bits(type == DType::f64 ? 52 : 23),
        bias(type == DType::f64 ? 1023 : 127) {}

  DType word;
  int mantissa_bits;
  int bias;

  /// The biased exponent and the whole mantissa of a positive finite number. A subnormal one has the exponent 1.
  std::pair<Value, Value> parts_of(const Value& x) const {
    const Value bits = bitcast(x, word);
    const Value exponent = max(bits >> mantissa_bits, 1);
    return {convert(exponent, DType::i32), bits - ((exponent - 1) << mantissa_bits)};
  }
  Value two_to_the(const Value& exponent, DType type) const {
    return bitcast(convert(exponent + bias, word) << mantissa_bits, type);
  }
};

Value magnitude(const Value& x) { return glsl(Glsl::FAbs, x); }
Value is_finite(const Value& x) { return magnitude(x) < HUGE_VAL; }

/// `size` has no sign of its own.
Value with_sign_of(const Value& x, const Value& size) {
  const DType word = Format(x.type).word;
  return bitcast((bitcast(x, word) ^ bitcast(magnitude(x), word)) | bitcast(size, word), x.type);
}

// Lavapipe's own `RoundEven` and `Trunc` leave an f64 beyond 2^24 as it is.
Value rounded(const Value& x) {
  if (x.type == DType::f32) return glsl(Glsl::RoundEven, x);
  constexpr double shifter = 0x1p52;
  return select(magnitude(x) < shifter, with_sign_of(x, (magnitude(x) + shifter) - shifter), x);
}
Value truncated(const Value& x) { return with_sign_of(x, glsl(Glsl::Floor, magnitude(x))); }

/// The upper half of a mantissa, rounded, and the rest. The product of any two such halves is exact.
std::pair<Value, Value> split(const Value& x) {
  const Format format(x.type);
  const int low_bits = format.mantissa_bits / 2 + 1;
  const Value high = bitcast((bitcast(x, format.word) + (1 << (low_bits - 1))) >> low_bits << low_bits, x.type);
  return {high, x - high};
}

/// Dekker's product, since Vulkan does not promise that `Fma` rounds once.
Value cancelling_multiply_add(const Value& a, const Value& b, const Value& c) {
  const auto [a_high, a_low] = split(a);
  const auto [b_high, b_low] = split(b);
  const Value product = a * b;
  Value error = multiply_add(a_high, b_high, -product);
  error = multiply_add(a_low, b_low, multiply_add(a_low, b_high, multiply_add(a_high, b_low, error)));
  return (c + product) + error;
}

/// One step of Newton's method, where `estimate * factor` should be `wanted`. Remainders near the subnormal numbers
/// would be inexact.
Value refined(const Value& estimate, const Value& factor, const Value& wanted, const Value& slope) {
  const Format format(estimate.type);
  const Value step = cancelling_multiply_add(-estimate, factor, wanted) / slope;
  const Value is_usable = magnitude(wanted) > std::ldexp(1.0, 2 * format.mantissa_bits + 4 - format.bias);
  return select(is_usable & (magnitude(step) < magnitude(estimate)), estimate + step, estimate);
}

/// A device may multiply by a reciprocal, which overflows or is flushed before the quotient does. So operands from the
/// outer thirds of the exponents move to the middle one, and the quotient moves back.
Value quotient(const Value& a, const Value& b) {
  const Format format(a.type);
  const int third = format.bias / 3;
  const auto side_of = [&](const Value& x) {
    const Value zero = x.shader->number(0, DType::i32);
    return select(magnitude(x) > std::ldexp(1.0, third), 1, select(magnitude(x) < std::ldexp(1.0, -third), -1, zero));
  };
  const auto moved = [&](const Value& x, const Value& side) {
    return x * format.two_to_the(side * (format.bias - third), x.type);
  };
  const Value a_side = side_of(a);
  const Value b_side = side_of(b);
  const Value above = moved(a, 0 - a_side);
  const Value below = moved(b, 0 - b_side);
  const Value first_move = max(min(a_side - b_side, 1), -1);
  return moved(moved(refined(above / below, below, above, below), first_move), a_side - b_side - first_move);
}

Value square_root(const Value& x) {
  const Value root = quick_root(x);
  return refined(root, root, x, root + root);
}

/// `fmod`, by long division of the mantissas.
Value truncated_remainder(const Value& x, const Value& y) {
  Shader& shader = *x.shader;
  const Format format(x.type);
  const Value a = magnitude(x);
  const Value b = magnitude(y);
  const Value is_reduced = (b <= a) & (b > 0) & is_finite(a);
  const auto [a_exponent, a_mantissa] = format.parts_of(a);
  const auto [b_exponent, b_mantissa] = format.parts_of(select(is_reduced, b, 1));
  const Variable rest(a_mantissa % b_mantissa);
  const Variable places(select(is_reduced, a_exponent - b_exponent, 0));
  shader.loop_while([&] { return places.get() > 0; },
                    [&] {
                      const Value shift = min(places.get(), bits_of(format.word) - format.mantissa_bits - 1);
                      rest.set((rest.get() << shift) % b_mantissa);
                      places.set(places.get() - shift);
                    });
  const Value size = convert(rest.get(), x.type) * std::ldexp(1.0, -format.mantissa_bits) *
                     format.two_to_the(b_exponent - format.bias, x.type);
  return select(is_reduced, with_sign_of(x, size), select(a < b, x, NAN));
}

// The bits of 2 / pi, after as many zeros as the smallest reduced argument needs.
constexpr int leading_zero_words = 2;
constexpr std::array<std::uint32_t, 40> two_over_pi{
    0x00000000, 0x00000000, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041,
    0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0, 0x06492eea, 0x09d1921c, 0xfe1deb1c, 0xb129a73e,
    0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639, 0x835339f4, 0x9c845f8b, 0xbdf9283b,
    0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f, 0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d,
    0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08, 0x56033046, 0xfc7b6bab};

/// The low words of the product of two numbers, which have their lowest words first.
Values low_product(const Values& long_factor, const Values& short_factor) {
  Shader& shader = *long_factor.front().shader;
  Values product(long_factor.size(), shader.number(0, DType::u32));
  for (std::size_t shift = 0; shift < short_factor.size(); ++shift) {
    Value carry = shader.number(0, DType::u64);
    for (std::size_t i = shift; i < product.size(); ++i) {
      const Value sum = convert(long_factor[i - shift], DType::u64) * short_factor[shift] + product[i] + carry;
      product[i] = convert(sum, DType::u32);
      carry = sum >> 32;
    }
  }
  return product;
}

/// |x| as quarter turns and a remainder, by Payne and Hanek's reduction: the mantissa times those bits of 2 / pi that
/// neither give whole turns nor are too small to count. It takes no f64, and holds for every finite argument.
std::pair<Value, Value> reduced_angle(const Value& x) {
  Shader& shader = *x.shader;
  const Format format(x.type);
  const Value a = magnitude(x);
  const Value is_reduced = (a > std::numbers::pi / 4) & is_finite(a);
  const auto [exponent, mantissa] = format.parts_of(select(is_reduced, a, 1));
  // The product's two highest bits count quarter turns.
  const Value first_bit =
      convert(exponent + (32 * leading_zero_words - format.bias - format.mantissa_bits - 2), DType::u32);
  const int count = 3 * words_in(x.type);
  const std::span table = std::span(two_over_pi).first(x.type == DType::f64 ? two_over_pi.size() : 10);
  Values window;
  Value lower = shader.look_up(table, first_bit / 32 + count);
  for (int i = count; i-- > 0;) {
    const Value upper = shader.look_up(table, first_bit / 32 + i);
    window.push_back(upper << first_bit % 32 | lower >> 1 >> (31 - first_bit % 32));
    lower = upper;
  }
  const Values product = low_product(window, to_words(mantissa));

  // From half a quarter turn on, the remainder is negative, and its size is the complement.
  const Value is_negative = (product.back() >> 29 & 1) != 0;
  Value fraction = shader.number(0, x.type);
  for (int i = 0; i < count; ++i) {
    const Value word = select(is_negative, ~product[i], product[i]);
    fraction = multiply_add(fraction, 0x1p-32, convert(i == count - 1 ? word & 0x3fffffff : word, x.type));
  }
  const Value rest = fraction * (std::numbers::pi / 2 * 0x1p-30);
  const Value turns = (product.back() + (1 << 29)) >> 30;
  return {select(is_reduced, select(is_negative, -rest, rest), select(is_finite(a), a, NAN)),
          convert(select(is_reduced, turns, 0), x.type == DType::f64 ? DType::i64 : DType::i32)};
}

class ShaderMath final : public math::Emitter {
 public:
  explicit ShaderMath(Shader& shader) : shader_(shader) {}

  math::Register adopt(const Value& value) {
    values_.push_back(value);
    return {this, static_cast<int>(values_.size()) - 1, value.type};
  }
  Value value_of(const math::Real& x) const { return values_[x.held().id]; }

  math::Register constant(Number number, DType type) override { return adopt(shader_.constant(number, type)); }
  bool has_fast_f64() const override { return false; }
  math::Register emit(math::Op op, DType type, std::initializer_list<math::Register> operands) override {
    Values x;
    for (const math::Register& operand : operands) x.push_back(values_[operand.id]);
    return adopt(apply(op, type, x));
  }

 private:
  static Value apply(math::Op op, DType type, const Values& x) {
    using enum math::Op;
    switch (op) {
      case add: return x[0] + x[1];
      case subtract: return x[0] - x[1];
      case multiply: return x[0] * x[1];
      case divide: return x[0] / x[1];
      case negate: return -x[0];
      case math::Op::multiply_add: return vulkan::multiply_add(x[0], x[1], x[2]);
      case math::Op::cancelling_multiply_add: return vulkan::cancelling_multiply_add(x[0], x[1], x[2]);
      case math::Op::magnitude: return vulkan::magnitude(x[0]);
      case math::Op::square_root: return quick_root(x[0]);
      case truncate: return truncated(x[0]);
      case less: return x[0] < x[1];
      case greater: return x[0] > x[1];
      case equal: return x[0] == x[1];
      case math::Op::select: return vulkan::select(x[0], x[1], x[2]);
      case bit_and: return x[0] & x[1];
      case bit_or: return x[0] | x[1];
      case bit_xor: return x[0] ^ x[1];
      case shift_left: return x[0] << x[1];
      case shift_right: return x[0] >> x[1];
      case math::Op::convert: return vulkan::convert(x[0], type);
      case math::Op::bitcast: return vulkan::bitcast(x[0], type);
    }
    internal_error("a formula has an unknown operation");
  }

  Shader& shader_;
  Values values_;
};

}  // namespace

Value float_function(Scalar op, const Value& a, const Value& b) {
  if (op == Scalar::div) return quotient(a, b);
  if (op == Scalar::round) return rounded(a);
  if (op == Scalar::sqrt) return square_root(a);
  if (op == Scalar::rem) return truncated_remainder(a, b);
  ShaderMath emitter(*a.shader);
  const math::Real x = emitter.adopt(a);
  if (op == Scalar::pow) return emitter.value_of(math::power(x, emitter.adopt(b)));
  if (op != Scalar::sin && op != Scalar::cos && op != Scalar::tan) return emitter.value_of(math::function_of(op, x));
  const auto [rest, turns] = reduced_angle(a);
  return emitter.value_of(math::periodic_function_of(op, x, {emitter.adopt(rest), emitter.adopt(turns)}));
}

Value quick_root(const Value& x) { return select(x < 0, NAN, glsl(Glsl::Sqrt, x)); }

Value quick_exp(const Value& x) { return glsl(Glsl::Exp2, x * std::numbers::log2e); }

}  // namespace ferrule::vulkan
