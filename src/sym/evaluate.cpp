#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "sym/atoms.hpp"

namespace ferrule::sym {
namespace {

using Kind = Atom::Kind;

// Large enough that work which grows with a symbol counts, small enough to be a batch or a short sequence.
constexpr double typical_size = 32;

using sym::floor_divide;
double floor_divide(double a, double divisor) { return divisor <= 0 ? 0 : std::floor(a / divisor); }

/// The value of an atom that is no leaf, given that of each operand.
template <class Number, class ValueOf>
Number combine_operands(const Atom& atom, const ValueOf& value_of) {
  Number result = value_of(atom.operands.front());
  for (const Expr& operand : std::span(atom.operands).subspan(1)) {
    const Number next = value_of(operand);
    switch (atom.kind) {
      case Kind::floor_div: result = floor_divide(result, next); break;
      case Kind::mod: result = next <= 0 ? 0 : result - floor_divide(result, next) * next; break;
      case Kind::min: result = std::min(result, next); break;
      case Kind::max: result = std::max(result, next); break;
      default: result = result == 1 ? next : result;
    }
  }
  return result;
}

struct Evaluator {
  const std::function<Int(const Atom&)>& leaf_value;
  std::map<const Atom*, Int> derived_sizes;

  Int of_atom(const Atom& atom) {
    if (atom.is_leaf()) return leaf_value(atom);
    if (const auto found = derived_sizes.find(&atom); found != derived_sizes.end()) return found->second;
    const Int value = combine_operands<Int>(atom, [this](const Expr& operand) { return of_sum(operand); });
    if (atom.is_derived_size) derived_sizes.emplace(&atom, value);
    return value;
  }

  Int of_sum(const Expr& e) {
    Int total = 0;
    bool overflows = false;
    for (const Term& term : e.terms()) {
      Int value = term.coefficient;
      for (const Atom* factor : term.factors) overflows |= __builtin_mul_overflow(value, of_atom(*factor), &value);
      overflows |= __builtin_add_overflow(total, value, &total);
    }
    if (overflows) fail<InputError>("the size {} does not fit in 64 bits", e);
    return total;
  }
};

}  // namespace

Int evaluate(const Expr& e, const std::function<Int(const Atom&)>& leaf_value) {
  return Evaluator{leaf_value}.of_sum(e);
}

double estimate(const Atom& atom) {
  if (atom.is_leaf()) return typical_size;
  return combine_operands<double>(atom, [](const Expr& operand) { return estimate(operand); });
}

double estimate(const Expr& e) {
  double total = 0;
  for (const Term& term : e.terms()) {
    auto value = static_cast<double>(term.coefficient);
    for (const Atom* factor : term.factors) value *= factor->typical;
    total += value;
  }
  return total;
}

}  // namespace ferrule::sym
