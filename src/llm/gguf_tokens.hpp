#pragma once

#include "llm/settings.hpp"

namespace ferrule::llm {

struct SpecialTokens {
  std::set<Int> stop;
  /// Control tokens by their spelling, whatever type the file gives them.
  std::set<Int> control;
};

/// `settings` are those under "tokenizer.ggml.".
SpecialTokens special_tokens_in(const Settings& settings);
/// Changes the types of these tokens in a file's "tokenizer." keys.
void mark_as_control(Json& tokenizer, const std::set<Int>& ids);

}  // namespace ferrule::llm
