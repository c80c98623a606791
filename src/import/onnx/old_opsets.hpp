#pragma once

#include "import/onnx/call.hpp"

namespace ferrule::onnx {

/// Gives a node of the default domain from before opset 7 the inputs and attributes that it would have at opset 7, so
/// that no converter needs to know the older forms.
void upgrade_old_node(Call& call);

}  // namespace ferrule::onnx
