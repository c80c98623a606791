#pragma once

#include "graph/builder.hpp"

namespace ferrule::ir {

/// The bins and the powers that `ferrule::welch_peaks` describes.
std::pair<Value, Value> welch_peaks(Builder& b, Value spectrum, Int count);

}  // namespace ferrule::ir
