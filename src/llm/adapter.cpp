// PEFT's LoRA adapters.
#include <cmath>
#include <cstring>

#include "base/check.hpp"
#include "import/safetensors.hpp"
#include "llm/tensor_names.hpp"

namespace ferrule::llm {
namespace {

namespace fs = std::filesystem;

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
                   "revision", "peft_version", "auto_mapping", "megatron_core", "qalora_group_size", "fan_in_fan_out",
                   "eva_config"});
  settings.refuse_unread();
  return [=](Int rank) { return alpha / std::pow(rank, is_rank_stabilized ? 0.5 : 1); };
}

/// llama.cpp's converter reorders the outputs of some families' queries and keys, so that RoPE's pairs are neighbours.
Tensor with_pairs_interleaved(const Tensor& rows, Int head_width) {
  const Int count = rows.shape().front();
  if (count % head_width != 0) fail("an adapter has {} rows, which are not heads of {}", count, head_width);
  const Tensor moved(rows.dtype(), rows.shape());
  const std::size_t bytes = rows.bytes() / count;
  for (Int row = 0; row < count; ++row) {
    const Int within = row % head_width;
    const Int from = row - within + within / 2 + within % 2 * (head_width / 2);
    std::memcpy(static_cast<std::byte*>(moved.data()) + row * bytes, raw_bytes(rows).data() + from * bytes, bytes);
  }
  return moved;
}

/// Of an adapter's second matrix.
Tensor for_gguf(const Checkpoint& checkpoint, const std::string& layer, const Tensor& up) {
  const Config& config = checkpoint.config;
  const auto mentions = [&](const char* word) { return layer.find(word) != std::string::npos; };
  if (config.attention.is_gated && (mentions(".ssm_") || mentions(".attn_qkv") || mentions(".attn_gate")))
    fail("an adapter of '{}' needs a folder as its model, since GGUF has that layer in another order", layer);
  const bool is_reordered = checkpoint.family->at("in_gguf").value("rope_interleave", false) &&
                            (layer.ends_with(".attn_q") || layer.ends_with(".attn_k"));
  return is_reordered ? with_pairs_interleaved(up, config.layers.front().head_width) : up;
}

}  // namespace

void add_adapter(Checkpoint& checkpoint, const fs::path& folder) {
  const auto scale_for = read_lora_scale(folder / "adapter_config.json");
  for (const auto& [name, tensor] : safetensors::read(folder / "adapter_model.safetensors").tensors) {
    constexpr std::string_view wrapper = "base_model.model.";
    const auto ours =
        gguf_name(std::string_view(name).substr(name.starts_with(wrapper) ? wrapper.size() : 0), checkpoint);
    if (!ours) continue;
    const std::string layer = ours->substr(0, ours->rfind(".lora_"));
    const auto add = [&](const std::string& as, const Tensor& value) {
      checkpoint.tensors[as] = {.shape = value.shape(), .data = value, .name_in_file = name};
    };
    const bool is_matrix = tensor.shape().size() == 2 && tensor.size() > 0;
    if (*ours == layer + ".lora_A.weight" && is_matrix) {
      add(layer + ".lora_a", tensor);
      add(layer + ".lora_scale", scalar_tensor(DType::f32, {.real = scale_for(tensor.shape().front())}));
    } else if (*ours == layer + ".lora_B.weight" && is_matrix) {
      add(layer + ".lora_b", checkpoint.is_gguf ? for_gguf(checkpoint, layer, tensor) : tensor);
    } else if (ours->starts_with("blk.") &&
               (checkpoint.is_gguf || checkpoint.family->at("is").contains("transposes_layers"))) {
      fail("the adapter's tensor '{}' cannot replace one of this model's", name);
    } else {
      // It replaces the model's own tensor, or is refused as unused.
      add(*ours, tensor);
    }
  }
}

}  // namespace ferrule::llm
