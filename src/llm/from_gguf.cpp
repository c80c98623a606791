#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "llm/checkpoint.hpp"

namespace ferrule::llm {
namespace {

// Mistral's files say llama.
constexpr std::array<std::string_view, 4> architectures{"llama", "qwen2", "qwen3", "qwen35"};
// A file names one token that ends the text, and often not the one that ends a turn.
constexpr std::array<std::string_view, 5> ends_of_turn{"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>",
                                                       "<|endoftext|>"};

void read_rope(Checkpoint& checkpoint, const Settings& settings) {
  Config& config = checkpoint.config;
  nn::RopeOptions& rope = config.rope;
  // Llama's converter reorders the rows of the queries and keys to suit.
  rope = {settings.positive("rope.freq_base", 10000),
          settings.count("rope.dimension_count", config.head_width, config.head_width), config.architecture == "llama"};
  const std::string scaling = settings.text("rope.scaling.type", "linear");
  const double factor = settings["rope.scaling.factor"] == 0
                            ? 1
                            : settings.positive("rope.scaling.factor", settings.positive("rope.scale_linear", 1));
  if (scaling == "yarn") {
    const auto context =
        static_cast<double>(settings.count("rope.scaling.original_context_length", config.trained_context));
    scale_as_yarn(rope, factor, context, settings.positive("rope.scaling.yarn_beta_slow", 1),
                  settings.positive("rope.scaling.yarn_beta_fast", 32), true);
  } else if (scaling == "linear" || scaling == "none") {
    scale_linearly(rope, scaling == "none" ? 1 : factor);
  } else {
    settings.refuse("rope.scaling.type", "none, linear or yarn");
  }
  rope.magnitude *= settings.positive("rope.scaling.attn_factor", 1);

  const auto divisors = checkpoint.tensors.extract("rope_freqs.weight");
  if (divisors.empty()) return;
  const gguf::Entry& entry = divisors.mapped();
  if (entry.format || entry.shape != Ints{rope.rotated / 2})
    fail("the tensor 'rope_freqs.weight' is {}, and must be {} floats", entry.shape, rope.rotated / 2);
  for (Int pair = 0; pair < rope.rotated / 2; ++pair) rope.divisors[pair] *= element(entry.data, pair).real;
}

void read_delta_net(Config& config, const Settings& settings) {
  const Int value_heads = settings.count("ssm.time_step_rank");
  config.delta_net = {.key_heads = settings.count("ssm.group_count"),
                      .value_heads = value_heads,
                      .key_width = settings.count("ssm.state_size", std::nullopt, max_head_width),
                      .value_width = settings.count("ssm.inner_size") / value_heads,
                      .kernel = settings.count("ssm.conv_kernel", std::nullopt, 64),
                      .tiles_heads = true};
  config.gates_attention = true;
  const Json& listed = settings["attention.recurrent_layers"];
  const Int interval = settings.count("full_attention_interval", 4);
  for (Int i = 0; i < std::ssize(config.layers); ++i) {
    config.layers[i].is_recurrent =
        listed.is_array() && i < std::ssize(listed) ? listed[i] == true : (i + 1) % interval != 0;
  }
}

Ints stop_tokens_in(const Settings& settings) {
  Ints ids;
  for (const char* key : {"eos_token_id", "eot_token_id", "eom_token_id"}) {
    if (!settings[key].is_null()) ids.push_back(settings.count(key, 0));
  }
  for (Int id = 0; const Json& token : settings["tokens"]) {
    if (token.is_string() && std::ranges::count(ends_of_turn, token.get_ref<const std::string&>()) > 0 &&
        std::ranges::count(ids, id) == 0)
      ids.push_back(id);
    ++id;
  }
  return ids;
}

}  // namespace

Checkpoint read_gguf(const std::filesystem::path& path) {
  gguf::File file = gguf::read(path);
  Checkpoint checkpoint{.tensors = std::move(file.tensors), .tokenizer = Json::object()};
  Config& config = checkpoint.config;
  config.architecture = Settings(file.metadata, path.string()).text("general.architecture");
  if (std::ranges::count(architectures, config.architecture) == 0) {
    fail("{}: the architecture '{}' is not supported. These are: {}", path.string(), config.architecture,
         fmt::join(architectures, ", "));
  }
  const Settings settings(file.metadata, path.string(), config.architecture + ".");
  if (settings.count("expert_count", 0) > 0)
    fail("{}: it is a mixture of experts, which is not supported", path.string());
  config.width = settings.count("embedding_length");
  config.heads = settings.count("attention.head_count");
  config.kv_heads = settings.count("attention.head_count_kv", config.heads);
  config.head_width =
      settings.count("attention.key_length", std::min(config.width / config.heads, max_head_width), max_head_width);
  config.trained_context = settings.count("context_length");
  config.epsilon = settings.positive("attention.layer_norm_rms_epsilon");
  const Int blocks = settings.count("block_count", std::nullopt, max_layers);
  const Int extra_blocks = settings.count("nextn_predict_layers", 0, blocks - 1);
  config.layers.assign(blocks - extra_blocks, {.window = settings.count("attention.sliding_window", 0)});
  config.has_prediction_head =
      checkpoint.tensors.contains(fmt::format("blk.{}.nextn.eh_proj.weight", config.layers.size()));
  for (Int block = blocks - extra_blocks + (config.has_prediction_head ? 1 : 0); block < blocks; ++block) {
    std::erase_if(checkpoint.tensors,
                  [&](const auto& entry) { return entry.first.starts_with(fmt::format("blk.{}.", block)); });
  }
  read_rope(checkpoint, settings);
  if (config.architecture == "qwen35") read_delta_net(config, settings);
  config.stop_tokens = stop_tokens_in(Settings(file.metadata, path.string(), "tokenizer.ggml."));
  for (const auto& [key, value] : file.metadata.items()) {
    if (key.starts_with("tokenizer.")) checkpoint.tokenizer[key] = std::move(value);
  }
  return checkpoint;
}

}  // namespace ferrule::llm
