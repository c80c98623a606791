// Which format each tensor gets when a model is quantized as it is loaded. The mixes have llama.cpp's names, and give
// more bits to about the same tensors.
#pragma once

#include "llm/checkpoint.hpp"

namespace ferrule::llm {

constexpr std::string_view float8_mix = "FP8";

/// In capitals. Throws `OptionError` if there is none.
std::string mix_named(std::string name);
/// Whether a tensor is floats, and is a matrix that bears rounding.
bool can_be_quantized(const std::string& name, const Stored& stored);
/// Gives those tensors their formats. Their data stay floats until they are packed.
void apply_mix(Checkpoint& checkpoint, const std::string& mix);
/// Copies those of them that lie transposed, since blocks run along rows.
void lay_rows_together(Checkpoint& checkpoint);

}  // namespace ferrule::llm
