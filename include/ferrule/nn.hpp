// Layers, which declare their own params, and labelled blocks, which take their weights as values.
// Matrices are [inputs, outputs].
#pragma once

#include "ferrule/ops.hpp"

namespace ferrule::nn {

// Each layer declares the f32 params `name.weight` and, where it has one, `name.bias`. They start as PyTorch's layers
// do, drawn from a seed that follows from the name.
FERRULE_API Value linear(const Value& x, const std::string& name, std::int64_t outputs, bool has_bias = true);
FERRULE_API Value embedding(const Value& ids, const std::string& name, std::int64_t rows, std::int64_t width);
FERRULE_API Value layer_norm(const Value& x, const std::string& name, double epsilon = 1e-5);
FERRULE_API Value rms_norm(const Value& x, const std::string& name, double epsilon = 1e-5);
FERRULE_API Value conv(const Value& x, const std::string& name, std::int64_t outputs,
                       const std::vector<std::int64_t>& kernel, const ConvOptions& options = {}, bool has_bias = true);

/// Also declares `name.running_mean` and `name.running_var`.
FERRULE_API Value batch_norm(const Value& x, const std::string& name, double epsilon = 1e-5, double momentum = 0.1);

struct RopeOptions {
  double base = 10000;
  std::int64_t rotated = 0;      ///< How many leading channels turn. 0 means all.
  bool is_interleaved = false;   ///< Pairs 2i with 2i + 1 (GPT-J), and not i with i + rotated / 2 (NeoX).
  std::vector<double> divisors;  ///< Of each pair's frequency, to stretch the context. Empty for none.
  double magnitude = 1;          ///< Scales the channels that turn.
};
/// `x` is [..., length, channels], and `positions` are integers that broadcast to [..., length].
FERRULE_API Value rope(const Value& x, const Value& positions, const RopeOptions& options = {});

struct SwiGluWeights {
  Value gate, up, down;
};
/// (silu(x gate) * (x up)) down
FERRULE_API Value swiglu(const Value& x, const SwiGluWeights& weights, const std::string& label = "swiglu");

/// `ferrule::attention`, as a block.
FERRULE_API Value attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options = {},
                            const std::string& label = "attention");

struct DecoderOptions {
  std::int64_t heads = 1;
  std::int64_t kv_heads = 0;  ///< 0 means `heads`.
  double epsilon = 1e-5;
  RopeOptions rope;
  /// If positive, up to this many keys and values last from run to run, in the states `label.keys`, `label.values` and
  /// `label.position`. The batch size must then be fixed.
  std::int64_t cache_capacity = 0;
};

struct LlamaWeights {
  Value attention_norm, query, key, value, output, mlp_norm;
  SwiGluWeights mlp;
};
/// `x` is [batch, length, width].
FERRULE_API Value llama_block(const Value& x, const LlamaWeights& weights, const DecoderOptions& options,
                              const std::string& label = "llama_block");

struct DeltaNetResult {
  Value output;  ///< As `v`.
  Value state;   ///< [batch, heads, key width, value width]
};
/// `q`, `k` and `v` are [batch, heads, length, width], and `beta` is [batch, heads, length]. `decay` is the logarithm
/// of what the state keeps in each step, shaped as `beta`, or as `k` to decay each row. Without `state`, it starts as
/// zeros.
FERRULE_API DeltaNetResult gated_delta_net(const Value& q, const Value& k, const Value& v, const Value& decay,
                                           const Value& beta, const std::optional<Value>& state = std::nullopt,
                                           const std::string& label = "gated_delta_net");

struct MtpWeights {
  Value embedding, embedding_norm, hidden_norm, projection;
  /// Each head of its `query` is a query and then a gate.
  LlamaWeights decoder;
  Value query_norm, key_norm, final_norm, vocabulary;
};
/// Qwen3.5's multi-token-prediction head. From `ids` [batch, length] and `hidden` [batch, length, width], it gives the
/// logits [batch, vocabulary] for the token after next.
FERRULE_API Value mtp_head(const Value& ids, const Value& hidden, const MtpWeights& weights,
                           const DecoderOptions& options, const std::string& label = "mtp_head");

}  // namespace ferrule::nn
