// The keys are put in transformers' words, so that one reader serves both kinds of file.
#include "llm/gguf_settings.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace ferrule::llm {
namespace {

using Words = std::vector<std::pair<const char*, const char*>>;

const Words of_every_family{{"hidden_size", "embedding_length"},
                            {"num_attention_heads", "attention.head_count"},
                            {"num_key_value_heads", "attention.head_count_kv"},
                            {"head_dim", "attention.key_length"},
                            {"max_position_embeddings", "context_length"},
                            {"rotary_dim", "rope.dimension_count"},
                            {"sliding_window", "attention.sliding_window"},
                            {"num_experts", "expert_count"},
                            {"num_experts_per_tok", "expert_used_count"},
                            {"n_group", "expert_group_count"},
                            {"topk_group", "expert_group_used_count"},
                            {"routed_scaling_factor", "expert_weights_scale"},
                            {"norm_topk_prob", "expert_weights_norm"}};

/// Only for the families that read the first word.
const Words of_some_families{{"attn_logit_softcapping", "attn_logit_softcapping"},
                             {"final_logit_softcapping", "final_logit_softcapping"},
                             {"attention_multiplier", "attention.scale"},
                             {"embedding_multiplier", "embedding_scale"},
                             {"residual_multiplier", "residual_scale"},
                             {"logits_scaling", "logit_scale"},
                             {"no_rope_layers", "attention.rope_pattern"},
                             {"num_kv_shared_layers", "attention.shared_kv_layers"},
                             {"hidden_size_per_layer_input", "embedding_length_per_layer_input"},
                             {"conv_L_cache", "shortconv.l_cache"},
                             {"full_attention_interval", "full_attention_interval"},
                             {"linear_num_key_heads", "ssm.group_count"},
                             {"linear_num_value_heads", "ssm.time_step_rank"},
                             {"linear_key_head_dim", "ssm.state_size"},
                             {"linear_conv_kernel_dim", "ssm.conv_kernel"},
                             {"kv_lora_rank", "attention.kv_lora_rank"},
                             {"qk_rope_head_dim", "rope.dimension_count"}};

const Words of_yarn{{"original_max_position_embeddings", "rope.scaling.original_context_length"},
                    {"beta_fast", "rope.scaling.yarn_beta_fast"},
                    {"beta_slow", "rope.scaling.yarn_beta_slow"},
                    {"truncate", "rope.scaling.yarn_truncate"}};

class Translator {
 public:
  Translator(Checkpoint& checkpoint, const Settings& file, std::string prefix)
      : checkpoint_(checkpoint), family_(*checkpoint.family), file_(file), prefix_(std::move(prefix)) {}

