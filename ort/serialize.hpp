#pragma once

#include <onnxruntime_cxx_api.h>

#include <optional>
#include <string>
#include <vector>

namespace ferrule::ort {

using Nodes = std::vector<Ort::ConstNode>;
using Values = std::vector<Ort::ConstValueInfo>;
/// A shape, in which some sizes may be unknown.
using Extents = std::vector<std::optional<std::int64_t>>;

/// A node's operands, with those that its subgraphs use and without those that are omitted.
Values operands_of(const Ort::ConstNode& node);

/// The bytes of an ONNX model with these nodes of `graph`, and the constants that they use.
std::string model_of(const Ort::ConstGraph& graph, const Nodes& nodes, const Values& inputs, const Values& outputs);
/// A model from `model_of`, with these shapes for its inputs.
std::string with_input_shapes(std::string_view model, const std::vector<Extents>& shapes);

}  // namespace ferrule::ort
