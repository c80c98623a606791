// A language model as its files describe it. Both kinds of file end up with GGUF's names for the tensors.
#pragma once

#include "ferrule/nn.hpp"
#include "import/gguf.hpp"

namespace ferrule::llm {

using Json = nlohmann::json;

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
  /// Gains are stored less 1.
  bool centers_gains = false;
  /// It is the layer after the last.
  bool has_prediction_head = false;
  Ints stop_tokens;
};

struct Checkpoint {
  Config config;
  std::map<std::string, gguf::Entry> tensors;
  Json tokenizer;
};

Checkpoint read_gguf(const std::filesystem::path& path);
Checkpoint read_hugging_face(const std::filesystem::path& folder);

/// Checked access to a file's settings. A null counts as absent.
class Settings {
 public:
  Settings(const Json& values, std::string origin, std::string prefix = "")
      : values_(values), origin_(std::move(origin)), prefix_(std::move(prefix)) {}

  /// Null if absent.
  const Json& operator[](const std::string& key) const;
  /// With no default, they are required.
  Int count(const std::string& key, std::optional<Int> otherwise = std::nullopt, Int most = Int{1} << 24) const;
  double positive(const std::string& key, std::optional<double> otherwise = std::nullopt) const;
  std::string text(const std::string& key, const std::optional<std::string>& otherwise = std::nullopt) const;
  [[noreturn]] void refuse(const std::string& key, std::string_view expectation) const;

 private:
  const Json& values_;
  std::string origin_;
  std::string prefix_;
};

constexpr Int max_layers = 1024;
constexpr Int max_head_width = 4096;

// Ways to stretch the rotations over a longer context than that of the first training.
void scale_linearly(nn::RopeOptions& rope, double factor);
void scale_as_llama3(nn::RopeOptions& rope, double factor, double context, double low_turns, double high_turns);
void scale_as_yarn(nn::RopeOptions& rope, double factor, double context, double slow_turns, double fast_turns,
                   bool truncates);

}  // namespace ferrule::llm
