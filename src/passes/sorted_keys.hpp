// Sorts a vector of integers, and searches it, for passes that group elements by a key.
#pragma once

#include "passes/passes.hpp"

namespace ferrule::passes {

struct SortedKeys {
  ir::Value order;  ///< The position that each came from. Equal keys keep their order.
  ir::Value keys;   ///< With one more at the end, which is past all.
};

/// The keys are i32, from 0 to less than the highest.
SortedKeys sort_keys(ir::Builder& b, ir::Value keys, const RowLimits& limits);

/// For each target, how many of the keys are less.
ir::Value count_less(ir::Builder& b, const SortedKeys& sorted, ir::Value targets);

}  // namespace ferrule::passes
