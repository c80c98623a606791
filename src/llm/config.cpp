#include "llm/config.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"

namespace ferrule::llm {
namespace {

constexpr Int max_experts = 4096;
constexpr Int max_taps = 64;

/// A list with an entry for each layer, or null.
const Json& for_each_layer(const Settings& settings, const std::string& key, std::size_t layers) {
  const Json& list = settings[key];
  if (!list.is_null() && (!list.is_array() || list.size() < layers))
    settings.refuse(key, "a list with an entry for each layer");
  return list;
}

double positive_if_set(const Settings& settings, const std::string& key, double otherwise) {
  return settings.is_set(key) && settings[key] != 0 ? settings.positive(key) : otherwise;
}

class LayerReader {
 public:
  explicit LayerReader(const Settings& settings, const Config& config)
      : settings_(settings),
        config_(config),
        count_(settings.count("num_hidden_layers", std::nullopt, max_layers)),
        window_(read_window()) {}

  std::vector<LayerConfig> read() const {
    std::vector<LayerConfig> layers;
    const Int first_sharing = count_ - settings_.count("num_kv_shared_layers", 0, count_ - 1);
    for (Int i = 0; i < count_; ++i) {
      LayerConfig& layer = layers.emplace_back(layer_at(i));
      if (i < first_sharing) continue;
      for (std::size_t earlier = 0; earlier < static_cast<std::size_t>(first_sharing); ++earlier) {
        if (layers[earlier].window == layer.window) layer.shares_with = earlier;
      }
      if (!layer.shares_with)
        settings_.refuse("num_kv_shared_layers", "such that a layer of each kind comes before them");
    }
    return layers;
  }

 private:
  /// 0 if no layer slides.
  Int read_window() const {
    const bool is_on = settings_.flag("use_sliding_window", true) && settings_.is_set("sliding_window");
    return is_on && settings_["sliding_window"] != 0 ? settings_.count("sliding_window") : 0;
  }

  bool skips_rope(Int i) const {
    const Json& listed = for_each_layer(settings_, "no_rope_layers", count_);
    if (!listed.is_null()) return listed[i] == 0 || listed[i] == false;
    return settings_.is_set("no_rope_layer_interval") && (i + 1) % settings_.count("no_rope_layer_interval") == 0;
  }

  bool slides_by_default(Int i) const {
    enum Rule : std::uint8_t { always, later, patterned, early_patterned, shifted, without_rope };
    const auto period = [&] { return settings_.count("sliding_window_pattern"); };
    switch (settings_.choice<Rule>("slides", {{"always", always},
                                              {"later", later},
                                              {"patterned", patterned},
                                              {"early_patterned", early_patterned},
                                              {"shifted", shifted},
                                              {"without_rope", without_rope}})) {
      case always: return true;
      case later: return i >= settings_.count("max_window_layers", 0);
      case patterned: return (i + 1) % period() != 0;
      case early_patterned: return (i + 1) % period() != 0 && i < settings_.count("max_window_layers", 0);
      case shifted: return i % period() != 0;
      case without_rope: return skips_rope(i);
    }
    return false;
  }

  /// As `layer_types` has it.
  std::string type_of(Int i) const {
    if (i + 1 == count_ && settings_.flag("ends_with_full_attention", false)) return "full_attention";
    const Json& listed = for_each_layer(settings_, "layer_types", count_);
    if (!listed.is_null()) return listed[i].is_string() ? listed[i].get<std::string>() : listed[i].dump();
    if (settings_.is_set("full_attention_interval") && (i + 1) % settings_.count("full_attention_interval") != 0)
      return "linear_attention";
    if (settings_.is_set("full_attn_idxs") && std::ranges::count(settings_["full_attn_idxs"], Json(i)) == 0)
      return "conv";
    return window_ > 0 && slides_by_default(i) ? "sliding_attention" : "full_attention";
  }

