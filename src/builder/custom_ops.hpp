#pragma once

#include "import/onnx/import.hpp"

namespace ferrule::detail {

/// Converters for the ops that are registered now.
onnx::CustomOps registered_ops();

}  // namespace ferrule::detail
