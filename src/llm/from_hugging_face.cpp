#include <algorithm>
#include <array>
#include <set>

#include "base/check.hpp"
#include "base/memory.hpp"
#include "import/safetensors.hpp"
#include "llm/checkpoint.hpp"

namespace ferrule::llm {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 6> architectures{"llama", "mistral", "qwen2",
                                                        "qwen3", "qwen3_5", "qwen3_5_text"};
constexpr int max_nesting = 32;

/// Replaced in this order, wherever they are in a name. HEAD stands for the number of the prediction head's layer.
constexpr std::array<std::pair<std::string_view, std::string_view>, 30> renamings{{
    {"model.language_model.", ""},
    {"model.", ""},
    {"mtp.layers.0.", "blk.HEAD."},
    {"mtp.fc", "blk.HEAD.nextn.eh_proj"},
    {"mtp.pre_fc_norm_embedding", "blk.HEAD.nextn.enorm"},
    {"mtp.pre_fc_norm_hidden", "blk.HEAD.nextn.hnorm"},
    {"mtp.norm", "blk.HEAD.nextn.shared_head_norm"},
    {"layers.", "blk."},
    {"embed_tokens", "token_embd"},
    {"lm_head", "output"},
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.conv1d", "ssm_conv1d"},
    {"linear_attn.dt_bias", "ssm_dt.bias"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
}};

std::string gguf_name(std::string name, std::size_t layers) {
  const auto replace = [&](std::string_view from, std::string_view to) {
    if (const std::size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
  };
  for (const auto& [from, to] : renamings) replace(from, to);
  replace("HEAD", std::to_string(layers));
  return name == "norm.weight" ? "output_norm.weight" : name;
}

Json json_in(const fs::path& path) {
  const auto limit_depth = [&](int depth, Json::parse_event_t, const Json&) {
    if (depth > max_nesting) fail("{} nests more than {} deep", path.string(), max_nesting);
    return true;
  };
  try {
    return Json::parse(map_file(path).text(), limit_depth);
  } catch (const Json::exception& error) {
    fail("{} is not JSON: {}", path.string(), error.what());
  }
}

Json json_if_there(const fs::path& path) { return fs::exists(path) ? json_in(path) : Json::object(); }

void read_rope(Config& config, const Settings& model, const std::string& origin) {
  const Settings settings(model[model["rope_scaling"].is_object() ? "rope_scaling" : "rope_parameters"],
                          origin + ", in the settings of RoPE");
  const double share = settings.positive("partial_rotary_factor",
                                         model.positive("partial_rotary_factor", config.gates_attention ? 0.25 : 1));
  nn::RopeOptions& rope = config.rope;
  rope = {settings.positive("rope_theta", model.positive("rope_theta", 10000)),
          static_cast<Int>(static_cast<double>(config.head_width) * std::min(share, 1.0))};
  const std::string scaling = settings.text("rope_type", settings.text("type", "default"));
  const double context =
      settings.positive("original_max_position_embeddings", static_cast<double>(config.trained_context));
  if (scaling == "linear") {
    scale_linearly(rope, settings.positive("factor"));
  } else if (scaling == "llama3") {
    scale_as_llama3(rope, settings.positive("factor"), context, settings.positive("low_freq_factor"),
                    settings.positive("high_freq_factor"));
  } else if (scaling == "yarn" && settings["mscale"].is_null()) {
    const double factor = settings.positive("factor", static_cast<double>(config.trained_context) / context);
    scale_as_yarn(rope, factor, context, settings.positive("beta_slow", 1), settings.positive("beta_fast", 32),
                  settings["truncate"] != false);
    rope.magnitude = settings.positive("attention_factor", rope.magnitude);
    config.trained_context = std::max(config.trained_context, static_cast<Int>(std::min(context * factor, 1e7)));
  } else if (scaling != "default" && scaling != "dynamic") {
    // Dynamic scaling changes nothing within the trained context.
    fail("{}: the RoPE scaling '{}' is not supported with these settings. These are: linear, llama3, yarn, dynamic",
         origin, scaling);
  }
}

void read_layers(Config& config, const Settings& settings) {
  const bool slides = config.architecture == "mistral" || settings["use_sliding_window"] == true;
  const Int window = slides ? settings.count("sliding_window", 0) : 0;
  const Int first_sliding = config.architecture == "mistral" ? 0 : settings.count("max_window_layers", 0);
  const Json& types = settings["layer_types"];
  config.layers.resize(settings.count("num_hidden_layers", std::nullopt, max_layers));
  if (!types.is_null() && (!types.is_array() || types.size() != config.layers.size()))
    settings.refuse("layer_types", "a list with an entry for each layer");
  for (Int i = 0; i < std::ssize(config.layers); ++i) {
    const bool is_linear = config.gates_attention && (i + 1) % settings.count("full_attention_interval", 4) != 0;
    config.layers[i] = types.is_null()
                           ? LayerConfig{is_linear, i >= first_sliding ? window : 0}
                           : LayerConfig{types[i] == "linear_attention", types[i] == "sliding_attention" ? window : 0};
  }
  if (std::ranges::none_of(config.layers, &LayerConfig::is_recurrent)) return;
  config.delta_net = {.key_heads = settings.count("linear_num_key_heads"),
                      .value_heads = settings.count("linear_num_value_heads"),
                      .key_width = settings.count("linear_key_head_dim", std::nullopt, max_head_width),
                      .value_width = settings.count("linear_value_head_dim", std::nullopt, max_head_width),
                      .kernel = settings.count("linear_conv_kernel_dim", std::nullopt, 64),
                      .has_log_rates = true};
}

void read_tensors(Checkpoint& checkpoint, const fs::path& folder) {
  std::set<std::string> files;
  const Json index = json_if_there(folder / "model.safetensors.index.json");
  for (const Json& name : Settings(index, "")["weight_map"]) {
    if (!name.is_string() || fs::path(name.get<std::string>()).has_parent_path())
      fail("{}: model.safetensors.index.json names something other than a file beside it", folder.string());
    files.insert(name.get<std::string>());
  }
  if (files.empty()) files = {"model.safetensors"};
  for (const std::string& file : files) {
    for (const auto& [name, tensor] : safetensors::read(folder / file).tensors) {
      if (name.ends_with("inv_freq")) continue;  // Old files hold this table, which follows from the settings.
      checkpoint.tensors[gguf_name(name, checkpoint.config.layers.size())] = {tensor.shape(), std::nullopt, tensor};
    }
  }
}

Json tokenizer_in(const fs::path& folder) {
  Json tokenizer = Json::object();
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}) {
    if (fs::exists(folder / name)) tokenizer[name] = map_file(folder / name).text();
  }
  return tokenizer;
}

}  // namespace

