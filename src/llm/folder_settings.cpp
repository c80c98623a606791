#include "llm/folder_settings.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "llm/families.hpp"

namespace ferrule::llm {
namespace {

/// Other words for a key, in some families.
const std::multimap<std::string, std::string> synonyms{{"hidden_size", "n_embd"},
                                                       {"num_hidden_layers", "n_layer"},
                                                       {"num_attention_heads", "n_head"},
                                                       {"max_position_embeddings", "n_positions"},
                                                       {"hidden_act", "hidden_activation"},
                                                       {"hidden_act", "activation_function"},
                                                       {"rms_norm_eps", "norm_eps"},
                                                       {"rms_norm_eps", "norm_epsilon"},
                                                       {"rms_norm_eps", "layer_norm_epsilon"},
                                                       {"num_experts", "num_local_experts"},
                                                       {"num_experts", "n_routed_experts"},
                                                       {"num_experts_per_tok", "top_k_experts"},
                                                       {"tie_word_embeddings", "tie_embedding"}};

/// Tools leave all kinds of notes in config.json. An unknown key is taken for one, unless it names a part of the model.
bool names_the_computation(const std::string& key) {
  if (key.starts_with('_') || key.ends_with("dropout") || key.ends_with("_pdrop") || key.ends_with("_id")) return false;
  const auto mentions = [&](const char* word) { return ("_" + key + "_").find(word) != std::string::npos; };
  return std::ranges::any_of(
      std::initializer_list<const char*>{"_act_",       "_activation_", "_alibi",    "_attention_", "_attn_",
                                         "_bias_",      "_causal",      "_clip_",    "_expert",     "_head_",
                                         "_heads_",     "_kv_",         "_layer",    "_logit",      "_mlp_",
                                         "_multiplier", "norm_",        "_qk",       "rope_",       "_rotary_",
                                         "_scal",       "softcap",      "_weights_", "_window_",    "scoring_"},
      mentions);
}

bool is_of_other_senses(const std::string& key) {
  return std::ranges::any_of(std::initializer_list<const char*>{"vision", "image", "video", "audio", "projector"},
                             [&](const char* word) { return key.find(word) != std::string::npos; });
}

void refuse_unknown(const Settings& file, const Json& settled) {
  // How transformers computes the same result, and how much of it.
  file.ignore({"attn_implementation", "use_flash_attention", "use_flash_attention_2", "use_flash_attn",
               "num_logits_to_keep", "output_router_logits"});
  // The tensors show these.
  file.ignore({"mtp_num_hidden_layers", "num_nextn_predict_layers", "mlp_only_layers", "mlp_layer_types",
               "num_dense_layers", "n_shared_experts", "shared_expert_intermediate_size", "expert_intermediate_size",
               "use_expert_bias"});
  // They are idle without `use_sliding_window` or a layer norm, and stay behind when a model is converted.
  file.ignore({"max_window_layers", "layer_norm_eps", "layer_norm_epsilon"});
  // Beside a window that it does not apply, transformers would mask nothing, but drop old keys from its cache.
  if (file.is_set("sliding_window") && !settled.contains("sliding_window") && file["use_sliding_window"] != false &&
      file["sliding_window"] < settled["max_position_embeddings"])
    file.refuse("sliding_window", "null in this architecture");
  file.refuse_unread([&](const std::string& key) {
    const bool is_as_assumed = file[key] == settled.value(key, Json()) ||
                               (key == "scoring_func" && !settled.contains(key) && file[key] == "softmax");
    return names_the_computation(key) && !is_of_other_senses(key) && !is_as_assumed;
  });
}

void read_stop_tokens(Config& config, const Settings& settings) {
  if (!settings.is_set("eos_token_id")) return;
  config.stop_tokens.clear();
  // A single number is a range of one.
  for (const Json& id : settings["eos_token_id"]) {
    if (!id.is_number_integer()) settings.refuse("eos_token_id", "a token or a list of tokens");
    config.stop_tokens.push_back(id);
  }
}

}  // namespace

Json read_model_config(Checkpoint& checkpoint, const Json& json, const std::string& origin) {
  const Settings whole(json, origin);
  const std::string architecture = whole.text("model_type");
  const std::optional<std::string> text_type = text_model_in(architecture);
  const bool is_nested = text_type && whole["text_config"].is_object();
  const Settings inner(whole["text_config"], origin);
  const Settings& file = is_nested ? inner : whole;
  const Json& family =
      family_of_folder(is_nested ? file.text("model_type", text_type) : text_type.value_or(architecture), origin);

  Json settled = family["is"];
  settled.update(family["reads"]);
  std::map<std::string, std::string> spellings;
  const Json& notes = family["notes"];
  for (const auto& entry : family["reads"].items()) {
    std::vector<std::string> words{entry.key()};
    for (auto [other, end] = synonyms.equal_range(entry.key()); other != end; ++other) words.push_back(other->second);
    const auto is_given = [&](const std::string& word) {
      return file.has(word) && std::ranges::count(notes, Json(word)) == 0;
    };
    if (const auto word = std::ranges::find_if(words, is_given); word != words.end()) {
      settled[entry.key()] = file[*word];
      spellings[entry.key()] = *word;
    }
  }
  if (whole.has("tie_word_embeddings")) settled["tie_word_embeddings"] = whole["tie_word_embeddings"];
  Settings settings(settled, origin);
  settings.spell(spellings);
  checkpoint.family = &family;
  checkpoint.quantization =
      whole.is_set("quantization_config") ? whole["quantization_config"] : file["quantization_config"];
  checkpoint.config = config_from(settings);
  checkpoint.config.architecture = architecture;
  read_stop_tokens(checkpoint.config, settings);
  if (is_nested) read_stop_tokens(checkpoint.config, whole);

  for (const Json& key : notes) file.ignore({key.get<std::string>()});
  for (const Settings* level : {&whole, &file}) {
    if (!level->flag("is_causal", true)) level->refuse("is_causal", "true");
    if (settled.value("attn_output_gate", false)) level->require_if_set("attn_output_gate", true);
    level->require_if_set("is_encoder_decoder", false);
    refuse_unknown(*level, settled);
  }
  settled["num_nextn_predict_layers"] =
      file.is_set("num_nextn_predict_layers") ? file.count("num_nextn_predict_layers", 0, max_layers) : 0;
  return settled;
}

void read_generation_config(Config& config, const Json& json, const std::string& origin) {
  const Settings settings(json, origin);
  read_stop_tokens(config, settings);
  if (settings.is_set("repetition_penalty")) config.repetition.penalty = settings.positive("repetition_penalty");
  // Each of these changes even greedy decoding. How many tokens to give, and how to draw them, is the caller's choice.
  for (const char* key : {"num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"})
    settings.require_if_set(key, 1);
  for (const char* key : {"forced_bos_token_id", "forced_eos_token_id"}) settings.require_if_set(key, nullptr);
  const std::set<std::string> unsupported{"bad_words_ids",
                                          "begin_suppress_tokens",
                                          "constraints",
                                          "dola_layers",
                                          "force_words_ids",
                                          "min_length",
                                          "min_new_tokens",
                                          "no_repeat_ngram_size",
                                          "penalty_alpha",
                                          "sequence_bias",
                                          "stop_strings",
                                          "suppress_tokens",
                                          "token_healing",
                                          "watermarking_config",
                                          "encoder_no_repeat_ngram_size",
                                          "exponential_decay_length_penalty"};
  settings.refuse_unread([&](const std::string& key) { return unsupported.contains(key); });
}

}  // namespace ferrule::llm
