#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "llm/checkpoint.hpp"
#include "llm/gguf_tokens.hpp"

namespace ferrule::llm {
namespace {

// Mistral's files say llama.
constexpr std::array<std::string_view, 4> architectures{"llama", "qwen2", "qwen3", "qwen35"};
constexpr Int default_repetition_window = 64;

void read_rope(Checkpoint& checkpoint, const Settings& settings) {
  Config& config = checkpoint.config;
  nn::RopeOptions& rope = config.rope;
  // Llama's converter reorders the rows of the queries and keys to suit.
  rope = {settings.positive("rope.freq_base", 10000),
          settings.count("rope.dimension_count", config.head_width, config.head_width), config.architecture == "llama"};
  const std::string scaling = settings.text("rope.scaling.type", "linear");
  const std::string factor_key = settings.is_set("rope.scaling.factor") ? "rope.scaling.factor" : "rope.scale_linear";
  const double factor = settings[factor_key] == 0 ? 1 : settings.positive(factor_key, 1);
  const Int original_context = settings.count("rope.scaling.original_context_length", 0);
  if (scaling == "yarn") {
    const auto context = static_cast<double>(original_context > 0 ? original_context : config.trained_context);
    scale_as_yarn(rope, factor, context, settings.positive("rope.scaling.yarn_beta_slow", 1),
                  settings.positive("rope.scaling.yarn_beta_fast", 32), true);
  } else if (scaling == "linear" || scaling == "none") {
    scale_linearly(rope, scaling == "none" ? 1 : factor);
  } else {
    settings.refuse("rope.scaling.type", "none, linear or yarn");
  }
  rope.magnitude *= settings.positive("rope.scaling.attn_factor", 1);
  settings.ignore({"rope.scale_linear", "rope.scaling.finetuned"});

  const auto divisors = checkpoint.tensors.extract("rope_freqs.weight");
  if (divisors.empty()) return;
  const gguf::Entry& entry = divisors.mapped();
  if (entry.format || entry.shape != Ints{rope.rotated / 2})
    fail("the tensor 'rope_freqs.weight' is {}, and must be {} floats", entry.shape, rope.rotated / 2);
  for (Int pair = 0; pair < rope.rotated / 2; ++pair) rope.divisors[pair] *= element(entry.data, pair).real;
}

/// Interleaved M-RoPE deals the pairs of a head to three axes in turn, and text has the same position on each. Pairs
/// that the sections leave over are not rotated at all.
void check_rope_sections(const Config& config, const Settings& settings) {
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
  for (Int pair = 0; pair < std::min(config.rope.rotated / 2, period); ++pair) {
    if (pair / 3 >= sizes[pair % 3]) settings.refuse(key, "such that its first three sections cover every pair");
  }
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
  if (!listed.is_null() && (!listed.is_array() || listed.size() < config.layers.size()))
    settings.refuse("attention.recurrent_layers", "a list with an entry for each layer");
  for (Int i = 0; i < std::ssize(config.layers); ++i)
    config.layers[i].is_recurrent = listed.is_null() ? (i + 1) % interval != 0 : listed[i] == true || listed[i] == 1;
  check_rope_sections(config, settings);
}

/// The other keys of this family are for drawing at random, which is the caller's choice.
Repetition repetition_in(const Settings& sampling) {
  if (sampling["penalty_last_n"] == 0) return {};
  const bool is_unlimited = sampling["penalty_last_n"] == -1;
  return {.penalty = sampling.positive("penalty_repeat", 1),
          .window = is_unlimited ? 0 : sampling.count("penalty_last_n", default_repetition_window)};
}

/// A family of keys that llama.cpp does not define holds notes if it is text, as tools that convert models leave them.
void refuse_other_families(const Json& metadata, const std::string& architecture, const std::string& origin) {
  const std::set<std::string> read_or_descriptive{architecture, "general", "tokenizer", "split", "quantize"};
  const std::set<std::string> changes_weights{"adapter", "prism"};
  Settings(metadata, origin).refuse_unread([&](const std::string& key) {
    const std::string family = key.substr(0, key.find('.'));
    return changes_weights.contains(family) || !(read_or_descriptive.contains(family) || metadata[key].is_string());
  });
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
  refuse_other_families(file.metadata, config.architecture, path.string());
  const Settings settings(file.metadata, path.string(), config.architecture + ".");
  if (settings.count("expert_count", 0) > 0)
    fail("{}: it is a mixture of experts, which is not supported", path.string());
  settings.require_if_set("attention.causal", true);
  config.normalizes_heads = config.architecture.starts_with("qwen3");
  config.width = settings.count("embedding_length");
  config.heads = settings.count("attention.head_count");
  config.kv_heads = settings.count("attention.head_count_kv", config.heads);
  config.head_width =
      settings.count("attention.key_length", std::min(config.width / config.heads, max_head_width), max_head_width);
  config.trained_context = settings.count("context_length");
  config.epsilon = settings.positive("attention.layer_norm_rms_epsilon");
  const Int blocks = settings.count("block_count", std::nullopt, max_layers);
  const Int extra_blocks = settings.count("nextn_predict_layers", 0, blocks - 1);
  const Int window = config.architecture == "llama" ? settings.count("attention.sliding_window", 0) : 0;
  config.layers.assign(blocks - extra_blocks, {.window = window});
  config.has_prediction_head =
      checkpoint.tensors.contains(fmt::format("blk.{}.nextn.eh_proj.weight", config.layers.size()));
  for (Int block = blocks - extra_blocks + (config.has_prediction_head ? 1 : 0); block < blocks; ++block) {
    std::erase_if(checkpoint.tensors,
                  [&](const auto& entry) { return entry.first.starts_with(fmt::format("blk.{}.", block)); });
  }
  read_rope(checkpoint, settings);
  if (config.architecture == "qwen35") read_delta_net(config, settings);
  // The tensors show the first three. Pooling is for embeddings, and these models have no layer norm.
  settings.ignore(
      {"vocab_size", "feed_forward_length", "attention.value_length", "pooling_type", "attention.layer_norm_epsilon"});
  settings.refuse_unread();

  config.repetition = repetition_in(Settings(file.metadata, path.string(), "general.sampling."));
  const Settings vocabulary(file.metadata, path.string(), "tokenizer.ggml.");
  vocabulary.require_if_set("suppress_tokens", Json::array());
  const SpecialTokens special = special_tokens_in(vocabulary);
  config.stop_tokens.assign(special.stop.begin(), special.stop.end());
  for (const auto& [key, value] : file.metadata.items()) {
    if (key.starts_with("tokenizer.")) checkpoint.tokenizer[key] = std::move(value);
  }
  mark_as_control(checkpoint.tokenizer, special.control);
  return checkpoint;
}

}  // namespace ferrule::llm
