// A model's settings, as llama.cpp reads them from a GGUF file's keys and tensors.
#pragma once

#include "llm/checkpoint.hpp"

namespace ferrule::llm {

/// Sets the config of a checkpoint that has its family and its tensors. `file` has the keys of its architecture.
void read_gguf_settings(Checkpoint& checkpoint, const Settings& file, const std::string& architecture,
                        const std::string& origin);

}  // namespace ferrule::llm
