#include <algorithm>

#include "base/check.hpp"
#include "sym/atoms.hpp"

namespace ferrule::sym {
namespace {

using Kind = Atom::Kind;

// Large enough that work which grows with a symbol counts, small enough to be a batch or a short sequence.
constexpr Int typical_size = 32;

Int evaluate_atom(const Atom& atom, const std::function<Int(const Atom&)>& leaf_value) {
  if (atom.is_leaf()) return leaf_value(atom);
  Int result = evaluate(atom.operands.front(), leaf_value);
  for (const Expr operand : std::span(atom.operands).subspan(1)) {
    const Int next = evaluate(operand, leaf_value);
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

}  // namespace

Int evaluate(Expr e, const std::function<Int(const Atom&)>& leaf_value) {
  Int total = 0;
  bool overflows = false;
  for (const Term& term : e.terms()) {
    Int value = term.coefficient;
    for (const Atom* factor : term.factors) {
      overflows |= __builtin_mul_overflow(value, evaluate_atom(*factor, leaf_value), &value);
    }
    overflows |= __builtin_add_overflow(total, value, &total);
  }
  if (overflows) fail<InputError>("the size {} does not fit in 64 bits", e);
  return total;
}

double estimate(Expr e) {
  double total = 0;
  for (const Term& term : e.terms()) {
    auto value = static_cast<double>(term.coefficient);
    for (const Atom* factor : term.factors) {
      value *= static_cast<double>(evaluate_atom(*factor, [](const Atom&) { return typical_size; }));
    }
    total += value;
  }
  return total;
}

}  // namespace ferrule::sym
