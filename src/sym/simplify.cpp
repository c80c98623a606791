// The constructors that simplify: division, remainder, minimum, maximum, and substitution through them.
#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "base/check.hpp"
#include "sym/atoms.hpp"

namespace ferrule::sym {
namespace {

using Kind = Atom::Kind;

const Atom* atom_of_kind(const Expr& e, Kind kind) { return e.atom() && e.atom()->kind == kind ? e.atom() : nullptr; }

std::optional<Term> divide_exactly(Term term, const Term& divisor) {
  if (divisor.coefficient == -1 ? term.coefficient == INT64_MIN : term.coefficient % divisor.coefficient != 0)
    return {};
  term.coefficient /= divisor.coefficient;
  for (const Atom* factor : divisor.factors) {
    const auto found = std::find(term.factors.begin(), term.factors.end(), factor);
    if (found == term.factors.end()) return std::nullopt;
    term.factors.erase(found);
  }
  return term;
}

struct Division {
  Expr quotient;
  Expr rest;
};

/// Finds `a = quotient * divisor + rest`, taking out every whole multiple that shows.
Division split(Expr a, Expr divisor) {
  Division parts{0, a};
  if (divisor == 0) return parts;
  const auto degree = [](const Term& term) { return term.factors.size(); };
  const Term& leading = *std::ranges::max_element(divisor.terms(), {}, degree);
  for (const Term& term : a.terms()) {
    if (std::ranges::find(parts.rest.terms(), term) == parts.rest.terms().end()) continue;
    const auto multiple = divide_exactly(term, leading);
    if (!multiple) continue;
    const Expr rest = parts.rest - Expr::of(*multiple) * divisor;
    if (rest.terms().size() + divisor.terms().size() != parts.rest.terms().size()) continue;
    parts = {parts.quotient + Expr::of(*multiple), rest};
  }
  return parts;
}

bool lies_below(Expr a, Expr limit) { return known_nonnegative(a) && known_at_most(a + 1, limit); }

/// `a = high * unit + low` with `0 <= low < unit`, and `divisor = unit * count`.
struct Digits {
  Expr high;
  Expr low;
  Expr unit;
  Expr count;
};

std::optional<Digits> split_digits(Expr a, Expr divisor) {
  for (const Term& term : a.terms()) {
    // The candidate unit is what this term shares with the divisor.
    Term shared{std::gcd(Expr(term.coefficient).divisor(), divisor.divisor()), {}};
    for (const Atom* factor : term.factors) {
      shared.factors.push_back(factor);
      if (split(divisor, Expr::of(shared)).rest != 0) shared.factors.pop_back();
    }
    const Expr unit = Expr::of(shared);
    if (unit == 1) continue;
    const auto [high, low] = split(a, unit);
    if (lies_below(low, unit)) return Digits{high, low, unit, split(divisor, unit).quotient};
  }
  return std::nullopt;
}

Expr extremum(Kind kind, Expr a, Expr b) {
  const auto is_no_worse = [kind](Expr x, Expr y) {
    if (kind == Kind::max) std::swap(x, y);
    if (x == y || x.range().high <= y.range().low) return true;
    return y.range().high >= x.range().low && known_at_most(x, y);
  };
  if (a.constant() && b.constant()) return (*a.constant() < *b.constant()) == (kind == Kind::min) ? a : b;
  if (is_no_worse(a, b)) return a;
  if (is_no_worse(b, a)) return b;
  Exprs kept;
  for (const Expr& side : {a, b}) {
    const Atom* nested = atom_of_kind(side, kind);
    for (const Expr& candidate : nested ? nested->operands : Exprs{side}) {
      if (std::ranges::any_of(kept, [&](Expr other) { return is_no_worse(other, candidate); })) continue;
      std::erase_if(kept, [&](Expr other) { return is_no_worse(candidate, other); });
      kept.push_back(candidate);
    }
  }
  std::ranges::sort(kept, precedes);
  return kept.size() == 1 ? kept.front() : make_atom({.kind = kind, .operands = kept});
}

/// Whether `size` has gone into `whole` already. It looks into derived sizes, which are not flattened.
bool is_broadcast_of(const Expr& whole, const Expr& size) {
  std::vector<const Atom*> pending{atom_of_kind(whole, Kind::broadcast)};
  std::set<const Atom*> seen;
  while (!pending.empty()) {
    const Atom* atom = pending.back();
    pending.pop_back();
    if (!atom || !seen.insert(atom).second) continue;
    for (const Expr& operand : atom->operands) {
      if (operand == size) return true;
      pending.push_back(atom_of_kind(operand, Kind::broadcast));
    }
  }
  return false;
}

Expr rebuild(const Atom& atom, const Exprs& operands) {
  const auto fold = [&](Expr (*combine)(Expr, Expr)) {
    return std::accumulate(operands.begin() + 1, operands.end(), operands.front(), combine);
  };
  switch (atom.kind) {
    case Kind::coordinate: return coordinate(atom.number, operands.front());
    case Kind::variable: return variable(atom.number, operands.front());
    case Kind::floor_div: return fold(floor_div);
    case Kind::mod: return fold(mod);
    case Kind::min: return fold(min);
    case Kind::max: return fold(max);
    case Kind::broadcast: return fold(broadcast);
    case Kind::symbol: break;
  }
  return Expr::of(&atom);
}

/// Rebuilds each atom once, however often an expression repeats it.
struct Substituter {
  const Substitution& replacement;
  std::map<const Atom*, Expr> rebuilt;

