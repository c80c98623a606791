// The blocks of a transformer decoder.
#include <cmath>

#include "nn/shapes.hpp"

namespace ferrule::nn {
namespace {

using Layer = std::function<Value(const Value&)>;

Value scaled_rms_norm(const Value& x, const Value& gain, double epsilon) {
  return ferrule::rms_norm(x, epsilon) * gain;
}

/// [batch, length, heads * width] becomes [batch, length, heads, width], and back.
Value as_heads(const Value& x, std::int64_t heads) {
  const std::int64_t width = fixed_extent(x, 2, "the width");
  if (heads < 1 || width % heads != 0) fail("a width of {} cannot be split into {} heads", width, heads);
  return reshape(x, {extent(x, 0), extent(x, 1), heads, width / heads});
}

Value as_channels(const Value& x) { return reshape(x, {extent(x, 0), extent(x, 1), extent(x, 2) * extent(x, 3)}); }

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
Value self_attention(const Qkv& projected, const SelfAttention& attention) {
  const auto rotated = [&](const Value& heads, const Layer& norm) {
    return rope(norm ? norm(heads) : heads, unsqueeze(attention.positions, -1), attention.rope);
  };
  const Value query_and_gate = as_heads(projected.q, attention.heads);
  const Dim width = extent(query_and_gate, -1) / (attention.is_gated ? 2 : 1);
  Value mixed = attention.attend({.q = rotated(narrow(query_and_gate, -1, 0, width), attention.query_norm),
                                  .k = rotated(as_heads(projected.k, attention.kv_heads), attention.key_norm),
                                  .v = as_heads(projected.v, attention.kv_heads)});
  if (attention.is_gated) mixed = mixed * sigmoid(slice(query_and_gate, -1, width));
  return as_channels(mixed);
}

Layer norm_by(const Value& gain, const DecoderOptions& options) {
  return [gain, epsilon = options.epsilon](const Value& x) { return scaled_rms_norm(x, gain, epsilon); };
}

/// Swaps [batch, length, heads, width] with [batch, heads, length, width].
Value swap_heads_and_length(const Value& x) { return transpose(x, {0, 2, 1, 3}); }

/// Causal attention over the sequence `x`, and over the cache too if there is one.
SelfAttention causal_attention(const Value& x, const DecoderOptions& options, const std::string& label) {
  Graph graph = x.graph();
  const Dim length = extent(x, 1);
  SelfAttention attention{.heads = options.heads,
                          .kv_heads = options.kv_heads == 0 ? options.heads : options.kv_heads,
                          .positions = graph.arange(length),
                          .rope = options.rope};
  const std::int64_t capacity = options.cache_capacity;
  if (capacity <= 0) {
    attention.attend = [](const Qkv& heads) {
      return swap_heads_and_length(ferrule::attention(swap_heads_and_length(heads.q), swap_heads_and_length(heads.k),
                                                      swap_heads_and_length(heads.v), {.causal = true}));
    };
    return attention;
  }
  const Value start = graph.state(label + ".position", {}, DType::i64);
  graph.update(start, start + graph.size(length));
  attention.positions = start + attention.positions;
  const auto cached = [=](const char* name, const Value& fresh) {
    const std::vector<Dim> shape{extent(fresh, 0), extent(fresh, 2), capacity, extent(fresh, 3)};
    const Value cache = fresh.graph().state(label + name, shape, fresh.dtype());
    const Value written = update_slice(cache, swap_heads_and_length(fresh), start, 2);
    fresh.graph().update(cache, written);
    return written;
  };
  const Value is_seen = less_equal(graph.arange(capacity), unsqueeze(attention.positions, 1));
  attention.attend = [=](const Qkv& heads) {
    const Value keys = cached(".keys", heads.k);
    const Value values = cached(".values", heads.v);
    return swap_heads_and_length(ferrule::attention(swap_heads_and_length(heads.q), keys, values, {.mask = is_seen}));
  };
  return attention;
}

Qkv project(const Value& x, const LlamaWeights& weights) {
  return {matmul(x, weights.query), matmul(x, weights.key), matmul(x, weights.value)};
}

Value feed_forward(const Value& x, const SwiGluWeights& weights) {
  const Value gate = matmul(x, weights.gate);
  return matmul(silu(gate) * matmul(x, weights.up), weights.down);
}

}  // namespace

Value rope(const Value& x, const Value& positions, const RopeOptions& options) {
  const std::int64_t width = fixed_extent(x, -1, "rope: the width");
  const std::int64_t rotated = options.rotated == 0 ? width : options.rotated;
  if (rotated <= 0 || rotated > width || rotated % 2 != 0)
    fail("rope: cannot rotate {} of {} channels in pairs", rotated, width);
  if (!(options.base > 0)) fail("rope: the base must be positive, not {}", options.base);
  const std::int64_t pairs = rotated / 2;
  if (!options.divisors.empty() && std::ssize(options.divisors) != pairs)
    fail("rope: there are {} divisors for {} pairs", options.divisors.size(), pairs);
  const Tensor frequencies(DType::f32, {pairs});
  for (std::int64_t i = 0; i < pairs; ++i) {
    frequencies.values<float>()[i] =
        static_cast<float>(std::pow(options.base, -static_cast<double>(i) / static_cast<double>(pairs)) /
                           (options.divisors.empty() ? 1 : options.divisors[i]));
  }
  const Value angles = unsqueeze(cast(positions, DType::f32), -1) * x.graph().constant(frequencies);
  const Value cosines = cos(angles) * options.magnitude;
  return rotate_pairs(x, cosines, sin(angles) * options.magnitude, options.is_interleaved);
}

Value swiglu(const Value& x, const SwiGluWeights& weights, const std::string& label) {
  return x.graph().block(label, "swiglu", [&] { return feed_forward(x, weights); });
}

Value attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options,
                const std::string& label) {
  return q.graph().block(label, "attention", [&] { return ferrule::attention(q, k, v, options); });
}

