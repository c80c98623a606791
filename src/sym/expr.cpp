// The canonical order, and the ring operations.
#include <algorithm>
#include <array>
#include <numeric>

#include "base/check.hpp"
#include "sym/atoms.hpp"

namespace ferrule::sym {
namespace {

// Products of sums can grow exponentially. Real shapes and indices stay far below this.
constexpr std::size_t max_terms = 4096;

Expr constant_sum(Int value) { return make_sum(value == 0 ? std::vector<Term>{} : std::vector<Term>{{value, {}}}); }

bool atom_precedes(const Atom* a, const Atom* b) {
  if (a == b) return false;
  if (a->kind != b->kind) return a->kind < b->kind;
  if (a->number != b->number) return a->number < b->number;
  if (a->name != b->name) return a->name < b->name;
  return std::ranges::lexicographical_compare(a->operands, b->operands, precedes);
}

// The constant term comes last.
bool term_precedes(const Term& a, const Term& b) {
  if (a.factors == b.factors) return a.coefficient < b.coefficient;
  if (a.factors.empty() || b.factors.empty()) return b.factors.empty();
  return std::ranges::lexicographical_compare(a.factors, b.factors, atom_precedes);
}

[[noreturn]] void overflow() { fail("a size or an index does not fit in 64 bits"); }

}  // namespace

bool precedes(Expr a, Expr b) {
  return a != b && std::ranges::lexicographical_compare(a.terms(), b.terms(), term_precedes);
}

Expr::Expr(Int value)
    : Expr([value] {
        static const auto* const small = new std::array{constant_sum(0), constant_sum(1)};
        return value == 0 || value == 1 ? small->at(value) : constant_sum(value);
      }()) {}

Expr Expr::sum_of(std::vector<Term> terms) {
  std::ranges::sort(terms, term_precedes);
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (merged.empty() || merged.back().factors != term.factors) {
      merged.push_back(std::move(term));
    } else if (Int& total = merged.back().coefficient; __builtin_add_overflow(total, term.coefficient, &total)) {
      overflow();
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  return make_sum(std::move(merged));
}

int complexity(std::span<const Expr> list) {
  return std::transform_reduce(list.begin(), list.end(), 0, std::plus(), [](const Expr& e) { return complexity(e); });
}

std::optional<Int> Expr::constant() const {
  if (!sum_->leaves.empty()) return std::nullopt;
  return sum_->terms.empty() ? 0 : sum_->terms.front().coefficient;
}

const Atom* Expr::atom() const {
  if (terms().size() != 1 || terms()[0].coefficient != 1 || terms()[0].factors.size() != 1) return nullptr;
  return terms()[0].factors[0];
}

bool Expr::depends_on(Expr leaf) const { return std::ranges::find(leaves(), leaf.atom()) != leaves().end(); }

Int Expr::divisor() const {
  std::uint64_t common = 0;
  for (const Term& term : terms()) {
    const auto raw = static_cast<std::uint64_t>(term.coefficient);
    common = std::gcd(common, term.coefficient < 0 ? -raw : raw);
  }
  return static_cast<Int>(std::min(common, common >> 63 != 0 ? common / 2 : common));
}

Expr symbol(const std::string& name) { return make_atom({.kind = Atom::Kind::symbol, .name = name}); }

Expr coordinate(int axis, Expr extent) {
  if (extent == 1) return 0;
  return make_atom({.kind = Atom::Kind::coordinate, .number = axis, .operands = {extent}});
}

Expr variable(int number, Expr extent) {
  return make_atom({.kind = Atom::Kind::variable, .number = number, .operands = {extent}});
}

Expr operator+(Expr a, Expr b) {
  if (a == 0 || b == 0) return a == 0 ? b : a;
  std::vector<Term> terms(a.terms().begin(), a.terms().end());
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Expr::sum_of(std::move(terms));
}

Expr operator-(Expr a) { return a * -1; }
Expr operator-(Expr a, Expr b) { return a == b ? Expr(0) : a + -b; }

Expr operator*(Expr a, Expr b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  if (a.terms().size() * b.terms().size() > max_terms) fail("a size or an index has more than {} terms", max_terms);
  std::vector<Term> terms;
  for (const Term& left : a.terms()) {
    for (const Term& right : b.terms()) {
      Term& term = terms.emplace_back();
      if (__builtin_mul_overflow(left.coefficient, right.coefficient, &term.coefficient)) overflow();
      std::ranges::merge(left.factors, right.factors, std::back_inserter(term.factors), atom_precedes);
    }
  }
  return Expr::sum_of(std::move(terms));
}

Expr product(std::span<const Expr> factors) {
  return std::accumulate(factors.begin(), factors.end(), Expr(1), std::multiplies{});
}

}  // namespace ferrule::sym