  LayerConfig layer_at(Int i) const {
    const std::string type = type_of(i);
    if (type == "linear_attention" && config_.attention.is_gated) return {Mixer::delta_net};
    if (type == "conv" && settings_.is_set("conv_L_cache")) return {Mixer::convolution};
    const bool slides = type == "sliding_attention" && window_ > 0;
    if (!slides && type != "full_attention")
      settings_.refuse("layer_types", fmt::format("without {:.60} in this model", type));

    const Json sizes = own_sizes(i, slides);
    const Settings own = settings_.part(sizes, fmt::format("layer {}", i));
    const Int heads = config_.attention.heads;
    LayerConfig layer{.window = slides ? window_ : 0,
                      .kv_heads = own.is_set("num_key_value_heads") ? own.count("num_key_value_heads") : heads,
                      .head_width = own.is_set("head_dim") ? own.count("head_dim", std::nullopt, max_head_width)
                                                           : std::clamp<Int>(config_.width / heads, 1, max_head_width),
                      .lacks_values = !slides && settings_.flag("attention_k_eq_v", false)};
    own.refuse_unread();
    if (heads % layer.kv_heads != 0) fail("its {} heads are not a multiple of its {} key heads", heads, layer.kv_heads);
    const auto& latent = config_.attention.latent;
    const bool is_unplaced = !slides && window_ > 0 && settings_.flag("rotates_only_windows", false);
    if (!config_.learns_positions && !skips_rope(i) && !is_unplaced)
      layer.rope = read_rope(settings_, type, latent ? latent->rotated_width : layer.head_width);
    return layer;
  }

  /// Those that a layer may have for itself.
  Json own_sizes(Int i, bool slides) const {
    const Json& heads = settings_["num_key_value_heads"];
    Json sizes{{"head_dim", settings_["head_dim"]},
               {"num_key_value_heads",
                heads.is_array() ? for_each_layer(settings_, "num_key_value_heads", count_)[i] : heads}};
    if (settings_["per_layer_config"].is_object()) {
      for (const auto& [number, changes] : settings_["per_layer_config"].items()) {
        if (!changes.is_object()) settings_.refuse("per_layer_config", "an object of objects");
        if (std::strtol(number.c_str(), nullptr, 10) == i) sizes.update(changes);
      }
    } else if (!slides && settings_.is_set("global_head_dim")) {
      sizes["head_dim"] = settings_["global_head_dim"];
      if (settings_.is_set("num_global_key_value_heads") && settings_.flag("attention_k_eq_v", false))
        sizes["num_key_value_heads"] = settings_["num_global_key_value_heads"];
    }
    return sizes;
  }

