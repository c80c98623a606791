// The table that holds one copy of each sum and each atom, for as long as something refers to it.
#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "sym/atoms.hpp"

namespace ferrule::sym {
namespace {

// Above what the sizes of ordinary networks reach, so that their kernels see them whole.
constexpr int derived_size_complexity = 24;
constexpr std::size_t max_plain_operands = 8;
// Shared parts of an index count each time, so the count could overflow.
constexpr int max_complexity = 1 << 20;
// Unused entries are often asked for again, along with their proofs. So they go only once the table has doubled.
constexpr std::size_t min_swept_entries = 4096;
constexpr std::size_t max_searched_leaves = 16;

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
    for (const Expr& operand : atom.operands) seed = mix(seed, std::hash<const void*>{}(operand.identity()));
    return seed;
  }
  bool operator()(const Sum& a, const Sum& b) const { return a.terms == b.terms; }
  bool operator()(const Atom& a, const Atom& b) const {
    return a.kind == b.kind && a.number == b.number && a.name == b.name && a.operands == b.operands;
  }
};

bool is_size(const Expr& e) {
  return std::ranges::all_of(e.leaves(), [](const Atom* leaf) { return leaf->kind == Atom::Kind::symbol; });
}

void complete(Atom& atom) {
  atom.range = range_of(atom);
  atom.typical = estimate(atom);
  const bool is_intricate = complexity(atom.operands) >= derived_size_complexity ||
                            atom.operands.size() > max_plain_operands ||
                            std::ranges::any_of(atom.operands, is_long_size);
  atom.is_derived_size = !atom.is_leaf() && is_intricate && std::ranges::all_of(atom.operands, is_size);
}

void complete(Sum& sum) {
  sum.range = range_of(sum.terms);
  // A search is faster for the few leaves that nearly every sum has.
  std::unordered_set<const Atom*> further;
  const auto note = [&](const Atom* leaf) {
    const auto first = std::span(sum.leaves).first(std::min(sum.leaves.size(), max_searched_leaves));
    if (std::ranges::find(first, leaf) != first.end()) return;
    if (first.size() < max_searched_leaves || further.insert(leaf).second) sum.leaves.push_back(leaf);
  };
  for (const Term& term : sum.terms) {
    for (const Atom* factor : term.factors) {
      if (factor->is_leaf()) {
        note(factor);
        continue;
      }
      for (const Expr& operand : factor->operands) std::ranges::for_each(operand.leaves(), note);
      const int within = factor->is_derived_size ? 0 : complexity(factor->operands);
      sum.complexity = std::min(sum.complexity + 1 + within, max_complexity);
    }
  }
}

class Table {
 public:
  template <class T>
  Ref<T> intern(T value) {
    const std::scoped_lock lock(mutex_);
    Set<T>& set = std::get<Set<T>>(sets_);
    if (const auto found = set.find(value); found != set.end()) return &*found;
    if (size() >= limit_) sweep();
    complete(value);
    return &*set.insert(std::move(value)).first;
  }

 private:
  template <class T>
  using Set = std::unordered_set<T, Structure, Structure>;

  std::size_t size() const { return std::get<0>(sets_).size() + std::get<1>(sets_).size(); }

  // A count rises from 0 only in `intern`, so it cannot while the lock is held.
  void sweep() {
    const auto is_unused = [](const auto& entry) {
      return entry.references.value.load(std::memory_order_acquire) == 0;
    };
    // Each round lets go of the operands of what it frees.
    while (std::erase_if(std::get<0>(sets_), is_unused) + std::erase_if(std::get<1>(sets_), is_unused) > 0) continue;
    limit_ = std::max(2 * size(), min_swept_entries);
  }

  std::mutex mutex_;
  std::tuple<Set<Sum>, Set<Atom>> sets_;
  std::size_t limit_ = min_swept_entries;
};

// Never destroyed, since expressions may outlive any static object.
Table& table() {
  static auto* const one = new Table;
  return *one;
}

}  // namespace

bool is_long_size(const Expr& e) { return e.terms().size() > max_plain_size_terms && is_size(e); }

Expr make_sum(std::vector<Term> terms) { return Expr(table().intern(Sum{.terms = std::move(terms)})); }

Expr make_atom(Atom atom) { return make_sum({{1, {table().intern(std::move(atom))}}}); }

}  // namespace ferrule::sym
