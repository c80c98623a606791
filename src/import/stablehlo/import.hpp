// Reads StableHLO, the dialect of MLIR that JAX and Reactant.jl export.
#pragma once

#include "graph/graph.hpp"

namespace ferrule::stablehlo {

/// A JAX program has a loop where its author chose not to unroll, mostly around a recurrent cell or a whole layer.
/// Unrolling more steps than this costs ten times the compile time, and runs no faster.
constexpr std::uint32_t max_unrolled_steps = 8;

/// Tells it from other text, the ONNX dialect included.
bool looks_like_stablehlo(std::string_view text);

/// Throws `ModelError` at the first fault of syntax, or else one that lists every op which cannot be converted.
ir::Graph import_module(std::string_view text);

}  // namespace ferrule::stablehlo
