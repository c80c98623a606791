// Operands of heavy ops that are rows of a table, as the pages of a cache are. They can be read where they lie.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::passes {

/// An operand that is a gather, taken apart.
struct Lookup {
  /// A view with an axis for each tensor of indices, and then the operand's own. Those that only the indices move along
  /// have one element.
  ir::Value table;
  ir::Values indices;  ///< In the operand's shape.
};

/// Nothing unless the operand is a gather whose indices move only along its first `outer_axes` axes.
std::optional<Lookup> as_lookup(ir::Builder& b, ir::Value operand, int outer_axes);
/// The operand again, from a table that has been arranged, and so perhaps padded along its inner axes.
ir::Value indexed_operand(ir::Builder& b, const Lookup& lookup, ir::Value table, int outer_axes);
/// The operand as `scaled_codes`, if it is bytes from one table times scales from another. Otherwise null.
ir::Value as_scaled_codes(ir::Builder& b, ir::Value operand);

}  // namespace ferrule::passes
