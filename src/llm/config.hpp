// What a language model computes, whichever family it is of and whichever kind of file it came from.
#pragma once

#include "llm/rope.hpp"

namespace ferrule::llm {

constexpr Int max_layers = 1024;
constexpr Int max_head_width = 4096;

enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, relu, squared_relu };
/// Where each half of a layer has its norms: at the start of its residual branch, at the end, or at both.
enum class Norms : std::uint8_t { before, after, both };
/// What the norms of queries and keys run over.
enum class HeadNorms : std::uint8_t { none, each, all };
enum class Mixer : std::uint8_t { attention, delta_net, convolution };

struct LayerConfig {
  Mixer mixer = Mixer::attention;
  Int window = 0;  ///< If positive, attention sees only this many keys.
  Int kv_heads = 0;
  Int head_width = 0;
  std::optional<Rope> rope;
  /// The earlier layer whose keys and values it attends to, having none of its own.
  std::optional<std::size_t> shares_with;
  /// Its values come from the projection of its keys.
  bool lacks_values = false;
};

/// Multi-head latent attention: all heads' keys and values are linear in one short vector, and only that is cached.
struct LatentConfig {
  Int width = 0;
  Int plain_width = 0;  ///< Of the part of a query that is not rotated.
  Int rotated_width = 0;
  Int value_width = 0;
  double epsilon = 0;
};

struct AttentionConfig {
  Int heads = 0;
  std::optional<double> scale;  ///< By default 1 / sqrt(head width).
  double soft_cap = 0;
  double clip = 0;  ///< If positive, it bounds queries, keys and values.
  HeadNorms norms = HeadNorms::none;
  bool normalizes_values = false;
  /// Each head of the query's projection is a query and then a gate.
  bool is_gated = false;
  /// Each head has one more logit, whose value is zero.
  bool has_sinks = false;
  std::optional<LatentConfig> latent;
};

struct ExpertConfig {
  Int count = 0;
  Int chosen = 0;
  bool uses_sigmoid = false;  ///< And not softmax.
  bool normalizes = false;    ///< The weights of the chosen ones.
  double scale = 1;
  /// Experts are chosen only from the best groups. A group's score is the sum of its `group_leaders` best.
  Int groups = 1;
  Int chosen_groups = 1;
  Int group_leaders = 2;
  /// They run beside a dense layer, with norms of their own.
  bool are_beside_dense = false;
  /// Rows of the gate and of the way up alternate, where one matrix has both.
  bool alternate_rows = false;
};

/// GPT-OSS's variant of SwiGLU.
struct Clamping {
  double limit;
  double sharpness;
};

struct DeltaNetConfig {
  Int key_heads = 0;
  Int value_heads = 0;
  Int key_width = 0;
  Int value_width = 0;
  /// Value head h reads key head h % key_heads, and not h / (value_heads / key_heads).
  bool tiles_heads = false;
  /// `ssm_a` is log(-a), and not a.
  bool has_log_rates = false;
};

/// Makes the tokens that a sequence already has less likely.
struct Repetition {
  double penalty = 1;
  Int window = 0;  ///< If positive, only this many of the latest tokens count.
};

struct Config {
  std::string architecture;
  Int width = 0;
  Int trained_context = 0;
  std::vector<LayerConfig> layers;
  AttentionConfig attention;
  ExpertConfig experts;
  DeltaNetConfig delta_net;
  Int convolution_taps = 0;

  Norms norms = Norms::before;
  double epsilon = 0;
  bool uses_layer_norm = false;  ///< And not RMS norm.
  bool centers_gains = false;    ///< They are stored less 1.
  Activation activation = Activation::silu;
  bool gates_activation = true;
  std::optional<Clamping> clamping;

  double embedding_scale = 1;
  double residual_scale = 1;  ///< Of each branch.
  double logit_divisor = 1;
  double logit_cap = 0;
  bool learns_positions = false;
  /// If positive, each layer has an embedding of its own for each token.
  Int layer_embedding_width = 0;
  /// It is one more layer, after the last.
  bool has_prediction_head = false;

  Ints stop_tokens;
  Repetition repetition;
};

/// `settings` are in transformers' words, and in those of `families.cpp`.
Config config_from(const Settings& settings);

}  // namespace ferrule::llm
