#pragma once

#include "api.hpp"

namespace ferrule::ort {

/// A shape, in which some sizes may be unknown.
using Extents = std::vector<std::optional<std::int64_t>>;

/// The bytes of an ONNX model with these nodes of `graph`, and the constants that they use.
std::string model_of(const OrtGraph* graph, const Nodes& nodes, const Values& inputs, const Values& outputs);
/// A model from `model_of`, with these shapes for its inputs.
std::string with_input_shapes(std::string_view model, const std::vector<Extents>& shapes);

}  // namespace ferrule::ort
