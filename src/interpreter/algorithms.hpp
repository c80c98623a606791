#pragma once

#include "graph/graph.hpp"

namespace ferrule::ir {

/// As `evaluate`, for sorts, Fourier transforms, and the primitives that they are lowered to.
Tensor evaluate_algorithm(const Node& node, std::span<const Tensor> operands, const Sizes& sizes);

}  // namespace ferrule::ir