  const Settings& settings_;
  const Config& config_;
  const Int count_;
  const Int window_;
};

AttentionConfig read_attention(const Settings& settings) {
  AttentionConfig attention{
      .heads = settings.count("num_attention_heads"),
      .soft_cap = positive_if_set(settings, "attn_logit_softcapping", 0),
      .clip = positive_if_set(settings, "clip_qkv", 0),
      .norms = settings.choice<HeadNorms>(
          "head_norms", {{"none", HeadNorms::none}, {"each", HeadNorms::each}, {"all", HeadNorms::all}}),
      .normalizes_values = settings.flag("normalizes_values", false),
      .is_gated = settings.flag("attn_output_gate", false),
      .has_sinks = settings.flag("has_sinks", false)};
  if (!settings.flag("use_qk_norm", true)) attention.norms = HeadNorms::none;
  if (settings.is_set("query_pre_attn_scalar"))
    attention.scale = 1 / std::sqrt(settings.positive("query_pre_attn_scalar"));
  if (settings.is_set("attention_multiplier")) attention.scale = settings.positive("attention_multiplier");
  if (!settings.flag("scale_attn_weights", true)) attention.scale = 1;
  if (settings.is_set("kv_lora_rank")) {
    const auto width = [&](const char* key) { return settings.count(key, std::nullopt, max_head_width); };
    attention.latent = {width("kv_lora_rank"), width("qk_nope_head_dim"), width("qk_rope_head_dim"),
                        width("v_head_dim"), settings.positive("latent_norm_eps")};
  }
  return attention;
}

ExpertConfig read_experts(const Settings& settings) {
  const bool is_on = settings.flag("enable_moe_block", true) && settings.is_set("num_experts");
  ExpertConfig experts{.count = is_on ? settings.count("num_experts", 0, max_experts) : 0};
  if (experts.count == 0) return experts;
  experts.uses_sigmoid = settings.choice<bool>("scoring_func", {{"softmax", false}, {"sigmoid", true}});
  experts.normalizes = settings.flag("norm_topk_prob", true);
  experts.scale = positive_if_set(settings, "routed_scaling_factor", 1);
  experts.are_beside_dense = settings.flag("experts_beside_dense", false);
  experts.alternate_rows = settings.flag("experts_alternate_rows", false);
  experts.group_leaders =
      settings.choice<Int>("topk_method", {{"noaux_tc", 2}, {"group_limited_greedy", 1}, {"greedy", 0}});
  if (experts.group_leaders > 0 && settings.is_set("n_group") && settings.count("n_group", 0) > 1) {
    experts.groups = settings.count("n_group");
    if (experts.count % experts.groups != 0 || experts.count / experts.groups < experts.group_leaders)
      settings.refuse("n_group", "such that the experts make equal groups of several");
    experts.chosen_groups = settings.count("topk_group", std::nullopt, experts.groups);
  }
  experts.chosen =
      settings.count("num_experts_per_tok", std::nullopt, experts.count / experts.groups * experts.chosen_groups);
  return experts;
}

DeltaNetConfig read_delta_net(const Settings& settings) {
  const DeltaNetConfig net{.key_heads = settings.count("linear_num_key_heads"),
                           .value_heads = settings.count("linear_num_value_heads"),
                           .key_width = settings.count("linear_key_head_dim", std::nullopt, max_head_width),
                           .value_width = settings.count("linear_value_head_dim", std::nullopt, max_head_width),
                           .tiles_heads = settings.flag("tiles_heads", false),
                           .has_log_rates = settings.flag("has_log_rates", true)};
  if (net.value_heads % net.key_heads != 0)
    fail("its {} value heads are not a multiple of its {} key heads", net.value_heads, net.key_heads);
  return net;
}

Activation read_activation(const Settings& settings) {
  using enum Activation;
  return settings.choice<Activation>("hidden_act", {{"silu", silu},
                                                    {"swish", silu},
                                                    {"gelu", settings.flag("gelu_is_tanh", false) ? gelu_tanh : gelu},
                                                    {"gelu_pytorch_tanh", gelu_tanh},
                                                    {"gelu_new", gelu_tanh},
                                                    {"relu", relu},
                                                    {"relu2", squared_relu}});
}

}  // namespace

Config config_from(const Settings& settings) {
  Config config{.width = settings.count("hidden_size"),
                .trained_context = settings.count("max_position_embeddings"),
                .attention = read_attention(settings),
                .experts = read_experts(settings),
                .norms = settings.choice<Norms>(
                    "norms", {{"before", Norms::before}, {"after", Norms::after}, {"both", Norms::both}}),
                .epsilon = settings.positive("rms_norm_eps"),
                .uses_layer_norm = settings.flag("uses_layer_norm", false),
                .centers_gains = settings.flag("centers_gains", false),
                .activation = read_activation(settings),
                .gates_activation = settings.flag("gates_activation", true),
                .embedding_scale = settings.positive("embedding_multiplier", 1),
                .residual_scale = settings.positive("residual_multiplier", 1),
                .logit_divisor = settings.positive("logits_scaling", 1),
                .logit_cap = positive_if_set(settings, "final_logit_softcapping", 0),
                .learns_positions = settings.flag("learns_positions", false)};
  if (settings.flag("scales_embeddings", false)) config.embedding_scale = std::sqrt(config.width);
  if (settings.is_set("swiglu_limit"))
    config.clamping = {settings.positive("swiglu_limit"), settings.positive("swiglu_alpha")};
  if (settings.is_set("hidden_size_per_layer_input"))
    config.layer_embedding_width = settings.count("hidden_size_per_layer_input", 0);
  if (config.attention.is_gated) config.delta_net = read_delta_net(settings);
  for (const char* key : {"linear_conv_kernel_dim", "conv_L_cache"}) {
    if (settings.is_set(key)) config.convolution_taps = settings.count(key, std::nullopt, max_taps);
  }
  config.layers = LayerReader(settings, config).read();
  for (const LayerConfig& layer : config.layers) {
    if (layer.rope) config.trained_context = std::max(config.trained_context, layer.rope->stretched_context);
  }
  return config;
}

}  // namespace ferrule::llm