  Settings translated(Int layers, const std::string& origin) {
    all_ = family_["is"];
    all_.emplace("hidden_act", family_["reads"].value("hidden_act", "silu"));
    all_.update(family_["in_gguf"]);
    all_["num_hidden_layers"] = layers;
    for (const auto& [word, key] : of_every_family) copy(all_, word, key);
    for (const auto& [word, key] : of_some_families) {
      if (reads(word)) copy(all_, word, key);
    }
    copy(all_, "rms_norm_eps",
         all_.contains("uses_layer_norm") ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon");
    translate_layers(layers);
    translate_heads(layers);
    translate_routing();
    translate_rope();
    Settings settings(all_, origin);
    settings.spell(spellings_);
    return settings;
  }

  /// Takes a tensor that holds settings out of the checkpoint. Null if there is none.
  Json take_numbers(const std::string& name) {
    const auto found = checkpoint_.tensors.extract(name);
    if (found.empty()) return {};
    const Stored& stored = found.mapped();
    if (stored.format || stored.shape.size() != 1 || stored.shape[0] > max_head_width)
      fail("the tensor '{}' is {}, and must be a few floats", name, stored.shape);
    Json numbers = Json::array();
    for (Int i = 0; i < stored.shape[0]; ++i) numbers.push_back(element(stored.data, i).real);
    return numbers;
  }

 private:
  bool reads(const char* word) const { return family_["reads"].contains(word); }
  bool has_tensor(std::string_view end) const {
    return std::ranges::any_of(checkpoint_.tensors, [&](const auto& entry) { return entry.first.ends_with(end); });
  }
  void copy(Json& to, const char* word, const char* key) {
    spellings_[word] = prefix_ + key;
    if (file_.has(key)) to[word] = file_[key];
  }

  /// Makes `layer_types` of a list that says which layers are of one type.
  void list_types(const char* key, const char* type, const std::function<bool(const Json&)>& is_of_type) {
    if (!file_[key].is_array()) return;
    spellings_["layer_types"] = prefix_ + key;
    for (const Json& entry : file_[key]) all_["layer_types"].push_back(is_of_type(entry) ? type : "full_attention");
  }

  void translate_layers(Int layers) {
    const auto is_true = [](const Json& entry) { return entry == true || entry == 1; };
    if (reads("conv_L_cache"))
      list_types("attention.head_count_kv", "conv", [](const Json& heads) { return heads == 0; });
    if (reads("full_attention_interval")) list_types("attention.recurrent_layers", "linear_attention", is_true);
    list_types("attention.sliding_window_pattern", "sliding_attention", is_true);
    if (file_["attention.sliding_window_pattern"].is_number())
      copy(all_, "sliding_window_pattern", "attention.sliding_window_pattern");
    // Qwen's converter may leave a window that the model does not use.
    if (family_["reads"].value("use_sliding_window", true) == false || all_.value("slides", "") == "later")
      all_.erase("sliding_window");
    if (reads("use_qk_norm")) all_["use_qk_norm"] = has_tensor("attn_q_norm.weight");
    // The files do not record that the largest Gemmas scale their scores otherwise.
    if (all_.value("layers_that_scale_by_width", 0) == layers)
      all_["query_pre_attn_scalar"] = file_.count("embedding_length") / file_.count("attention.head_count");
  }

  void translate_heads(Int layers) {
    if (reads("linear_value_head_dim"))
      all_["linear_value_head_dim"] = file_.count("ssm.inner_size") / file_.count("ssm.time_step_rank");
    if (reads("global_head_dim")) {
      copy(all_, "global_head_dim", "attention.key_length");
      copy(all_, "head_dim", "attention.key_length_swa");
      for (const auto& [turning, all] : {std::pair("rope.dimension_count", "attention.key_length"),
                                         {"rope.dimension_count_swa", "attention.key_length_swa"}})
        file_.require_if_set(turning, file_[all]);
      all_.erase("rotary_dim");
      bool lacks_values = false;
      for (Int i = 0; i < layers; ++i) {
        const auto has = [&](const char* name) {
          return checkpoint_.tensors.contains(fmt::format("blk.{}.{}.weight", i, name));
        };
        lacks_values |= has("attn_k") && !has("attn_v");
      }
      all_["attention_k_eq_v"] = lacks_values;
    }
    if (!reads("kv_lora_rank")) return;
    // Newer files give the sizes of the cache under the usual keys.
    const std::string suffix = file_.is_set("attention.key_length_mla") ? "_mla" : "";
    all_["qk_nope_head_dim"] = file_.count("attention.key_length" + suffix) - file_.count("rope.dimension_count");
    all_["v_head_dim"] = file_.count("attention.value_length" + suffix);
    all_["latent_norm_eps"] = all_["rms_norm_eps"];
  }

  void translate_routing() {
    constexpr int softmax = 1;
    constexpr int sigmoid = 2;
    // Some converters leave the function out. Only scores that are sigmoids have a bias.
    const Int function = file_.count("expert_gating_func", 0, sigmoid);
    if (function != 0 || has_tensor("exp_probs_b.bias"))
      all_["scoring_func"] = function == softmax ? "softmax" : "sigmoid";
    if (all_.value("scoring_func", "softmax") == "softmax") all_["topk_method"] = "group_limited_greedy";
  }

  void translate_rope() {
    Json rope{{"rope_theta", file_.positive("rope.freq_base", 10000)}};
    const std::string scaling = file_.text("rope.scaling.type", "linear");
    const char* factor_key = file_.is_set("rope.scaling.factor") ? "rope.scaling.factor" : "rope.scale_linear";
    rope["factor"] = file_[factor_key] == 0 || scaling == "none" ? 1 : file_.positive(factor_key, 1);
    rope["rope_type"] = scaling == "none" ? "linear" : scaling;
    spellings_["rope_type"] = prefix_ + "rope.scaling.type";
    if (const Json divisors = take_numbers("rope_factors_long.weight"); !divisors.is_null()) {
      rope.update({{"rope_type", "longrope"},
                   {"long_factor", divisors},
                   {"short_factor", take_numbers("rope_factors_short.weight")},
                   {"attention_factor", 1}});
    }
    if (scaling == "yarn" && all_.contains("truncate")) rope["truncate"] = all_["truncate"];
    for (const auto& [word, key] : of_yarn) {
      if (file_[key] != 0 && (scaling == "yarn" || word == of_yarn.front().first)) copy(rope, word, key);
    }
    if (file_.is_set("rope.scaling.yarn_log_multiplier") && file_["rope.scaling.yarn_log_multiplier"] != 0) {
      // DeepSeek's converter stores a tenth.
      const double strength = file_.positive("rope.scaling.yarn_log_multiplier") * (reads("kv_lora_rank") ? 10 : 1);
      rope.update({{"mscale", reads("kv_lora_rank") ? strength : 1}, {"mscale_all_dim", strength}});
    }
    if (all_.contains("grows_queries")) copy(rope, "llama_4_scaling_beta", "attention.temperature_scale");

    Json local = rope;
    if (all_.contains("rope_local_base_freq")) local = {{"rope_theta", all_["rope_local_base_freq"]}};
    if (all_.value("windows_are_not_stretched", false)) local = {{"rope_theta", rope["rope_theta"]}};
    copy(local, "rope_theta", "rope.freq_base_swa");
    all_["rope_local_base_freq"] = local["rope_theta"];
    all_["rope_parameters"] = {{"full_attention", rope}, {"sliding_attention", local}};
    all_.erase("yarn_is_longrope");
  }

  Checkpoint& checkpoint_;
  const Json& family_;
  const Settings& file_;
  const std::string prefix_;
  Json all_;
  std::map<std::string, std::string> spellings_;
};

/// Interleaved M-RoPE deals the pairs of a head to three axes in turn, and text has the same position on each. Pairs
/// that the sections leave over are not rotated at all.
void check_rope_sections(const Rope& rope, const Settings& settings) {
  const std::string key = "rope.dimension_sections";
  if (!settings.is_set(key)) return;
  const Json& sections = settings[key];
  const auto is_count = [](const Json& size) {
    return size.is_number_integer() && size >= 0 && size <= max_head_width;
  };
  if (sections.size() != 4 || !std::all_of(sections.begin(), sections.end(), is_count))
    settings.refuse(key, "four counts");
  const Ints sizes = sections.get<Ints>();
  const Int period = std::max<Int>(sizes[0] + sizes[1] + sizes[2] + sizes[3], 1);
  for (Int pair = 0; pair < std::min(std::ssize(rope.frequencies), period); ++pair) {
    if (pair / 3 >= sizes[pair % 3]) settings.refuse(key, "such that its first three sections cover every pair");
  }
}

}  // namespace

void read_gguf_settings(Checkpoint& checkpoint, const Settings& file, const std::string& architecture,
                        const std::string& origin) {
  file.require_if_set("attention.causal", true);
  const Int blocks = file.count("block_count", std::nullopt, max_layers);
  const Int extra_blocks = file.count("nextn_predict_layers", 0, blocks - 1);
  Translator translator(checkpoint, file, architecture + ".");
  Config& config = checkpoint.config = config_from(translator.translated(blocks - extra_blocks, origin));
  config.architecture = architecture;
  find_prediction_head(checkpoint, extra_blocks);

  const Json divisors = translator.take_numbers("rope_freqs.weight");
  const bool has_local_rope = checkpoint.family->at("reads").contains("rope_local_base_freq");
  for (LayerConfig& layer : config.layers) {
    if (!layer.rope) continue;
    Rope& rope = *layer.rope;
    rope.magnitude *= file.positive("rope.scaling.attn_factor", 1);
    if (config.attention.is_gated) check_rope_sections(rope, file);
    if (divisors.is_null() || (has_local_rope && layer.window > 0)) continue;
    if (divisors.size() != rope.frequencies.size())
      fail("the tensor 'rope_freqs.weight' has {} floats, and must have {}", divisors.size(), rope.frequencies.size());
    for (std::size_t pair = 0; pair < divisors.size(); ++pair) {
      const double divisor = divisors[pair].get<double>();
      if (!(divisor > 0)) fail("the tensor 'rope_freqs.weight' holds {}, and its floats must be above 0", divisor);
      rope.frequencies[pair] /= divisor;
    }
  }
  // The tensors show these.
  file.ignore({"vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length",
               "expert_shared_count", "leading_dense_block_count", "attention.q_lora_rank", "attention.value_length",
               "attention.value_length_swa"});
  // These are for embeddings, for another kind of norm or scaling, and for the record.
  file.ignore({"pooling_type", "attention.layer_norm_epsilon", "rope.scale_linear", "rope.scaling.finetuned"});
  file.refuse_unread();
}

}  // namespace ferrule::llm
