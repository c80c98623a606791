// What reductions over axes and over windows share.
#pragma once

#include "import/stablehlo/computation.hpp"

namespace ferrule::stablehlo {

/// The operands of an op that takes (inputs..., initial values...) and a region that combines them.
struct Reduction {
  Reduction(const Call& call, Int count);

  /// The op of the graph's own `reduce` that input `i` is combined by, if it is one.
  std::optional<Scalar> op_of(std::size_t i) const;
  /// Whether each input has such an op.
  bool is_separable() const;
  bool starts_from_identity(std::size_t i) const;
  Combiner combiner() const;
  /// Reduces `operands`, which stand for the inputs, along these axes.
  Values over(Builder& b, const Values& operands, const Ints& axes) const;

  Items items;
  // Complex numbers count as two.
  Values inputs;
  Values initial;
  Computation region;
};

}  // namespace ferrule::stablehlo