  bool changes_any(std::span<const Atom* const> symbols) const {
    return std::ranges::any_of(symbols, [&](const Atom* symbol) { return replacement(*symbol).has_value(); });
  }

  Expr in_atom(const Atom& atom) {
    const bool is_offered = atom.is_leaf() || atom.is_derived_size;
    if (const auto replaced = is_offered ? replacement(atom) : std::nullopt) return *replaced;
    if (const auto found = rebuilt.find(&atom); found != rebuilt.end()) return found->second;
    // Most substitutions are of positions, and need not walk a long chain of sizes.
    if (const Expr whole = Expr::of(&atom); atom.is_derived_size && !changes_any(whole.leaves())) return whole;
    const Exprs operands = in_list(atom.operands);
    return rebuilt[&atom] = operands == atom.operands ? Expr::of(&atom) : rebuild(atom, operands);
  }

  Expr in_sum(Expr e) {
    if (e.leaves().empty()) return e;
    std::vector<Term> terms;
    for (const Term& term : e.terms()) {
      Expr value = term.coefficient;
      for (const Atom* factor : term.factors) value *= in_atom(*factor);
      terms.insert(terms.end(), value.terms().begin(), value.terms().end());
    }
    return recombine(Expr::sum_of(std::move(terms)));
  }

  Exprs in_list(std::span<const Expr> list) {
    Exprs result;
    for (const Expr& e : list) result.push_back(in_sum(e));
    return result;
  }
};

}  // namespace

Expr floor_div(Expr a, Expr divisor) {
  if (divisor.range().high <= 0) return 0;
  if (a.constant() && divisor.constant()) return floor_divide(*a.constant(), *divisor.constant());
  const auto [quotient, rest] = split(a, divisor);
  if (rest == 0 || lies_below(rest, divisor)) return quotient;
  if (rest.constant() && divisor.constant()) return quotient + floor_div(rest, divisor);
  if (const auto digits = split_digits(rest, divisor)) return quotient + floor_div(digits->high, digits->count);
  // (x / c + y) / d = (x + c * y) / (c * d)
  for (const Term& term : rest.terms()) {
    const Atom* inner = atom_of_kind(Expr::of(term), Kind::floor_div);
    const Expr others = rest - Expr::of(term);
    if (!inner || !others.constant()) continue;
    return quotient + floor_div(inner->operands[0] + inner->operands[1] * others, inner->operands[1] * divisor);
  }
  // (x % (d * c)) / d = (x / d) % c, so that every digit of a number has one form.
  if (const Atom* inner = atom_of_kind(rest, Kind::mod)) {
    const auto [count, left] = split(inner->operands[1], divisor);
    if (left == 0) return quotient + mod(floor_div(inner->operands[0], divisor), count);
  }
  return quotient + make_atom({.kind = Kind::floor_div, .operands = {rest, divisor}});
}

Expr mod(Expr a, Expr divisor) {
  if (divisor.range().high <= 0) return 0;
  if (a.constant() && divisor.constant()) return a - floor_div(a, divisor) * divisor;
  const Expr rest = split(a, divisor).rest;
  if (rest == 0 || lies_below(rest, divisor)) return rest;
  if (rest.constant() && divisor.constant()) return mod(rest, divisor);
  if (const auto digits = split_digits(rest, divisor)) {
    return mod(digits->high, digits->count) * digits->unit + digits->low;
  }
  // (x % (d * c)) % d = x % d
  if (const Atom* inner = atom_of_kind(rest, Kind::mod); inner && split(inner->operands[1], divisor).rest == 0) {
    return mod(inner->operands[0], divisor);
  }
  return make_atom({.kind = Kind::mod, .operands = {rest, divisor}});
}

Expr min(Expr a, Expr b) { return extremum(Kind::min, a, b); }

Expr max(Expr a, Expr b) {
  // It stays even where it changes nothing, since it is what makes a derived size of a long sum.
  if ((a == 0 || b == 0) && is_long_size(a + b)) return make_atom({.kind = Kind::max, .operands = {0, a + b}});
  return extremum(Kind::max, a, b);
}

Exprs running_sums(std::span<const Expr> sizes) {
  Exprs sums{0};
  for (const Expr& size : sizes) {
    const Expr next = sums.back() + size;
    sums.push_back(is_long_size(next) ? max(next, 0) : next);
  }
  return sums;
}

Expr broadcast(Expr a, Expr b) {
  if (is_broadcast_of(a, b)) return a;
  if (is_broadcast_of(b, a)) return b;
  Exprs sizes;
  for (const Expr& side : {a, b}) {
    const Atom* nested = atom_of_kind(side, Kind::broadcast);
    for (const Expr& size : nested && !nested->is_derived_size ? nested->operands : Exprs{side}) {
      if (size != 1 && std::ranges::find(sizes, size) == sizes.end()) sizes.push_back(size);
    }
  }
  if (sizes.empty()) return 1;
  std::ranges::sort(sizes, precedes);
  // The sizes that are not 1 must agree, so any of them will do.
  const auto certain = std::ranges::find_if(sizes, [](Expr size) { return size.constant().has_value(); });
  if (certain != sizes.end()) return *certain;
  return sizes.size() == 1 ? sizes.front() : make_atom({.kind = Kind::broadcast, .operands = sizes});
}

Expr recombine(Expr e) {
  const int before = complexity(e);
  if (before < 2) return e;
  for (const Term& term : e.terms()) {
    for (const Atom* factor : term.factors) {
      if (factor->kind != Kind::mod) continue;
      const Expr x = factor->operands[0];
      const Expr d = factor->operands[1];
      const Expr whole = floor_div(x, d);
      const Expr weight = split(e, Expr::of(factor)).quotient;
      const Expr without = e - weight * Expr::of(factor);
      // The next digit up is either x / d itself, or (x / d) % c, with which this one makes x % (d * c).
      Exprs candidates{without + weight * (x - whole * d)};
      for (const Term& other : e.terms()) {
        for (const Atom* digit : other.factors) {
          if (digit->kind != Kind::mod || digit->operands[0] != whole) continue;
          candidates.push_back(without + weight * (mod(x, d * digit->operands[1]) - Expr::of(digit) * d));
        }
      }
      for (const Expr& candidate : candidates) {
        if (complexity(candidate) < before) return recombine(candidate);
      }
    }
  }
  return e;
}

Expr substitute(Expr e, const Substitution& replacement) { return Substituter{replacement}.in_sum(e); }

Exprs substitute(std::span<const Expr> list, const Substitution& replacement) {
  return Substituter{replacement}.in_list(list);
}

Substitution at(std::span<const Expr> coordinates) {
  return [coordinates](const Atom& leaf) -> std::optional<Expr> {
    if (leaf.kind != Kind::coordinate) return std::nullopt;
    ensure(leaf.number < std::ssize(coordinates), "a coordinate is outside its domain");
    return coordinates[leaf.number];
  };
}

Substitution replacing(Expr leaf, Expr replacement) {
  return [=](const Atom& atom) { return &atom == leaf.atom() ? std::optional(replacement) : std::nullopt; };
}

std::optional<Expr> stride_along(Expr e, Expr leaf) {
  if (!e.depends_on(leaf)) return Expr(0);
  const auto [stride, rest] = split(e, leaf);
  if (stride.depends_on(leaf) || rest.depends_on(leaf)) return std::nullopt;
  return stride;
}

}  // namespace ferrule::sym
