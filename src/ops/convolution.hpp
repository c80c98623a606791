#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

/// A convolution as a plain reduction, for groups too narrow to make a product of. A depthwise one is always that.
/// The reduction has the attribute {is_product}: its result is an activation, as a product's is, and no statistic.
Value direct_conv(Builder& b, const Node& conv, Value x, Value weights);

}  // namespace ferrule::ir
