#include <algorithm>
#include <set>

#include "base/check.hpp"
#include "base/memory.hpp"
#include "import/safetensors.hpp"
#include "llm/folder_settings.hpp"
#include "llm/tensor_names.hpp"

namespace ferrule::llm {
namespace {

namespace fs = std::filesystem;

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

/// Whether the settings give a layer of a block the bias that the file has for it.
bool may_have_bias(std::string_view layer, const Settings& settings) {
  const auto is_on = [&](const char* key) { return settings.flag(key, false); };
  const bool in_attention = is_on("attention_bias") || is_on("use_bias");
  if (layer.ends_with("norm") || layer == "ssm_dt" || layer == "exp_probs_b") return true;
  if (layer == "attn_output") return settings.flag("attention_out_bias", in_attention);
  if (layer.starts_with("attn_")) return in_attention || is_on("qkv_bias");
  return layer.starts_with("ffn_") ? is_on("mlp_bias") || is_on("use_bias") : is_on("conv_bias");
}

void read_tensors(Checkpoint& checkpoint, const fs::path& folder, const Settings& settings) {
  for (const std::string& file : weight_files(folder)) {
    for (const auto& [name, tensor] : safetensors::read(folder / file).tensors) {
      const std::optional<std::string> ours = gguf_name(name, checkpoint);
      if (!ours) continue;
      const bool is_in_block = ours->starts_with("blk.");
      if (constexpr std::string_view bias = ".bias"; ours->ends_with(bias)) {
        std::string_view layer = std::string_view(*ours).substr(0, ours->size() - bias.size());
        if (is_in_block) layer.remove_prefix(layer.find('.', std::string_view("blk.").size()) + 1);
        if (!may_have_bias(layer, settings))
          fail("{} has the tensor '{}', and by its config.json that layer has no bias", folder.string(), name);
      }
      Stored stored{.shape = tensor.shape(), .data = tensor, .name_in_file = name};
      const std::size_t rank = stored.shape.size();
      stored.is_transposed = is_in_block && ours->ends_with(".weight") && (rank == 2 || rank == 3) &&
                             settings.flag(rank == 2 ? "transposes_layers" : "transposes_experts", false);
      if (stored.is_transposed) std::swap(stored.shape[rank - 2], stored.shape[rank - 1]);
      checkpoint.tensors[*ours] = std::move(stored);
    }
  }
}

Json tokenizer_in(const fs::path& folder) {
  Json tokenizer = Json::object();
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja", "chat_template.json"}) {
    if (fs::exists(folder / name)) tokenizer[name] = map_file(folder / name).text();
  }
  return tokenizer;
}

}  // namespace

Checkpoint read_hugging_face(const fs::path& folder) {
  if (fs::exists(folder / "adapter_config.json"))
    fail("{} has an adapter_config.json. Load its base model, with this folder as the adapter", folder.string());
  const fs::path model_path = folder / "config.json";
  Checkpoint checkpoint;
  const Json settled = read_model_config(checkpoint, json_in(model_path), model_path.string());
  const Settings settings(settled, model_path.string());
  // Older folders keep these settings in config.json.
  const fs::path generation_path =
      fs::exists(folder / "generation_config.json") ? folder / "generation_config.json" : model_path;
  read_generation_config(checkpoint.config, json_in(generation_path), generation_path.string());

  read_tensors(checkpoint, folder, settings);
  const auto is_head = [](const auto& entry) { return entry.first.starts_with("output."); };
  if (!settings.flag("tie_word_embeddings", false) && std::ranges::none_of(checkpoint.tensors, is_head))
    fail("{} lacks the tensor 'lm_head.weight', and its embeddings are not tied", folder.string());
  find_prediction_head(checkpoint, settings.count("num_nextn_predict_layers", 0));
  checkpoint.tokenizer = tokenizer_in(folder);
  return checkpoint;
}

}  // namespace ferrule::llm
