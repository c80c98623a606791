// Reads the text of MLIR's ONNX dialect into the same messages that an ONNX file gives, for the same converters.
#pragma once

#include "import/onnx/proto.hpp"

namespace ferrule::mlir {

/// Bytecode counts, so that `parse_module` can refuse it by name.
bool looks_like_mlir(std::string_view text);

/// The result needs nothing of `text`. Errors give the line and column.
onnx::ModelProto parse_module(std::string_view text, std::optional<std::filesystem::path> directory);

}  // namespace ferrule::mlir
