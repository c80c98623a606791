// Integer expressions: the one language for dimensions, indices, offsets and grids.
//
// An expression is a sum of products of atoms, kept in one canonical order and interned, so `==` compares pointers.
// Equal expressions always have equal values; the reverse holds only as far as the simplifier can see.
//
// Each layer of a model may use the size of the one before it several times. Interning keeps such a chain small, but as
// a tree it is exponential. So an atom that has grown intricate becomes a *derived size*, which counts as one step: it
// is evaluated once, printed once, and reaches kernels as an argument.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/number.hpp"
#include "sym/reference.hpp"

namespace ferrule::sym {

struct Atom;

struct Term {
  Int coefficient;
  std::vector<Ref<Atom>> factors;  ///< Sorted. Empty in the constant term.

  bool operator==(const Term&) const = default;
};

/// Both ends count. The ends of `Int` stand for no bound.
struct Interval {
  Int low;
  Int high;
};

/// What an `Expr` points at. All but the terms follows from those.
struct Sum {
  std::vector<Term> terms;
  std::vector<const Atom*> leaves;
  Interval range{};
  int complexity = 0;
  Counter proof;  ///< What `known_nonnegative` found.
  Counter references;
};

class Expr {
 public:
  Expr() : Expr(Int{0}) {}
  Expr(Int value);
  Expr(int value) : Expr(Int{value}) {}
  explicit Expr(const Ref<Sum>& sum) : sum_(sum) {}
  /// Sorts and merges the terms.
  static Expr sum_of(std::vector<Term> terms);
  static Expr of(const Atom* atom) { return sum_of({{1, {atom}}}); }
  static Expr of(const Term& term) { return sum_of({term}); }

  std::span<const Term> terms() const [[clang::lifetimebound]] { return sum_->terms; }
  std::optional<Int> constant() const;
  /// The atom, if the expression is exactly one. Otherwise null.
  const Atom* atom() const [[clang::lifetimebound]];
  /// The symbols, coordinates and variables in it, each once, in order of appearance.
  std::span<const Atom* const> leaves() const [[clang::lifetimebound]] { return sum_->leaves; }
  bool depends_on(Expr leaf) const;
  Interval range() const { return sum_->range; }
  /// The greatest number known to divide it; 0 for zero.
  Int divisor() const;
  const Sum* identity() const { return sum_; }

  bool operator==(const Expr& other) const { return identity() == other.identity(); }

 private:
  Ref<Sum> sum_;
};

using Exprs = std::vector<Expr>;

struct Atom {
  enum class Kind : std::uint8_t {
    coordinate,  ///< A position along axis `number`, below the extent `operands[0]`.
    variable,    ///< The same, but read from a tensor at run time.
    symbol,      ///< A size, at least 0, that is known once the inputs are.
    floor_div,
    mod,
    min,
    max,
    broadcast,  ///< The first operand that is not 1, or else 1.
  };
  Kind kind;
  int number = 0;
  std::string name;
  Exprs operands;
  // These follow from the above.
  Interval range{};
  double typical = 0;
  bool is_derived_size = false;
  Counter references;

  bool is_leaf() const { return kind <= Kind::symbol; }
  Expr extent() const { return operands.front(); }
};

template <class Value>
using AtomMap = std::map<Ref<Atom>, Value, std::less<const Atom*>>;

Expr symbol(const std::string& name);
Expr coordinate(int axis, Expr extent);
Expr variable(int number, Expr extent);

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator-(Expr a);
Expr operator*(Expr a, Expr b);
inline Expr& operator+=(Expr& a, Expr b) { return a = a + b; }
inline Expr& operator*=(Expr& a, Expr b) { return a = a * b; }

/// Divisors are taken to be positive, so `(n * m) / m` is `n`. One that is 0 at run time gives 0.
Expr floor_div(Expr a, Expr divisor);
Expr mod(Expr a, Expr divisor);
inline Expr ceil_div(Expr a, Expr divisor) { return floor_div(a + divisor - 1, divisor); }
inline Expr round_up(Expr a, Expr multiple) { return ceil_div(a, multiple) * multiple; }
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
inline Expr clamp(Expr a, Expr low, Expr high) { return min(max(a, low), high); }
Expr broadcast(Expr a, Expr b);
/// Where each of these sizes starts if they are laid end to end, and last their total. Long sums become derived sizes.
Exprs running_sums(std::span<const Expr> sizes);
Expr product(std::span<const Expr> factors);

/// True only if it holds for every value of the leaves. False means "not proved".
bool known_nonnegative(Expr e);
inline bool known_at_most(Expr a, Expr b) { return known_nonnegative(b - a); }

/// Gives a leaf or a derived size its replacement, or nothing to keep it.
using Substitution = std::function<std::optional<Expr>(const Atom&)>;
Expr substitute(Expr e, const Substitution& replacement);
Exprs substitute(std::span<const Expr> list, const Substitution& replacement);
/// Replaces each coordinate by the entry for its axis. The list must outlive the result.
Substitution at(std::span<const Expr> coordinates);
Substitution replacing(Expr leaf, Expr replacement);
/// Joins `(x / d) * d + x % d` back into `x`, wherever that makes the expression smaller.
Expr recombine(Expr e);
/// How many divisions, remainders, minima and so on it takes to compute. A derived size counts as one.
inline int complexity(const Expr& e) { return e.identity()->complexity; }
int complexity(std::span<const Expr> list);
/// How much `e` grows when `leaf` grows by 1, if that does not depend on `leaf`.
std::optional<Expr> stride_along(Expr e, Expr leaf);

/// Throws `InputError` on overflow.
Int evaluate(const Expr& e, const std::function<Int(const Atom&)>& leaf_value);
/// A typical value, for cost decisions.
double estimate(const Expr& e);

/// Symbols print by name, coordinates as `#0` and variables as `?0`. Derived sizes are defined first, as in
/// `let($0 = max(n - 2, 0), min($0, 4) + $0)`.
std::string to_string(Expr e);
/// A string literal that the graph's parser reads back.
std::string quoted(std::string_view text);

}  // namespace ferrule::sym

namespace ferrule {
using sym::Expr;
using sym::Exprs;
}  // namespace ferrule

// Deriving from the formatter of strings would put quotes around each size in a list.
template <>
struct fmt::formatter<ferrule::Expr> {
  constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  auto format(ferrule::Expr e, fmt::format_context& context) const {
    // `fmt::format_to` would compile all of fmt's formatting again in each file.
    const std::string text = ferrule::sym::to_string(e);
    return std::copy(text.begin(), text.end(), context.out());
  }
};
