// Which ops may take strings. Those that only move elements convert as they do for integers, and need not know.
#pragma once

#include "import/onnx/call.hpp"

namespace ferrule::onnx {

/// Whether an op that has no converter is one that works on the characters of strings.
bool processes_text(Text op);
/// For a node of which some input holds strings: whether its outputs then do too. Throws if it cannot take them.
bool moves_strings(Text op, const Items& inputs);

}  // namespace ferrule::onnx
