// What can be told of a value before any run. StableHLO computes its dynamic sizes with ordinary ops on small tensors,
// and reading those back as expressions is what keeps them symbolic.
#pragma once

#include "import/stablehlo/call.hpp"

namespace ferrule::stablehlo {

/// An integer or a flag at `position`, as an expression of sizes and of the coordinates in that position.
std::optional<Expr> known_element(Builder& b, Value x, const Exprs& position);
/// The same for a value that serves as a size, and so cannot have overflowed.
std::optional<Expr> known_size(Builder& b, Value x, const Exprs& position = {});

/// A constant, if `x` is arithmetic on tensors that each repeat one number. Otherwise `x`.
Value folded(Builder& b, Value x);

}  // namespace ferrule::stablehlo
