// What the files of this folder share.
#pragma once

#include "sym/expr.hpp"

namespace ferrule::sym {

/// A sum of sizes with more terms than this makes a derived size of the atom that holds it.
constexpr std::size_t max_plain_size_terms = 32;
bool is_long_size(const Expr& e);

/// Interns an atom as it is, with no simplification.
Expr make_atom(Atom atom);
/// The terms must be in canonical order.
Expr make_sum(std::vector<Term> terms);
/// A total order that depends on structure alone, so that generated code is the same in every process.
bool precedes(Expr a, Expr b);

double estimate(const Atom& atom);
Interval range_of(const Atom& atom);
Interval range_of(std::span<const Term> terms);

inline Int floor_divide(Int a, Int divisor) { return divisor <= 0 ? 0 : a / divisor - (a % divisor < 0 ? 1 : 0); }

}  // namespace ferrule::sym
