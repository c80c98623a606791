#pragma once

#include "import/onnx/proto.hpp"

namespace ferrule::onnx {

/// The nodes that the outputs need, producers first, and otherwise in the file's order. Refuses cycles.
std::vector<const NodeProto*> needed_nodes(const GraphProto& graph, bool needs_all = false);

/// The node's name, or failing that its op and first output.
std::string display_name(const NodeProto& node);

}  // namespace ferrule::onnx
