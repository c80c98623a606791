// Checkpoints whose weights are quantized in ways of their own: FP8, AWQ, GPTQ, MXFP4 and compressed-tensors.
#pragma once

#include "llm/checkpoint.hpp"

namespace ferrule::llm {

/// Leaves each quantized layer as blocks of a format. With `multiplies_f8`, 8-bit floats stay as they are where a
/// product on them can apply their scales.
void repack_quantized_layers(Checkpoint& checkpoint, bool multiplies_f8);

}  // namespace ferrule::llm