Value llama_block(const Value& x, const LlamaWeights& weights, const DecoderOptions& options,
                  const std::string& label) {
  expect_axes(x, 3, label, "x must be [batch, length, width]");
  return x.graph().block(label, "llama_block", [&] {
    const Qkv projected = project(scaled_rms_norm(x, weights.attention_norm, options.epsilon), weights);
    const Value mixed = x + matmul(self_attention(projected, causal_attention(x, options, label)), weights.output);
    return mixed + feed_forward(scaled_rms_norm(mixed, weights.mlp_norm, options.epsilon), weights.mlp);
  });
}

Value mtp_head(const Value& ids, const Value& hidden, const MtpWeights& weights, const DecoderOptions& options,
               const std::string& label) {
  expect_axes(hidden, 3, label, "hidden must be [batch, length, width]");
  const LlamaWeights& decoder = weights.decoder;
  const auto normed = [&](const Value& x, const Value& gain) { return scaled_rms_norm(x, gain, options.epsilon); };
  return hidden.graph().block(label, "mtp_head", [&] {
    const Value tokens = normed(gather(weights.embedding, ids), weights.embedding_norm);
    const Value c = matmul(concat({tokens, normed(hidden, weights.hidden_norm)}, -1), weights.projection);
    SelfAttention attention = causal_attention(c, options, label);
    attention.is_gated = true;
    attention.query_norm = norm_by(weights.query_norm, options);
    attention.key_norm = norm_by(weights.key_norm, options);
    const Value mixed = self_attention(project(normed(c, decoder.attention_norm), decoder), attention);

    // Positions no longer mix, so only the last one needs the rest.
    const auto last = [](const Value& sequence) {
      return gather(sequence, sequence.graph().scalar(-1, DType::i64), 1);
    };
    Value h = last(c) + matmul(last(mixed), decoder.output);
    h = h + feed_forward(normed(h, decoder.mlp_norm), decoder.mlp);
    return matmul(normed(h, weights.final_norm), weights.vocabulary);
  });
}

}  // namespace ferrule::nn
