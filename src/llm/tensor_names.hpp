// From the names of a folder's tensors to GGUF's.
#pragma once

#include "llm/checkpoint.hpp"

namespace ferrule::llm {

/// Nothing for a tensor of another model in the folder, such as a vision tower or a value head, or for a table that
/// follows from the settings. A name that no rule knows keeps its end, so that it can be refused.
std::optional<std::string> gguf_name(std::string_view name, const Checkpoint& checkpoint);

}  // namespace ferrule::llm
