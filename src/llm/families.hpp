// The families of language models, as data. The table is `families.json`, where a row may have:
//
//   like     The row that it starts from. Its objects are merged into that one's, and a "-" drops a key.
//   reads    The keys that transformers reads from config.json, with their defaults.
//   is       What holds whatever the file says, in the same words or in those that only `config.cpp` knows.
//   notes    Keys that its files have, and that transformers does not read.
//   names    Modules of its folders, where `tensor_names.cpp` does not have them right.
//   gguf     Its architecture there. Several rows may have one, and the first serves.
//   in_gguf  What holds there, unless a key says otherwise.
//   inside   The model types that have it as their text model.
#pragma once

#include "llm/settings.hpp"

namespace ferrule::llm {

// Each throws `ModelError` if there is none.
const Json& family_of_folder(const std::string& model_type, const std::string& origin);
const Json& family_of_gguf(const std::string& architecture, const std::string& origin);

/// Whether a model of this type has its text model's settings in `text_config`. Gives that one's default type.
std::optional<std::string> text_model_in(const std::string& model_type);

}  // namespace ferrule::llm
