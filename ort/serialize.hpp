#pragma once

#include <onnxruntime_cxx_api.h>

#include <string>
#include <vector>

namespace ferrule::ort {

using Nodes = std::vector<Ort::ConstNode>;
using Values = std::vector<Ort::ConstValueInfo>;

/// A node's operands, with those that its subgraphs use and without those that are omitted.
Values operands_of(const Ort::ConstNode& node);

/// The bytes of an ONNX model with these nodes of `graph`, and the constants that they use.
std::string model_of(const Ort::ConstGraph& graph, const Nodes& nodes, const Values& inputs, const Values& outputs);

}  // namespace ferrule::ort
