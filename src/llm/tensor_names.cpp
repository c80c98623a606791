#include "llm/tensor_names.hpp"

#include <algorithm>
#include <array>

#include "base/check.hpp"

namespace ferrule::llm {
namespace {

using Names = std::map<std::string_view, std::string_view>;

// clang-format off
const Names outside_layers{
    {"embed_tokens", "token_embd"}, {"wte", "token_embd"},
    {"wpe", "position_embd"},
    {"norm", "output_norm"}, {"ln_f", "output_norm"}, {"embedding_norm", "output_norm"},
    {"lm_head", "output"},
    {"embed_tokens_per_layer", "per_layer_token_embd"},
    {"per_layer_model_projection", "per_layer_model_proj"},
    {"per_layer_projection_norm", "per_layer_proj_norm"}};

// "#" stands for the number of an expert, and "mlp" for all the names of that half of a layer.
const Names inside_layers{
    {"input_layernorm", "attn_norm"}, {"ln_1", "attn_norm"}, {"operator_norm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"}, {"ln_2", "ffn_norm"}, {"pre_feedforward_layernorm", "ffn_norm"},
    {"post_self_attn_layernorm", "post_attention_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"}, {"post_mlp_layernorm", "post_ffw_norm"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"post_per_layer_input_norm", "post_norm"},
    {"layer_scalar", "layer_output_scale.weight"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"}, {"attn.c_attn", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"}, {"self_attn.out_proj", "attn_output"}, {"attn.c_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"}, {"self_attn.q_layernorm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"}, {"self_attn.k_layernorm", "attn_k_norm"},
    {"self_attn.sinks", "attn_sinks.weight"},
    {"self_attn.q_a_proj", "attn_q_a"},
    {"self_attn.q_a_layernorm", "attn_q_a_norm"},
    {"self_attn.q_b_proj", "attn_q_b"},
    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
    {"self_attn.kv_b_proj", "attn_kv_b"},
    {"mlp.gate_proj", "ffn_gate"}, {"mlp.w1", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"}, {"mlp.w3", "ffn_up"}, {"mlp.c_fc", "ffn_up"},
    {"mlp.down_proj", "ffn_down"}, {"mlp.w2", "ffn_down"}, {"mlp.c_proj", "ffn_down"},
    {"mlp.gate_up_proj", "ffn_gate_up"},
    {"mlp.gate", "ffn_gate_inp"}, {"mlp.router", "ffn_gate_inp"}, {"mlp.router.layer", "ffn_gate_inp"},
    {"router.proj", "ffn_gate_inp"},
    {"router.scale", "ffn_gate_inp.gain"},
    {"router.per_expert_scale", "ffn_down_exps.scale"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"}, {"mlp.e_score_correction_bias", "exp_probs_b.bias"},
    {"mlp.expert_bias", "exp_probs_b.bias"},
    {"mlp.experts.#.gate_proj", "ffn_gate_exps.#"}, {"mlp.experts.#.w1", "ffn_gate_exps.#"},
    {"mlp.experts.#.up_proj", "ffn_up_exps.#"}, {"mlp.experts.#.w3", "ffn_up_exps.#"},
    {"mlp.experts.#.down_proj", "ffn_down_exps.#"}, {"mlp.experts.#.w2", "ffn_down_exps.#"},
    {"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"}, {"experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"}, {"experts.down_proj", "ffn_down_exps.weight"},
    {"mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"},
    {"mlp.experts.down_proj_bias", "ffn_down_exps.bias"},
    {"mlp.input_linear", "ffn_gate_up_exps"},
    {"mlp.output_linear", "ffn_down_exps"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"}, {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"}, {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"}, {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {"shared_mlp.input_linear", "ffn_gate_up_shexp"},
    {"shared_mlp.output_linear", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_qkvz", "ssm_in"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.in_proj_ba", "ssm_ba"},
    {"linear_attn.conv1d", "ssm_conv1d"},
    {"linear_attn.dt_bias", "ssm_dt.bias"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
    {"conv.conv", "shortconv.conv"},
    {"conv.in_proj", "shortconv.in_proj"},
    {"conv.out_proj", "shortconv.out_proj"}};

const Names in_prediction_head{
    {"fc", "nextn.eh_proj"},
    {"pre_fc_norm_embedding", "nextn.enorm"},
    {"pre_fc_norm_hidden", "nextn.hnorm"},
    {"norm", "nextn.shared_head_norm"}};
// clang-format on

bool take_prefix(std::string_view& name, std::initializer_list<std::string_view> prefixes) {
  const auto* found = std::ranges::find_if(prefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
  if (found != prefixes.end()) name.remove_prefix(found->size());
  return found != prefixes.end();
}

/// Replaces the longest start of a name that is in the family's table or in the usual one.
std::optional<std::string> renamed(const std::string& name, const Names& usual, const Json& own) {
  for (std::size_t end = name.size(); end != std::string::npos && end > 0; end = name.find_last_of("._", end - 1)) {
    const std::string start = name.substr(0, end);
    if (own.contains(start)) return own[start].get<std::string>() + name.substr(end);
    if (usual.contains(start)) return std::string(usual.at(start)) + name.substr(end);
  }
  return std::nullopt;
}

std::string in_layer(std::string_view given, const Json& own) {
  std::string name = take_prefix(given, {"block_sparse_moe.", "feed_forward."}) ? "mlp." : "";
  name += given;
  constexpr std::string_view experts = "mlp.experts.";
  const std::size_t digits =
      name.starts_with(experts) ? name.find_first_not_of("0123456789", experts.size()) - experts.size() : 0;
  if (digits == 0) return renamed(name, inside_layers, own).value_or(name);
  const auto ours = renamed(std::string(name).replace(experts.size(), digits, "#"), inside_layers, own);
  return ours ? std::string(*ours).replace(ours->find('#'), 1, name, experts.size(), digits) : name;
}

}  // namespace

std::optional<std::string> gguf_name(std::string_view name, const Checkpoint& checkpoint) {
  if (name.ends_with("inv_freq") || name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"))
    return std::nullopt;
  const Json& own = checkpoint.family->at("names");
  const bool is_inside = take_prefix(
      name, {"model.language_model.", "language_model.model.", "language_model.", "model.", "transformer."});
  if (take_prefix(name, {"mtp."})) {
    const std::string ours = take_prefix(name, {"layers.0."})
                                 ? in_layer(name, own)
                                 : renamed(std::string(name), in_prediction_head, {}).value_or(std::string(name));
    return fmt::format("blk.{}.{}", checkpoint.config.layers.size(), ours);
  }
  if (take_prefix(name, {"layers.", "h."})) {
    const std::size_t start = std::min(name.find('.'), name.size() - 1) + 1;
    return fmt::format("blk.{}{}", name.substr(0, start), in_layer(name.substr(start), own));
  }
  if (auto ours = renamed(std::string(name), outside_layers, {})) return ours;
  const bool is_of_other_senses =
      take_prefix(name, {"visual.", "vision_", "audio_", "embed_vision.", "embed_audio.", "multi_modal_"});
  return is_inside && !is_of_other_senses ? std::optional(std::string(name)) : std::nullopt;
}

}  // namespace ferrule::llm
