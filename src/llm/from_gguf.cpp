#include "base/check.hpp"
#include "import/gguf.hpp"
#include "llm/families.hpp"
#include "llm/gguf_settings.hpp"
#include "llm/gguf_tokens.hpp"

namespace ferrule::llm {
namespace {

constexpr Int default_repetition_window = 64;

/// Some families use a name for what others call otherwise.
std::string usual_name(std::string name, const Json& family) {
  const auto replace = [&](std::string_view from, std::string_view to) {
    if (const std::size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
  };
  if (!family["is"].contains("norms")) replace(".post_attention_norm.", ".ffn_norm.");
  if (family["in_gguf"].contains("up_has_gate")) replace(".ffn_up.", ".ffn_gate_up.");
  if (family["is"].contains("experts_beside_dense")) replace(".ffn_gate_inp.scale", ".ffn_gate_inp.gain");
  replace("token_embd_norm.", "output_norm.");
  return name;
}

/// The other keys of this family are for drawing at random, which is the caller's choice.
Repetition repetition_in(const Settings& sampling) {
  if (sampling["penalty_last_n"] == 0) return {};
  const bool is_unlimited = sampling["penalty_last_n"] == -1;
  return {.penalty = sampling.positive("penalty_repeat", 1),
          .window = is_unlimited ? 0 : sampling.count("penalty_last_n", default_repetition_window)};
}

/// A family of keys that llama.cpp does not define holds notes if it is text, as tools that convert models leave them.
void refuse_other_families(const Json& metadata, const std::string& architecture, const std::string& origin) {
  const std::set<std::string> read_or_descriptive{architecture, "general", "tokenizer", "split", "quantize"};
  const std::set<std::string> changes_weights{"adapter", "prism"};
  Settings(metadata, origin).refuse_unread([&](const std::string& key) {
    const std::string family = key.substr(0, key.find('.'));
    return changes_weights.contains(family) || !(read_or_descriptive.contains(family) || metadata[key].is_string());
  });
}

}  // namespace

Checkpoint read_gguf(const std::filesystem::path& path) {
  gguf::File file = gguf::read(path);
  const std::string architecture = Settings(file.metadata, path.string()).text("general.architecture");
  Checkpoint checkpoint{
      .tokenizer = Json::object(), .family = &family_of_gguf(architecture, path.string()), .is_gguf = true};
  for (auto& [name, entry] : file.tensors) {
    const Stored stored{.shape = entry.shape, .format = entry.format, .data = entry.data, .name_in_file = name};
    if (!checkpoint.tensors.emplace(usual_name(name, *checkpoint.family), stored).second)
      checkpoint.tensors.emplace(name, stored);
  }
  refuse_other_families(file.metadata, architecture, path.string());
  read_gguf_settings(checkpoint, Settings(file.metadata, path.string(), architecture + "."), architecture,
                     path.string());

  Config& config = checkpoint.config;
  config.repetition = repetition_in(Settings(file.metadata, path.string(), "general.sampling."));
  const Settings vocabulary(file.metadata, path.string(), "tokenizer.ggml.");
  vocabulary.require_if_set("suppress_tokens", Json::array());
  const SpecialTokens special = special_tokens_in(vocabulary);
  config.stop_tokens.assign(special.stop.begin(), special.stop.end());
  for (const auto& [key, value] : file.metadata.items()) {
    if (key.starts_with("tokenizer.") || key == "general.name") checkpoint.tokenizer[key] = std::move(value);
  }
  mark_as_control(checkpoint.tokenizer, special.control);
  return checkpoint;
}

}  // namespace ferrule::llm
