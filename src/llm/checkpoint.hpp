// A language model as its files describe it. Both kinds of file end up with GGUF's names for the tensors.
#pragma once

#include "ferrule/nn.hpp"
#include "llm/settings.hpp"

namespace ferrule::llm {

struct DeltaNetConfig {
  Int key_heads = 0;
  Int value_heads = 0;
  Int key_width = 0;
  Int value_width = 0;
  Int kernel = 0;
  /// Value head h reads key head h % key_heads, and not h / (value_heads / key_heads).
  bool tiles_heads = false;
  /// `ssm_a` is log(-a), and not a.
  bool has_log_rates = false;
};

struct LayerConfig {
  bool is_recurrent = false;
  Int window = 0;  ///< If positive, attention sees only this many keys.
};

/// Makes the tokens that a sequence already has less likely.
struct Repetition {
  double penalty = 1;  ///< It divides their positive logits, and multiplies their negative ones.
  Int window = 0;      ///< If positive, only this many of the latest tokens count.

  bool is_on() const { return penalty != 1; }
};

struct Config {
  std::string architecture;
  Int width = 0;
  Int heads = 0;
  Int kv_heads = 0;
  Int head_width = 0;
  Int trained_context = 0;
  double epsilon = 0;
  nn::RopeOptions rope;
  std::vector<LayerConfig> layers;
  DeltaNetConfig delta_net;
  /// Each head of the query's projection is a query and then a gate.
  bool gates_attention = false;
  /// Queries and keys have an RMS norm for each head.
  bool normalizes_heads = false;
  /// Gains are stored less 1.
  bool centers_gains = false;
  /// It is the layer after the last.
  bool has_prediction_head = false;
  Ints stop_tokens;
  Repetition repetition;
};

struct Checkpoint {
  Config config;
  std::map<std::string, gguf::Entry> tensors;
  Json tokenizer;
};

Checkpoint read_gguf(const std::filesystem::path& path);
Checkpoint read_hugging_face(const std::filesystem::path& folder);
/// Adds a LoRA adapter that PEFT saved. A layer gains the tensors `lora_a` and `lora_b`, and a `lora_scale`.
void add_adapter(Checkpoint& checkpoint, const std::filesystem::path& folder);

constexpr Int max_layers = 1024;
constexpr Int max_head_width = 4096;

// Ways to stretch the rotations over a longer context than that of the first training.
void scale_linearly(nn::RopeOptions& rope, double factor);
void scale_as_llama3(nn::RopeOptions& rope, double factor, double context, double low_turns, double high_turns);
void scale_as_yarn(nn::RopeOptions& rope, double factor, double context, double slow_turns, double fast_turns,
                   bool truncates);
/// By how much YaRN lengthens queries and keys.
double yarn_magnitude(double factor, double strength = 1);

}  // namespace ferrule::llm
