// Reads StableHLO, the dialect of MLIR that JAX and Reactant.jl export.
#pragma once

#include "graph/graph.hpp"

namespace ferrule::stablehlo {

/// Tells it from other text, the ONNX dialect included.
bool looks_like_stablehlo(std::string_view text);

/// Throws `ModelError` at the first fault of syntax, or else one that lists every op which cannot be converted.
ir::Graph import_module(std::string_view text);

}  // namespace ferrule::stablehlo
