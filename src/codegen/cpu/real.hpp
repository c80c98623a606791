// Formulas on vectors of f32 or f64, written as mathematics: each operator emits one instruction.
#pragma once

#include "codegen/cpu/function.hpp"

namespace ferrule::cpu {

/// A truth value for each lane.
struct Flag {
  Function* f;
  Operand bits;

  Flag operator&(const Flag& other) const { return {f, f->binary("and", bits, other.bits)}; }
  Flag operator|(const Flag& other) const { return {f, f->binary("or", bits, other.bits)}; }
  Flag operator!() const { return {f, f->binary("xor", bits, integer(1, i1))}; }
};

/// A plain number converts to it, and takes the type of the value that it meets.
class Real {
 public:
  Real(Function& f, Operand value) : f_(&f), value_(std::move(value)) {}
  Real(double number) : number_(number) {}

  Function& function() const { return *f_; }
  const Operand& operand() const { return value_; }
  bool is_wide() const { return value_.type.element == "double"; }
  template <class T>
  T by_type(T for_f32, T for_f64) const {
    return is_wide() ? for_f64 : for_f32;
  }
  int mantissa_bits() const { return by_type(23, 52); }
  int exponent_bias() const { return by_type(127, 1023); }
  /// The nearest number of this type.
  double nearest(double number) const { return is_wide() ? number : static_cast<float>(number); }
  /// A number with this type, for where it meets only plain numbers.
  Real number(double value) const { return {*f_, real(value, value_.type.times(1))}; }

  Real widened() const { return {*f_, f_->convert("fpext", value_, "double")}; }
  Real narrowed_like(const Real& other) const {
    return {*f_, f_->convert("fptrunc", value_, other.value_.type.element)};
  }
  Operand bits() const { return f_->convert("bitcast", value_, by_type(i32, i64).element); }
  /// The value of this type that has these bits.
  Real from_bits(const Operand& bits) const { return {*f_, f_->convert("bitcast", bits, value_.type.element)}; }
  /// An integer as wide as the bits.
  Operand word(Int number) const { return integer(number, by_type(i32, i64)); }

  /// Of values of which at least one is no plain number, that one.
  static const Real& typed_among(std::initializer_list<const Real*> values);
  Operand as_operand_like(const Real& typed) const { return f_ ? value_ : real(number_, typed.value_.type.times(1)); }

 private:
  Function* f_ = nullptr;
  Operand value_;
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

/// a b + c, rounded once.
Real multiply_add(const Real& a, const Real& b, const Real& c);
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

}  // namespace ferrule::cpu
