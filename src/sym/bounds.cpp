// What can be proved about an expression's value: numeric intervals first, then symbolic bounds.
#include <algorithm>
#include <cmath>
#include <limits>

#include "sym/atoms.hpp"

namespace ferrule::sym {
namespace {

using Kind = Atom::Kind;

constexpr Int unbounded = std::numeric_limits<Int>::max();
// No axis is longer, so a slice "to INT64_MAX" is known to reach the end.
constexpr Int largest_size = Int{1} << 48;
// Each level may split on a minimum or a maximum, so the search must stay shallow.
constexpr int proof_depth = 6;
// Longer sums, which come from products of sizes that are read at run time, are judged by their intervals alone.
constexpr std::size_t max_proved_terms = 24;

Int saturate(__int128 value) { return static_cast<Int>(std::clamp<__int128>(value, -unbounded, unbounded)); }

Interval add(Interval a, Interval b) {
  return {a.low <= -unbounded || b.low <= -unbounded ? -unbounded : saturate(__int128{a.low} + b.low),
          a.high == unbounded || b.high == unbounded ? unbounded : saturate(__int128{a.high} + b.high)};
}

Interval multiply(Interval a, Interval b) {
  const auto [low, high] = std::minmax({saturate(__int128{a.low} * b.low), saturate(__int128{a.low} * b.high),
                                        saturate(__int128{a.high} * b.low), saturate(__int128{a.high} * b.high)});
  return {low, high};
}

bool is_modest(Expr e) {
  // Leaves room to add and scale without overflow.
  return std::ranges::all_of(e.terms(), [](const Term& term) {
    return term.coefficient > -largest_size * 64 && term.coefficient < largest_size * 64;
  });
}

bool has_modest_product(const Expr& a, const Expr& b) {
  const auto largest = [](const Expr& e) {
    double found = 0;
    for (const Term& term : e.terms()) found = std::max(found, std::abs(static_cast<double>(term.coefficient)));
    return found;
  };
  return largest(a) * largest(b) < static_cast<double>(largest_size * 64);
}

bool prove(Expr e, int depth);

/// Tries to prove `rest + weight * atom >= 0` by replacing the atom with a bound of it.
bool prove_through(Expr rest, Expr weight, bool weight_is_positive, const Atom& atom, int depth) {
  const auto holds_with = [&](Expr bound) {
    return has_modest_product(bound, weight) && prove(rest + weight * bound, depth - 1);
  };
  switch (atom.kind) {
    case Kind::coordinate:
    case Kind::variable:
    case Kind::mod: return holds_with(weight_is_positive ? 0 : atom.operands.back() - 1);
    case Kind::min:
    case Kind::max:
      return (atom.kind == Kind::min) == weight_is_positive ? std::ranges::all_of(atom.operands, holds_with)
                                                            : std::ranges::any_of(atom.operands, holds_with);
    case Kind::floor_div: {
      // a - d + 1 <= d * (a / d) <= a. The whole is an integer, so it is enough to show that it exceeds -1.
      const Expr a = atom.operands[0];
      const Expr d = atom.operands[1];
      if (d.range().low > Int{1} << 24 || !has_modest_product(rest, d) || !has_modest_product(weight, a) ||
          !has_modest_product(weight, d)) {
        return false;
      }
      return prove(rest * d + weight * (weight_is_positive ? a - d + 1 : a) + d - 1, depth - 1);
    }
    default: return false;
  }
}

bool prove(Expr e, int depth) {
  if (e.range().low >= 0) return true;
  if (e.range().high < 0 || depth == 0 || e.terms().size() > max_proved_terms || !is_modest(e)) return false;

  // Plain positions are all replaced at once, which costs no depth.
  Expr relaxed = 0;
  for (const Term& term : e.terms()) {
    const bool is_monotonic = std::ranges::all_of(term.factors, [](const Atom* f) { return f->range.low >= 0; });
    Expr bound = term.coefficient;
    for (const Atom* factor : term.factors) {
      const bool is_position = factor->kind <= Kind::variable || factor->kind == Kind::mod;
      bound *= !is_position || !is_monotonic ? Expr::of(factor)
               : term.coefficient > 0        ? 0
                                             : factor->operands.back() - 1;
    }
    relaxed += bound;
  }
  if (relaxed != e) return prove(relaxed, depth);

  for (const Term& term : e.terms()) {
    for (std::size_t i = 0; i < term.factors.size(); ++i) {
      const Atom& atom = *term.factors[i];
      if (atom.kind == Kind::symbol || atom.kind == Kind::broadcast) continue;
      Term others = term;
      others.factors.erase(others.factors.begin() + static_cast<Int>(i));
      const Expr weight = Expr::of(others);
      if (weight.range().low < 0 && weight.range().high > 0) continue;
      return prove_through(e - Expr::of(term), weight, weight.range().low >= 0, atom, depth);
    }
  }
  return false;
}

}  // namespace

Interval range_of(const Atom& atom) {
  if (atom.kind == Kind::symbol) return {0, largest_size};
  Interval range = atom.operands.front().range();
  const Interval last = atom.operands.back().range();
  switch (atom.kind) {
    case Kind::coordinate:
    case Kind::variable:
    case Kind::mod: return {0, last.high == unbounded ? unbounded : std::max<Int>(last.high, 1) - 1};
    case Kind::floor_div: {
      const Int least = std::max<Int>(last.low, 1);
      const Int most = std::max<Int>(last.high, 1);
      return {range.low <= -unbounded ? -unbounded : floor_divide(range.low, range.low < 0 ? least : most),
              range.high == unbounded ? unbounded : floor_divide(range.high, range.high < 0 ? most : least)};
    }
    default:
      for (const Expr& operand : atom.operands) {
        const Interval next = operand.range();
        range.low = atom.kind == Kind::max ? std::max(range.low, next.low) : std::min(range.low, next.low);
        range.high = atom.kind == Kind::min ? std::min(range.high, next.high) : std::max(range.high, next.high);
      }
      return range;
  }
}

Interval range_of(std::span<const Term> terms) {
  Interval total{0, 0};
  for (const Term& term : terms) {
    Interval range{term.coefficient, term.coefficient};
    for (const Atom* factor : term.factors) range = multiply(range, factor->range);
    total = add(total, range);
  }
  return total;
}

bool known_nonnegative(Expr e) {
  // The simplifier asks the same few questions again and again.
  enum Proof : std::uint8_t { untried, found, failed };
  std::atomic<int>& proof = e.identity()->proof.value;
  if (proof == untried) proof = prove(e, proof_depth) ? found : failed;
  return proof == found;
}

}  // namespace ferrule::sym