Checkpoint read_hugging_face(const fs::path& folder) {
  const std::string origin = (folder / "config.json").string();
  const Json json = json_in(origin);
  const Settings whole(json, origin);
  const Settings settings(whole["text_config"].is_object() ? whole["text_config"] : json, origin);
  Checkpoint checkpoint;
  Config& config = checkpoint.config;
  config.architecture = whole.text("model_type");
  if (std::ranges::count(architectures, config.architecture) == 0) {
    fail("{}: the architecture '{}' is not supported. These are: {}", origin, config.architecture,
         fmt::join(architectures, ", "));
  }
  if (!whole["quantization_config"].is_null())
    fail("{}: quantized safetensors are not supported. Use a GGUF file", origin);
  if (settings.text("hidden_act", "silu") != "silu") settings.refuse("hidden_act", "silu");
  config.gates_attention = config.centers_gains = config.architecture.starts_with("qwen3_5");
  config.width = settings.count("hidden_size");
  config.heads = settings.count("num_attention_heads");
  config.kv_heads = settings.count("num_key_value_heads", config.heads);
  config.head_width = settings.count("head_dim", std::min(config.width / config.heads, max_head_width), max_head_width);
  config.trained_context = settings.count("max_position_embeddings");
  config.epsilon = settings.positive("rms_norm_eps", 1e-6);
  read_rope(config, settings, origin);
  read_layers(config, settings);
  read_tensors(checkpoint, folder);
  const bool is_tied = (whole["tie_word_embeddings"].is_null() ? settings : whole)["tie_word_embeddings"] == true;
  if (!is_tied && !checkpoint.tensors.contains("output.weight"))
    fail("{} lacks the tensor 'lm_head.weight', and its embeddings are not tied", folder.string());
  config.has_prediction_head =
      checkpoint.tensors.contains(fmt::format("blk.{}.nextn.eh_proj.weight", config.layers.size()));

  const Json generation = json_if_there(folder / "generation_config.json");
  for (const Json* ids : {&Settings(generation, "")["eos_token_id"], &settings["eos_token_id"]}) {
    for (const Json& id : *ids) {
      if (id.is_number_integer() && std::ranges::count(config.stop_tokens, id.get<Int>()) == 0)
        config.stop_tokens.push_back(id);
    }
  }
  checkpoint.tokenizer = tokenizer_in(folder);
  return checkpoint;
}

}  // namespace ferrule::llm
