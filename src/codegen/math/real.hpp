// Formulas on f32 or f64, written as mathematics: each operator emits one instruction.
#pragma once

#include <functional>

#include "codegen/math/emitter.hpp"

namespace ferrule::math {

/// A truth value for each lane.
struct Flag {
  Register bits;

  Flag operator&(const Flag& other) const { return {bits.with(Op::bit_and, other.bits)}; }
  Flag operator|(const Flag& other) const { return {bits.with(Op::bit_or, other.bits)}; }
  Flag operator!() const { return {bits.with(Op::bit_xor, 1)}; }
};

/// A plain number converts to it, and takes the type of the value that it meets.
class Real {
 public:
  Real(const Register& value) : value_(value) {}
  Real(double number) : number_(number) {}

  const Register& held() const { return value_; }
  bool is_wide() const { return value_.type == DType::f64; }
  template <class T>
  T by_type(T for_f32, T for_f64) const {
    return is_wide() ? for_f64 : for_f32;
  }
  int mantissa_bits() const { return by_type(23, 52); }
  int exponent_bias() const { return by_type(127, 1023); }
  /// The nearest number of this type.
  double nearest(double number) const { return is_wide() ? number : static_cast<float>(number); }
  /// A number with this type, for where it meets only plain numbers.
  Real number(double value) const { return value_.emitter->constant({.real = value}, value_.type); }

  Real widened() const { return value_.as(Op::convert, DType::f64); }
  Real narrowed_like(const Real& other) const { return value_.as(Op::convert, other.value_.type); }
  Register bits() const { return value_.as(Op::bitcast, by_type(DType::i32, DType::i64)); }
  /// The value of this type that has these bits.
  Real from_bits(const Register& bits) const { return bits.as(Op::bitcast, value_.type); }

  /// Of values of which at least one is no plain number, that one.
  static const Real& typed_among(std::initializer_list<const Real*> values);
  Register held_like(const Real& typed) const { return value_.emitter ? value_ : typed.number(number_).value_; }

 private:
  Register value_;
  double number_ = 0;
};

Real operator+(const Real& a, const Real& b);
Real operator-(const Real& a, const Real& b);
Real operator*(const Real& a, const Real& b);
Real operator/(const Real& a, const Real& b);
Real operator-(const Real& a);
/// Comparisons are false for NaN.
Flag operator<(const Real& a, const Real& b);
Flag operator>(const Real& a, const Real& b);
Flag equal(const Real& a, const Real& b);

/// See `Op` for the difference.
Real multiply_add(const Real& a, const Real& b, const Real& c);
Real cancelling_multiply_add(const Real& a, const Real& b, const Real& c);
Real where(const Flag& condition, const Real& a, const Real& b);
Real magnitude(const Real& x);
Real square_root(const Real& x);
Real truncated(const Real& x);
/// `value`, negated where `x` has a minus sign.
Real times_sign_of(const Real& value, const Real& x);
/// These two let NaN through.
Real at_most(const Real& x, double limit);
Real clamped(const Real& x, double low, double high);

/// Lowest power first.
using Coefficients = std::vector<double>;
Real polynomial(const Real& x, const Coefficients& coefficients);

using Curve = std::function<long double(long double)>;
/// The polynomial that meets a curve at the Chebyshev nodes of an interval, which is close to the minimax one.
Coefficients interpolate(const Curve& curve, double low, double high, int terms);
/// The sum of `coefficient(k) x^k`, for an x where the terms at least halve.
Curve power_series(const std::function<long double(int k)>& coefficient);
long double factorial(int n);

}  // namespace ferrule::math
