// Which tokens of a GGUF vocabulary end a generation. A file names one that ends the text, and often not those that end
// a turn, so llama.cpp also knows them by their spelling. These are its spellings.
#include "llm/gguf_tokens.hpp"

#include <algorithm>

namespace ferrule::llm {
namespace {

using Spellings = std::vector<std::string_view>;

constexpr int normal_type = 1;
constexpr int control_type = 3;
constexpr Int sentence_piece_end = 2;

const Spellings ends{"<|eot_id|>",
                     "<|eom_id|>",
                     "<|eot|>",
                     "<|im_end|>",
                     "<|ifm|im_end|>",
                     "<|end|>",
                     "<|return|>",
                     "<|call|>",
                     "<|calls|>",
                     "<|flush|>",
                     "<|endoftext|>",
                     "<|end_of_text|>",
                     "<end_of_turn>",
                     "<end_of_utterance>",
                     "</s>",
                     "<eos>",
                     "<EOT>",
                     "_<EOT>",
                     "[EOT]",
                     "[EOS]",
                     "<turn|>",
                     "<|tool_response>",
                     "<｜end▁of▁sentence｜>",
                     "[e~["};

/// A token of fill-in-the-middle prompts. Its spellings count only if the file does not name it.
struct Role {
  const char* key;
  bool stops;
  Spellings spellings;
};
const std::vector<Role> fill_in_roles{
    {"fim_pre_token_id",
     false,
     {"<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>", "<|code_prefix|>",
      "<|prefix|>"}},
    {"fim_suf_token_id",
     false,
     {"<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>", "<|code_suffix|>",
      "<|suffix|>"}},
    {"fim_mid_token_id",
     false,
     {"<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>",
      "<|middle|>"}},
    {"fim_pad_token_id", true, {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"}},
    {"fim_rep_token_id", true, {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}},
    {"fim_sep_token_id", true, {"<|file_sep|>", "<|plamo:file_separator|>"}},
};

}  // namespace

SpecialTokens special_tokens_in(const Settings& settings) {
  std::map<std::string_view, Int> ids;
  for (Int id = 0; const Json& token : settings["tokens"]) {
    // Every spelling above has one of these brackets. The test keeps the map small.
    if (token.is_string() && token.get_ref<const std::string&>().find_first_of("<[") != std::string::npos)
      ids[token.get_ref<const std::string&>()] = id;
    ++id;
  }
  SpecialTokens special;
  for (const std::string_view spelling : ends) {
    if (ids.contains(spelling)) special.control.insert(ids[spelling]);
  }
  special.stop = special.control;
  for (const auto& [key, stops, spellings] : fill_in_roles) {
    const auto found = std::ranges::find_if(spellings, [&](std::string_view each) { return ids.contains(each); });
    if (settings.is_set(key)) {
      if (stops) special.stop.insert(settings.count(key, 0));
    } else if (found != spellings.end()) {
      special.control.insert(ids[*found]);
      if (stops) special.stop.insert(ids[*found]);
    }
  }
  for (const char* key : {"eos_token_id", "eot_token_id", "eom_token_id"}) {
    if (settings.is_set(key)) special.stop.insert(settings.count(key, 0));
  }
  if (!settings.is_set("eos_token_id") && settings["model"] == "llama") special.stop.insert(sentence_piece_end);

  const auto exempt = [&](std::string_view spelling) {
    if (!ids.contains(spelling)) return;
    special.stop.erase(ids[spelling]);
    special.control.erase(ids[spelling]);
  };
  // Where other tokens end a turn, one of these only ends a part of it, and the other is an HTML tag.
  if ((ids.contains("<|call|>") || ids.contains("<|calls|>")) &&
      (ids.contains("<|return|>") || ids.contains("<|flush|>")))
    exempt("<|end|>");
  if (ids.contains("<|tool_response>")) exempt("</s>");
  return special;
}

void mark_as_control(Json& tokenizer, const std::set<Int>& ids) {
  if (ids.empty()) return;
  Json& types = tokenizer["tokenizer.ggml.token_type"];
  if (types.is_null()) types = std::vector<int>(tokenizer["tokenizer.ggml.tokens"].size(), normal_type);
  for (const Int id : ids) {
    if (types.is_array() && id < std::ssize(types)) types[id] = control_type;
  }
}

}  // namespace ferrule::llm
