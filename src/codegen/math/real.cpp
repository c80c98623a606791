#include "codegen/math/real.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/check.hpp"

namespace ferrule::math {
namespace {

Real binary(Op op, const Real& a, const Real& b) {
  const Real& typed = Real::typed_among({&a, &b});
  return a.held_like(typed).with(op, b.held_like(typed));
}

Real ternary(Op op, const Real& a, const Real& b, const Real& c) {
  const Real& typed = Real::typed_among({&a, &b, &c});
  return typed.held().emitter->emit(op, typed.held().type,
                                    {a.held_like(typed), b.held_like(typed), c.held_like(typed)});
}

Flag compare(Op op, const Real& a, const Real& b) {
  const Real& typed = Real::typed_among({&a, &b});
  return {typed.held().emitter->emit(op, DType::boolean, {a.held_like(typed), b.held_like(typed)})};
}

Real unary(Op op, const Real& x) { return x.held().as(op, x.held().type); }

}  // namespace

const Real& Real::typed_among(std::initializer_list<const Real*> values) {
  const auto* found = std::ranges::find_if(values, [](const Real* value) { return value->value_.emitter != nullptr; });
  ensure(found != values.end(), "a formula has only plain numbers");
  return **found;
}

Real operator+(const Real& a, const Real& b) { return binary(Op::add, a, b); }
Real operator-(const Real& a, const Real& b) { return binary(Op::subtract, a, b); }
Real operator*(const Real& a, const Real& b) { return binary(Op::multiply, a, b); }
Real operator/(const Real& a, const Real& b) { return binary(Op::divide, a, b); }
Real operator-(const Real& a) { return unary(Op::negate, a); }
Flag operator<(const Real& a, const Real& b) { return compare(Op::less, a, b); }
Flag operator>(const Real& a, const Real& b) { return compare(Op::greater, a, b); }
Flag equal(const Real& a, const Real& b) { return compare(Op::equal, a, b); }

Real multiply_add(const Real& a, const Real& b, const Real& c) { return ternary(Op::multiply_add, a, b, c); }
Real cancelling_multiply_add(const Real& a, const Real& b, const Real& c) {
  return ternary(Op::cancelling_multiply_add, a, b, c);
}

Real where(const Flag& condition, const Real& a, const Real& b) {
  const Real& typed = Real::typed_among({&a, &b});
  return condition.bits.emitter->emit(Op::select, typed.held().type,
                                      {condition.bits, a.held_like(typed), b.held_like(typed)});
}

Real magnitude(const Real& x) { return unary(Op::magnitude, x); }
Real square_root(const Real& x) { return unary(Op::square_root, x); }
Real truncated(const Real& x) { return unary(Op::truncate, x); }

Real times_sign_of(const Real& value, const Real& x) {
  const Register sign = x.bits().with(Op::bit_and, x.by_type<Int>(INT32_MIN, INT64_MIN));
  return x.from_bits(value.bits().with(Op::bit_xor, sign));
}

// Written so that each limit is one instruction.
Real at_most(const Real& x, double limit) { return where(limit < x, limit, x); }
Real clamped(const Real& x, double low, double high) { return at_most(where(low > x, low, x), high); }

Real polynomial(const Real& x, const Coefficients& coefficients) {
  Real sum = coefficients.back();
  for (auto next = coefficients.rbegin() + 1; next != coefficients.rend(); ++next) sum = multiply_add(sum, x, *next);
  return sum;
}

// Newton's divided differences, multiplied out.
Coefficients interpolate(const Curve& curve, double low, double high, int terms) {
  std::vector<long double> nodes;
  std::vector<long double> differences;
  for (int i = 0; i < terms; ++i) {
    // Rounded, so that the last bit of the C library's cosine does not reach the coefficients.
    nodes.push_back(
        static_cast<float>((low + high + (high - low) * std::cos(std::numbers::pi * (i + 0.5) / terms)) / 2));
    differences.push_back(curve(nodes.back()));
  }
  for (int order = 1; order < terms; ++order) {
    for (int i = terms - 1; i >= order; --i)
      differences[i] = (differences[i] - differences[i - 1]) / (nodes[i] - nodes[i - order]);
  }
  for (int node = terms - 2; node >= 0; --node) {
    for (int i = node; i < terms - 1; ++i) differences[i] -= nodes[node] * differences[i + 1];
  }
  return {differences.begin(), differences.end()};
}

Curve power_series(const std::function<long double(int)>& coefficient) {
  constexpr int terms = 64;
  std::vector<long double> highest_first;
  for (int k = terms - 1; k >= 0; --k) highest_first.push_back(coefficient(k));
  return [highest_first](long double x) {
    long double sum = 0;
    for (const long double next : highest_first) sum = sum * x + next;
    return sum;
  };
}

long double factorial(int n) {
  long double product = 1;
  for (int factor = 2; factor <= n; ++factor) product *= factor;
  return product;
}

}  // namespace ferrule::math
