// The scalar region of a reduction, a scatter or a sort.
//
// It is converted once, on placeholders. The builder gives equal nodes one identity, so a region is recognised by
// building what it is expected to be and comparing pointers. Any other is applied to whole tensors, element by element.
#pragma once

#include "import/stablehlo/call.hpp"

namespace ferrule::stablehlo {

class Computation {
 public:
  /// The region takes one element of each of `like`.
  Computation(const Call& call, const Items& like, std::size_t position = 0);

  /// The results for tensors of one shape.
  Values operator()(Builder& b, const Values& arguments) const { return applied(b, results, arguments); }
  /// The same for any values inside the region.
  Values applied(Builder& b, const Values& wanted, const Values& arguments) const;

  /// For a region of left operands and then right ones: the op that gives result `i` from just those two at `i`.
  std::optional<Scalar> op_of(std::size_t i) const;
  /// Checks that it gives one element of each of its left operands' types.
  void expect_combination() const;

  /// Complex numbers count as two.
  Values parameters;
  Values results;

 private:
  Values nodes_;  ///< Those that depend on the parameters, in order.
};

using Combiner = std::function<Values(Builder&, const Values& left, const Values& right)>;

/// Combines the elements along the last axis of each operand, keeping their order. `initial` comes before them all.
Values reduce_last_axis(Builder& b, Values operands, const Values& initial, const Combiner& combine);

}  // namespace ferrule::stablehlo
