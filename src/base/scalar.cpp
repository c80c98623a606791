#include "base/scalar.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/check.hpp"

namespace ferrule {
namespace {

using enum Domain;
constexpr std::array<ScalarInfo, 42> scalar_rows{{
    {"cast", 1, any, 1},
    {"bitcast", 1, any, 0},
    {"neg", 1, numbers, 1},
    {"abs", 1, numbers, 1},
    {"not", 1, bits, 1},
    {"sqrt", 1, floats, 6},
    {"floor", 1, floats, 1},
    {"ceil", 1, floats, 1},
    {"round", 1, floats, 1},
    {"exp", 1, floats, 12},
    {"log", 1, floats, 16},
    {"tanh", 1, floats, 16},
    {"erf", 1, floats, 16},
    {"sin", 1, floats, 40},
    {"cos", 1, floats, 40},
    {"tan", 1, floats, 80},
    {"asin", 1, floats, 80},
    {"acos", 1, floats, 80},
    {"atan", 1, floats, 80},
    {"sinh", 1, floats, 80},
    {"cosh", 1, floats, 80},
    {"asinh", 1, floats, 80},
    {"acosh", 1, floats, 80},
    {"atanh", 1, floats, 80},
    {"add", 2, numbers, 1},
    {"sub", 2, numbers, 1},
    {"mul", 2, numbers, 1},
    {"div", 2, numbers, 6},
    {"rem", 2, numbers, 40},
    {"pow", 2, floats, 80},
    {"min", 2, any, 1},
    {"max", 2, any, 1},
    {"and", 2, bits, 1},
    {"or", 2, bits, 1},
    {"xor", 2, bits, 1},
    {"shift_left", 2, integers, 1},
    {"shift_right", 2, integers, 1},
    {"eq", 2, any, 1},
    {"ne", 2, any, 1},
    {"lt", 2, any, 1},
    {"le", 2, any, 1},
    {"select", 3, any, 1},
}};

template <class T>
bool compare(Scalar op, T a, T b) {
  if (op == Scalar::eq) return a == b;
  if (op == Scalar::ne) return a != b;
  return op == Scalar::lt ? a < b : a <= b;
}

double evaluate_real(Scalar op, double a, double b) {
  switch (op) {
    case Scalar::neg: return -a;
    case Scalar::abs: return std::abs(a);
    case Scalar::sqrt: return std::sqrt(a);
    case Scalar::floor: return std::floor(a);
    case Scalar::ceil: return std::ceil(a);
    case Scalar::round: return std::nearbyint(a);
    case Scalar::exp: return std::exp(a);
    case Scalar::log: return std::log(a);
    case Scalar::tanh: return std::tanh(a);
    case Scalar::erf: return std::erf(a);
    case Scalar::sin: return std::sin(a);
    case Scalar::cos: return std::cos(a);
    case Scalar::tan: return std::tan(a);
    case Scalar::asin: return std::asin(a);
    case Scalar::acos: return std::acos(a);
    case Scalar::atan: return std::atan(a);
    case Scalar::sinh: return std::sinh(a);
    case Scalar::cosh: return std::cosh(a);
    case Scalar::asinh: return std::asinh(a);
    case Scalar::acosh: return std::acosh(a);
    case Scalar::atanh: return std::atanh(a);
    case Scalar::add: return a + b;
    case Scalar::sub: return a - b;
    case Scalar::mul: return a * b;
    case Scalar::div: return a / b;
    case Scalar::rem: return std::fmod(a, b);
    case Scalar::pow: return std::pow(a, b);
    case Scalar::min: return std::isnan(b) || b < a ? b : a;
    case Scalar::max: return std::isnan(b) || b > a ? b : a;
    default: internal_error("not an operation on floats");
  }
}

// Works on unsigned values, whose overflow wraps.
std::uint64_t evaluate_integer(Scalar op, DType dtype, std::uint64_t a, std::uint64_t b) {
  const bool is_signed = is_signed_integer(dtype);
  const auto signed_a = static_cast<Int>(a);
  const auto signed_b = static_cast<Int>(b);
  const bool is_less = is_signed ? signed_a < signed_b : a < b;
  switch (op) {
    case Scalar::neg: return -a;
    case Scalar::abs: return is_signed && signed_a < 0 ? -a : a;
    case Scalar::bit_not: return dtype == DType::boolean ? a ^ 1 : ~a;
    case Scalar::add: return a + b;
    case Scalar::sub: return a - b;
    case Scalar::mul: return a * b;
    case Scalar::div:
      if (b == 0) return 0;
      if (!is_signed) return a / b;
      return signed_b == -1 ? -a : signed_a / signed_b;
    case Scalar::rem: return b == 0 ? 0 : a - b * evaluate_integer(Scalar::div, dtype, a, b);
    case Scalar::min: return is_less ? a : b;
    case Scalar::max: return is_less ? b : a;
    case Scalar::bit_and: return a & b;
    case Scalar::bit_or: return a | b;
    case Scalar::bit_xor: return a ^ b;
    case Scalar::shift_left: return b < 64 ? a << b : 0;
    case Scalar::shift_right:
      if (is_signed) return signed_a >> std::min<std::uint64_t>(b, 63);
      return b < 64 ? a >> b : 0;
    default: internal_error("not an operation on integers");
  }
}

}  // namespace

const ScalarInfo& info_of(Scalar op) { return scalar_rows.at(static_cast<std::size_t>(op)); }

std::optional<Scalar> scalar_named(std::string_view name) {
  const auto* found = std::ranges::find(scalar_rows, name, &ScalarInfo::name);
  if (found == scalar_rows.end()) return std::nullopt;
  return static_cast<Scalar>(found - scalar_rows.begin());
}

bool contains(Domain domain, DType dtype) {
  if (is_storage_only(dtype)) return false;
  switch (domain) {
    case any: return true;
    case numbers: return dtype != DType::boolean;
    case floats: return is_float(dtype);
    case integers: return is_integer(dtype);
    case bits: return !is_float(dtype);
  }
  return false;
}

Number evaluate(Scalar op, DType from, DType to, std::span<const Number> operands) {
  const Number a = operands.front();
  const Number b = operands.back();
  if (op == Scalar::cast) return convert(a, from, to);
  if (op == Scalar::select) return a.integer != 0 ? operands[1] : b;
  if (op == Scalar::bitcast) {
    std::uint64_t raw = 0;
    store_element(from, &raw, 0, a);
    return load_element(to, &raw, 0);
  }
  if (is_comparison(op)) {
    if (is_float(from)) return {.integer = compare(op, a.real, b.real)};
    if (from == DType::u64) return {.integer = compare<std::uint64_t>(op, a.integer, b.integer)};
    return {.integer = compare(op, a.integer, b.integer)};
  }
  if (is_float(from)) return number_of(evaluate_real(op, a.real, b.real), to);
  return convert({.integer = static_cast<Int>(evaluate_integer(op, from, a.integer, b.integer))}, DType::i64, to);
}

Number identity_of(Scalar op, DType dtype) {
  if (op == Scalar::min) return highest_of(dtype);
  if (op == Scalar::max) return lowest_of(dtype);
  return number_of(op == Scalar::mul ? 1 : 0, dtype);
}

}  // namespace ferrule
