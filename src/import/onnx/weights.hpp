// Which of a model's initializers are learnt.
#pragma once

#include "ferrule/options.hpp"
#include "import/onnx/proto.hpp"

namespace ferrule::onnx {

/// The floating-point initializers, but for single numbers and settings such as a resize's scales.
Names possible_weights_of(const ModelProto& model);
/// Those of them that the file does not mark as buffers or constants. Running statistics count as weights.
Names weights_of(const ModelProto& model);

}  // namespace ferrule::onnx
