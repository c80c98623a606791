// Interning, the canonical order, and the ring operations.
#include <algorithm>
#include <mutex>
#include <numeric>
#include <unordered_set>

#include "base/check.hpp"
#include "sym/atoms.hpp"

namespace ferrule::sym {

struct Sum {
  std::vector<Term> terms;
  std::vector<const Atom*> leaves;
  Interval range{};
  int complexity = 0;
};

namespace {

// Products of sums can grow exponentially. Real shapes and indices stay far below this.
constexpr std::size_t max_terms = 4096;

std::size_t mix(std::size_t seed, std::size_t value) { return (seed ^ value) * 0x9e3779b97f4a7c15 + (seed >> 29); }

struct Structure {
  std::size_t operator()(const Sum& sum) const {
    std::size_t seed = 1;
    for (const Term& term : sum.terms) {
      seed = mix(seed, term.coefficient);
      for (const Atom* factor : term.factors) seed = mix(seed, std::hash<const void*>{}(factor));
    }
    return seed;
  }
  std::size_t operator()(const Atom& atom) const {
    std::size_t seed = mix(std::hash<std::string>{}(atom.name), atom.number * 8 + static_cast<int>(atom.kind));
    for (const Expr operand : atom.operands) seed = mix(seed, std::hash<const void*>{}(operand.identity()));
    return seed;
  }
  bool operator()(const Sum& a, const Sum& b) const { return a.terms == b.terms; }
  bool operator()(const Atom& a, const Atom& b) const {
    return a.kind == b.kind && a.number == b.number && a.name == b.name && a.operands == b.operands;
  }
};

/// `complete` fills in what follows from the structure. Entries live as long as the process.
template <class T, class Complete>
const T* intern(T value, Complete complete) {
  static auto* const table = new std::unordered_set<T, Structure, Structure>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (const auto found = table->find(value); found != table->end()) return &*found;
  complete(value);
  return &*table->insert(std::move(value)).first;
}

void complete_sum(Sum& sum) {
  sum.range = range_of(sum.terms);
  const auto note = [&](const Atom* leaf) {
    if (std::ranges::find(sum.leaves, leaf) == sum.leaves.end()) sum.leaves.push_back(leaf);
  };
  for (const Term& term : sum.terms) {
    for (const Atom* factor : term.factors) {
      if (factor->is_leaf()) {
        note(factor);
        continue;
      }
      ++sum.complexity;
      for (const Expr operand : factor->operands) {
        std::ranges::for_each(operand.leaves(), note);
        // Shared parts count each time, which can grow exponentially.
        sum.complexity = std::min(sum.complexity + complexity(operand), 1 << 20);
      }
    }
  }
}

const Sum* intern_constant(Int value) { return intern(value == 0 ? Sum{} : Sum{.terms = {{value, {}}}}, complete_sum); }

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

Expr make_atom(Atom atom) {
  return Expr::of(intern(std::move(atom), [](Atom& fresh) { fresh.range = range_of(fresh); }));
}

Expr::Expr(Int value) {
  static const Sum* const zero = intern_constant(0);
  static const Sum* const one = intern_constant(1);
  sum_ = value == 0 ? zero : value == 1 ? one : intern_constant(value);
}

Expr Expr::sum_of(std::vector<Term> terms) {
  std::ranges::sort(terms, term_precedes);
  Sum sum;
  for (Term& term : terms) {
    if (sum.terms.empty() || sum.terms.back().factors != term.factors) {
      sum.terms.push_back(std::move(term));
    } else if (Int& total = sum.terms.back().coefficient; __builtin_add_overflow(total, term.coefficient, &total)) {
      overflow();
    }
  }
  std::erase_if(sum.terms, [](const Term& term) { return term.coefficient == 0; });
  return Expr(intern(std::move(sum), complete_sum));
}

std::span<const Term> Expr::terms() const { return sum_->terms; }
std::span<const Atom* const> Expr::leaves() const { return sum_->leaves; }
Interval Expr::range() const { return sum_->range; }
int complexity(Expr e) { return e.identity()->complexity; }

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
