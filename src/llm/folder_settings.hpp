// A model's settings, as transformers reads them from config.json and generation_config.json.
#pragma once

#include "llm/checkpoint.hpp"

namespace ferrule::llm {

/// Sets the checkpoint's config, family and quantization. Gives the settings in the words of `config_from`.
Json read_model_config(Checkpoint& checkpoint, const Json& json, const std::string& origin);
/// Sets the stop tokens and the repetition penalty.
void read_generation_config(Config& config, const Json& json, const std::string& origin);

}  // namespace ferrule::llm
