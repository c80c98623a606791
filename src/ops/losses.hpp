// Losses that need no node of their own. `cross_entropy`, which does, is in `training.hpp`.
#pragma once

#include "ferrule/op_modes.hpp"
#include "ops/ops.hpp"

namespace ferrule::ir {

/// `log_probabilities` are [batch, classes, positions...]. `weights`, one for each class, may be null. A mean divides
/// by the weights of the labels that are not ignored.
Value negative_log_likelihood(Builder& b, Value log_probabilities, Value labels, Value weights,
                              std::optional<Int> ignored_label, LossReduction reduction);

}  // namespace ferrule::ir
