#include "llm/hugging_face_config.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"

namespace ferrule::llm {
namespace {

/// For each architecture, what transformers takes where a key is absent. A null in the file is not absent.
const Json& defaults_of(const std::string& architecture, const std::string& origin) {
  static const Json table = [] {
    const Json qwen2{{"num_key_value_heads", 32},
                     {"max_position_embeddings", 32768},
                     {"sliding_window", 4096},
                     {"max_window_layers", 28}};
    Json qwen3 = qwen2;
    qwen3["head_dim"] = 128;
    const Json qwen3_5{
        {"num_attention_heads", 16},        {"num_key_value_heads", 4},     {"head_dim", 256},
        {"max_position_embeddings", 32768}, {"linear_num_key_heads", 16},   {"linear_num_value_heads", 32},
        {"linear_key_head_dim", 128},       {"linear_value_head_dim", 128}, {"linear_conv_kernel_dim", 4},
        {"partial_rotary_factor", 0.25}};
    return Json{{"llama", {{"max_position_embeddings", 2048}, {"eos_token_id", 2}}},
                {"mistral",
                 {{"num_key_value_heads", 8},
                  {"max_position_embeddings", 131072},
                  {"sliding_window", 4096},
                  {"eos_token_id", 2}}},
                {"qwen2", qwen2},
                {"qwen3", qwen3},
                {"qwen3_5", qwen3_5},
                {"qwen3_5_text", qwen3_5}};
  }();
  if (table.contains(architecture)) return table[architecture];
  std::vector<std::string> names;
  for (const auto& entry : table.items()) names.push_back(entry.key());
  fail("{}: the architecture '{}' is not supported. These are: {}", origin, architecture, fmt::join(names, ", "));
}

/// Tools leave all kinds of notes in config.json. An unknown key is taken for one, unless it names a part of the model.
bool names_the_computation(const std::string& key) {
  if (key.starts_with('_') || key.ends_with("dropout") || key.ends_with("_pdrop") || key.ends_with("_id")) return false;
  const auto mentions = [&](const char* word) { return ("_" + key + "_").find(word) != std::string::npos; };
  return std::ranges::any_of(
      std::initializer_list<const char*>{"_act_",   "_activation_", "_alibi",  "_attention_", "_attn_",    "_bias_",
                                         "_causal", "_clip_",       "_expert", "_head_",      "_heads_",   "_kv_",
                                         "_layer",  "_logit",       "_mlp_",   "_multiplier", "norm_",     "_qk",
                                         "rope_",   "_rotary_",     "_scal",   "softcap",     "_weights_", "_window_"},
      mentions);
}

void refuse_unknown(const Settings& settings) {
  // How transformers computes the same result, and how much of it.
  settings.ignore(
      {"attn_implementation", "use_flash_attention", "use_flash_attention_2", "use_flash_attn", "num_logits_to_keep"});
  // The tensors show these.
  settings.ignore({"mtp_num_hidden_layers", "num_nextn_predict_layers"});
  // They are idle without `use_sliding_window` or a layer norm, and stay behind when a model is converted.
  settings.ignore({"max_window_layers", "sliding_window", "layer_norm_eps", "layer_norm_epsilon"});
  settings.refuse_unread(names_the_computation);
}

void read_yarn(Config& config, const Settings& rope, double context) {
  const auto positive_or = [&](const char* key, double otherwise) {
    return rope.is_set(key) && rope[key] != 0 ? rope.positive(key) : otherwise;
  };
  const double factor =
      rope.is_set("factor") ? rope.positive("factor") : static_cast<double>(config.trained_context) / context;
  scale_as_yarn(config.rope, factor, context, positive_or("beta_slow", 1), positive_or("beta_fast", 32),
                rope.flag("truncate", true));
  const double mscale = positive_or("mscale", 0);
  const double mscale_all_dim = positive_or("mscale_all_dim", 0);
  if (mscale > 0 && mscale_all_dim > 0)
    config.rope.magnitude = yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim);
  if (rope.is_set("attention_factor")) config.rope.magnitude = rope.positive("attention_factor");
  config.trained_context = std::max(config.trained_context, static_cast<Int>(std::min(context * factor, 1e7)));
}

void read_rope(Config& config, const Settings& model, const std::string& origin) {
  const std::string key = model["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  if (model.is_set(key) && !model[key].is_object()) model.refuse(key, "an object");
  model.ignore({"rope_parameters", "rope_theta", "partial_rotary_factor"});
  const Json merged = [&] {
    // The top level gives defaults for two of RoPE's settings, and overrides a third.
    Json all = model.is_set(key) ? model[key] : Json::object();
    if (!all.contains("rope_theta")) all["rope_theta"] = model.positive("rope_theta", 10000);
    if (model.is_set("partial_rotary_factor")) all.emplace("partial_rotary_factor", model["partial_rotary_factor"]);
    if (model.is_set("original_max_position_embeddings"))
      all["original_max_position_embeddings"] = model["original_max_position_embeddings"];
    return all;
  }();
  const Settings rope(merged, origin + ", in the settings of RoPE");

  // transformers rotates a part of each head only in Qwen3.5.
  if (!config.gates_attention) rope.require_if_set("partial_rotary_factor", 1);
  const double share = rope.positive("partial_rotary_factor", 1);
  if (share > 1) rope.refuse("partial_rotary_factor", "at most 1");
  config.rope = {rope.positive("rope_theta"), static_cast<Int>(static_cast<double>(config.head_width) * share)};

  const std::string scaling = rope.text("rope_type", rope.text("type", "default"));
  const auto context = [&] {
    return rope.positive("original_max_position_embeddings", static_cast<double>(config.trained_context));
  };
  if (scaling == "linear") {
    scale_linearly(config.rope, rope.positive("factor"));
  } else if (scaling == "llama3") {
    scale_as_llama3(config.rope, rope.positive("factor"), context(), rope.positive("low_freq_factor"),
                    rope.positive("high_freq_factor"));
  } else if (scaling == "yarn") {
    read_yarn(config, rope, context());
  } else if (scaling != "default" && scaling != "dynamic") {
    // Dynamic scaling changes nothing within the trained context.
    fail("{}: the RoPE scaling '{}' is not supported. These are: linear, llama3, yarn, dynamic", origin, scaling);
  }
  // The first three belong to other kinds of scaling. Text has one position on all of M-RoPE's axes.
  rope.ignore({"factor", "original_max_position_embeddings", "finetuned", "mrope_section", "mrope_interleaved"});
  rope.refuse_unread();
}

/// 0 if no layer slides.
Int window_of(const Config& config, const Settings& settings) {
  const bool is_qwen = config.architecture == "qwen2" || config.architecture == "qwen3";
  if (is_qwen && !settings.flag("use_sliding_window", false)) return 0;
  if (!settings.is_set("sliding_window")) return 0;
  const Int window = settings.count("sliding_window");
  if (is_qwen || config.architecture == "mistral") return window;
  // transformers would mask nothing, but drop old keys from its cache.
  if (window < config.trained_context) settings.refuse("sliding_window", "null in this architecture");
  return 0;
}

void read_layers(Config& config, const Settings& settings) {
  const Int window = window_of(config, settings);
  const Int first_sliding = window > 0 && config.architecture != "mistral" ? settings.count("max_window_layers", 0) : 0;
  const Int interval = config.gates_attention ? settings.count("full_attention_interval", 4) : 1;
  const Json& types = settings["layer_types"];
  config.layers.resize(settings.count("num_hidden_layers", 32, max_layers));
  if (!types.is_null() && (!types.is_array() || types.size() != config.layers.size()))
    settings.refuse("layer_types", "a list with an entry for each layer");
  for (Int i = 0; i < std::ssize(config.layers); ++i) {
    if (types.is_null()) {
      config.layers[i] = {.is_recurrent = (i + 1) % interval != 0, .window = i >= first_sliding ? window : 0};
    } else if (types[i] == "linear_attention" && config.gates_attention) {
      config.layers[i].is_recurrent = true;
    } else if (types[i] == "sliding_attention" && window > 0) {
      config.layers[i].window = window;
    } else if (types[i] != "full_attention") {
      settings.refuse("layer_types", fmt::format("without {:.60} in this model", types[i].dump()));
    }
  }
  if (!config.gates_attention) return;
  config.delta_net = {.key_heads = settings.count("linear_num_key_heads"),
                      .value_heads = settings.count("linear_num_value_heads"),
                      .key_width = settings.count("linear_key_head_dim", std::nullopt, max_head_width),
                      .value_width = settings.count("linear_value_head_dim", std::nullopt, max_head_width),
                      .kernel = settings.count("linear_conv_kernel_dim", std::nullopt, 64),
                      .has_log_rates = true};
  settings.require_if_set("attn_output_gate", true);
}

std::set<std::string> biased_layers(const std::string& architecture, const Settings& settings) {
  const bool in_attention = settings.flag("attention_bias", false);
  const bool in_mlp = settings.flag("mlp_bias", false);
  if (architecture == "qwen2") return {"attn_q", "attn_k", "attn_v"};
  std::set<std::string> biased{"ssm_dt"};
  if (in_attention && architecture != "mistral") biased.insert({"attn_q", "attn_k", "attn_v", "attn_output"});
  if (in_mlp && architecture == "llama") biased.insert({"ffn_gate", "ffn_up", "ffn_down"});
  return biased;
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

FolderConfig read_model_config(const Json& json, const std::string& origin) {
  const Settings whole(json, origin);
  Config config{.architecture = whole.text("model_type")};
  const bool is_nested = config.architecture == "qwen3_5" && whole["text_config"].is_object();
  Json text_json = defaults_of(config.architecture, origin);
  text_json.update(is_nested ? whole["text_config"] : json);
  const Settings settings(text_json, origin);

  if (whole.is_set("quantization_config") || settings.is_set("quantization_config"))
    fail("{}: quantized safetensors are not supported. Use a GGUF file", origin);
  if (const std::string name = settings.text("hidden_act", "silu"); name != "silu" && name != "swish")
    settings.refuse("hidden_act", "silu");
  for (const Settings* level : {&whole, &settings}) {
    if (!level->flag("is_causal", true)) level->refuse("is_causal", "true");
    level->require_if_set("is_encoder_decoder", false);
  }
  config.gates_attention = config.centers_gains = config.architecture.starts_with("qwen3_5");
  config.normalizes_heads = config.architecture.starts_with("qwen3");
  config.width = settings.count("hidden_size", 4096);
  config.heads = settings.count("num_attention_heads", 32);
  config.kv_heads = settings.is_set("num_key_value_heads") ? settings.count("num_key_value_heads") : config.heads;
  config.head_width = settings.is_set("head_dim") ? settings.count("head_dim", std::nullopt, max_head_width)
                                                  : std::min(config.width / config.heads, max_head_width);
  config.trained_context = settings.count("max_position_embeddings");
  config.epsilon = settings.positive("rms_norm_eps", 1e-6);
  read_layers(config, settings);
  read_rope(config, settings, origin);
  read_stop_tokens(config, settings);
  if (is_nested) read_stop_tokens(config, whole);

  const FolderConfig folder{config, whole.flag("tie_word_embeddings", settings.flag("tie_word_embeddings", false)),
                            biased_layers(config.architecture, settings)};
  refuse_unknown(settings);
  if (is_nested) refuse_unknown(whole);
  return folder;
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
