// The reference meaning of a graph, one element at a time. It is the oracle for tests and folds small constants.
// Models never run through it unless that is asked for.
#pragma once

#include "graph/graph.hpp"

namespace ferrule::ir {

/// Takes the inputs, then the states. Gives the outputs, then the next states.
std::vector<Tensor> interpret(const Graph& graph, std::span<const Tensor> inputs);

/// Evaluates one primitive.
Tensor evaluate(const Node& node, std::span<const Tensor> operands, const Sizes& sizes = {});

}  // namespace ferrule::ir
