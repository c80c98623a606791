#include <algorithm>
#include <array>
#include <set>

#include "base/check.hpp"
#include "base/memory.hpp"
#include "import/safetensors.hpp"
#include "llm/hugging_face_config.hpp"

namespace ferrule::llm {
namespace {

namespace fs = std::filesystem;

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

std::set<std::string> weight_files(const fs::path& folder) {
  // An index may be left from before the shards were merged.
  const fs::path index_path = folder / "model.safetensors.index.json";
  if (fs::exists(folder / "model.safetensors") || !fs::exists(index_path)) return {"model.safetensors"};
  std::set<std::string> files;
  const Json index = json_in(index_path);
  for (const Json& name : Settings(index, "")["weight_map"]) {
    if (!name.is_string() || fs::path(name.get<std::string>()).has_parent_path())
      fail("{}: model.safetensors.index.json names something other than a file beside it", folder.string());
    files.insert(name.get<std::string>());
  }
  return files;
}

void read_tensors(Checkpoint& checkpoint, const fs::path& folder, const std::set<std::string>& biased) {
  for (const std::string& file : weight_files(folder)) {
    for (const auto& [name, tensor] : safetensors::read(folder / file).tensors) {
      if (name.ends_with("inv_freq")) continue;  // Old files hold this table, which follows from the settings.
      const std::string ours = gguf_name(name, checkpoint.config.layers.size());
      // The rest belongs to other models in the folder, such as a vision tower or a value head.
      if (!ours.starts_with("blk.") && !ours.starts_with("output") && !ours.starts_with("token_embd")) continue;
      const auto is_its_bias = [&](const std::string& layer) { return ours.ends_with("." + layer + ".bias"); };
      if (ours.ends_with(".bias") && std::ranges::none_of(biased, is_its_bias))
        fail("{} has the tensor '{}', and by its config.json that layer has no bias", folder.string(), name);
      checkpoint.tensors[ours] = {tensor.shape(), std::nullopt, tensor};
    }
  }
}

Json tokenizer_in(const fs::path& folder) {
  Json tokenizer = Json::object();
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja"}) {
    if (fs::exists(folder / name)) tokenizer[name] = map_file(folder / name).text();
  }
  return tokenizer;
}

/// Every layer must have the same alpha, though ranks may differ.
std::function<double(Int rank)> read_lora_scale(const fs::path& path) {
  const Json values = json_in(path);
  const Settings settings(values, path.string());
  if (settings.text("peft_type") != "LORA") settings.refuse("peft_type", "LORA");
  const double alpha = settings.positive("lora_alpha", 8);
  const bool is_rank_stabilized = settings.flag("use_rslora", false);
  // These other ways to start, such as PiSSA, change the base model's weights.
  const Json& start = settings["init_lora_weights"];
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal")
    settings.refuse("init_lora_weights", "one that leaves the base model as it is");
  settings.require_if_set("bias", "none");
  // The tensors show which layers are adapted, and at what rank.
  settings.ignore({"r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
                   "modules_to_save", "lora_dropout", "task_type", "inference_mode", "base_model_name_or_path",
                   "revision", "peft_version", "auto_mapping", "megatron_core", "qalora_group_size", "eva_config"});
  settings.refuse_unread();
  return [=](Int rank) { return alpha / std::pow(rank, is_rank_stabilized ? 0.5 : 1); };
}

}  // namespace

void add_adapter(Checkpoint& checkpoint, const fs::path& folder) {
  const auto scale_for = read_lora_scale(folder / "adapter_config.json");
  for (const auto& [name, tensor] : safetensors::read(folder / "adapter_model.safetensors").tensors) {
    constexpr std::string_view wrapper = "base_model.model.";
    std::string ours =
        gguf_name(name.substr(name.starts_with(wrapper) ? wrapper.size() : 0), checkpoint.config.layers.size());
    const std::string layer = ours.substr(0, ours.rfind(".lora_"));
    if (ours == layer + ".lora_A.weight" && tensor.shape().size() == 2) {
      ours = layer + ".lora_a";
      const Tensor scale(DType::f32, {});
      scale.values<float>().front() = static_cast<float>(scale_for(tensor.shape().front()));
      checkpoint.tensors[layer + ".lora_scale"] = {{}, std::nullopt, scale};
    } else if (ours == layer + ".lora_B.weight") {
      ours = layer + ".lora_b";
    }
    // Any other replaces the model's own tensor, or is refused as unused.
    checkpoint.tensors[ours] = {tensor.shape(), std::nullopt, tensor};
  }
}

Checkpoint read_hugging_face(const fs::path& folder) {
  if (fs::exists(folder / "adapter_config.json"))
    fail("{} has an adapter_config.json. Load its base model, with this folder as the adapter", folder.string());
  const fs::path model_path = folder / "config.json";
  const auto [settled, ties_embeddings, biased] = read_model_config(json_in(model_path), model_path.string());
  Checkpoint checkpoint{.config = settled};
  Config& config = checkpoint.config;
  // Older folders keep these settings in config.json.
  const fs::path generation_path =
      fs::exists(folder / "generation_config.json") ? folder / "generation_config.json" : model_path;
  read_generation_config(config, json_in(generation_path), generation_path.string());

  read_tensors(checkpoint, folder, biased);
  if (!ties_embeddings && !checkpoint.tensors.contains("output.weight"))
    fail("{} lacks the tensor 'lm_head.weight', and its embeddings are not tied", folder.string());
  config.has_prediction_head =
      checkpoint.tensors.contains(fmt::format("blk.{}.nextn.eh_proj.weight", config.layers.size()));
  checkpoint.tokenizer = tokenizer_in(folder);
  return checkpoint;
}

}  // namespace ferrule::llm
