// The parts of a decoder layer. Where its weights come from, and how its keys and values are cached, is the caller's
// choice: the public blocks take plain matrices, and `src/llm` merges and quantizes them.
#pragma once

#include "nn/shapes.hpp"

namespace ferrule::nn {

using Layer = std::function<Value(const Value&)>;

inline Value scaled_rms_norm(const Value& x, const Value& gain, double epsilon) {
  return ferrule::rms_norm(x, epsilon) * gain;
}

/// What SwiGLU makes of its two projections, before the last one.
inline Value silu_gated(const Value& gate, const Value& up) { return silu(gate) * up; }

/// [batch, length, heads * width] becomes [batch, length, heads, width], and back.
Value as_heads(const Value& x, std::int64_t heads);
Value as_channels(const Value& x);

struct Qkv {
  Value q, k, v;
};

struct SelfAttention {
  std::int64_t heads;
  std::int64_t kv_heads;
  /// Each head of the query's projection is then a query and a gate, whose sigmoid scales the head's result.
  bool is_gated = false;
  /// Of each head. They may be empty.
  Layer query_norm = nullptr;
  Layer key_norm = nullptr;
  Value positions;  ///< They broadcast to [batch, length].
  RopeOptions rope;
  /// Caches the rotated keys and the values, and attends. Its operands and result are [batch, length, heads, width].
  std::function<Value(const Qkv&)> attend;
};
/// All between the projections of the input and that of the output. Both sides are [batch, length, heads * width].
Value self_attention(const Qkv& projected, const SelfAttention& attention);

/// Each half is a residual branch that starts with a norm.
struct DecoderLayer {
  Layer mixer_norm;
  Layer mixer;  ///< Attention, or a recurrent layer.
  Layer mlp_norm;
  Layer mlp;
};
Value decoder_layer(const Value& x, const DecoderLayer& layer);

}  // namespace ferrule::nn
