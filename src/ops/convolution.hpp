#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

/// A convolution as a plain reduction, for groups too narrow to make a product of. A depthwise one is always that.
Value direct_conv(Builder& b, const Node& conv, Value x, Value weights);

}  // namespace ferrule::ir
