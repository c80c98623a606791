// A model's settings, as transformers reads them from config.json and generation_config.json.
#pragma once

#include "llm/checkpoint.hpp"

namespace ferrule::llm {

/// What decides which tensors a folder must have, beyond `Config`.
struct FolderConfig {
  Config config;
  bool ties_embeddings = false;
  /// The layers that have a bias, by their names in GGUF.
  std::set<std::string> biased;
};

FolderConfig read_model_config(const Json& json, const std::string& origin);
/// Sets the stop tokens and the repetition penalty.
void read_generation_config(Config& config, const Json& json, const std::string& origin);

}  // namespace ferrule::llm
