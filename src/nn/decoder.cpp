// The blocks of a transformer decoder.
#include <cmath>

#include "nn/shapes.hpp"

namespace ferrule::nn {
namespace {

Value normed(const Value& x, const Value& gain, const DecoderOptions& options) {
  return ferrule::rms_norm(x, options.epsilon) * gain;
}

/// [batch, length, heads * width] becomes [batch, heads, length, width].
Value split_heads(const Value& x, std::int64_t heads) {
  const std::int64_t width = fixed_extent(x, 2, "the width");
  if (heads < 1 || width % heads != 0) fail("a width of {} cannot be split into {} heads", width, heads);
  return transpose(reshape(x, {extent(x, 0), extent(x, 1), heads, width / heads}), {0, 2, 1, 3});
}

Value merge_heads(const Value& x) {
  return reshape(transpose(x, {0, 2, 1, 3}), {extent(x, 0), extent(x, 2), extent(x, 1) * extent(x, 3)});
}

std::int64_t kv_heads(const DecoderOptions& options) {
  return options.kv_heads == 0 ? options.heads : options.kv_heads;
}

/// Rotates queries and keys to their positions, and attends causally, to the cache too if there is one.
Value self_attention(const Value& q, const Value& k, const Value& v, const DecoderOptions& options,
                     const std::string& label) {
  Graph graph = q.graph();
  const Dim length = extent(q, 2);
  if (options.cache_capacity <= 0) {
    const Value positions = graph.arange(length);
    return ferrule::attention(rope(q, positions, options.rope), rope(k, positions, options.rope), v, {.causal = true});
  }
  const Value start = graph.state(label + ".position", {}, DType::i64);
  graph.update(start, start + graph.size(length));
  const Value positions = start + graph.arange(length);
  const auto cached = [&](const char* name, const Value& fresh) {
    const Value cache = graph.state(
        label + name, {extent(fresh, 0), extent(fresh, 1), options.cache_capacity, extent(fresh, 3)}, fresh.dtype());
    const Value written = update_slice(cache, fresh, start, 2);
    graph.update(cache, written);
    return written;
  };
  const Value keys = cached(".keys", rope(k, positions, options.rope));
  const Value is_seen = less_equal(graph.arange(options.cache_capacity), unsqueeze(positions, 1));
  return ferrule::attention(rope(q, positions, options.rope), keys, cached(".values", v), {.mask = is_seen});
}

Value feed_forward(const Value& x, const SwiGluWeights& weights) {
  return matmul(silu(matmul(x, weights.gate)) * matmul(x, weights.up), weights.down);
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

  // With each pair along an axis of its own, a channel's partner is a view, and the rotation is one elementwise op.
  const int pair_axis = options.is_interleaved ? -1 : -2;
  std::vector<Dim> shape = x.shape();
  shape.back() = rotated;
  std::vector<Dim> paired_shape = shape;
  paired_shape.back() = pairs;
  paired_shape.insert(paired_shape.end() + pair_axis + 1, 2);
  const Value paired = reshape(slice(x, -1, 0, rotated), paired_shape);
  const Value partners = slice(paired, pair_axis, std::nullopt, std::nullopt, -1);
  const Value sides = x.graph().arange(2);
  const Value is_first = equal(options.is_interleaved ? sides : unsqueeze(sides, -1), 0);
  const auto spread = [&](const Value& per_pair) {
    return cast(unsqueeze(per_pair * options.magnitude, pair_axis), x.dtype());
  };
  const Value turned =
      reshape(paired * spread(cos(angles)) + where(is_first, -partners, partners) * spread(sin(angles)), shape);
  return rotated == width ? turned : concat({turned, slice(x, -1, rotated, width)}, -1);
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
    const Value n = normed(x, weights.attention_norm, options);
    const Value q = split_heads(matmul(n, weights.query), options.heads);
    const Value k = split_heads(matmul(n, weights.key), kv_heads(options));
    const Value v = split_heads(matmul(n, weights.value), kv_heads(options));
    const Value h = x + matmul(merge_heads(self_attention(q, k, v, options, label)), weights.output);
    return h + feed_forward(normed(h, weights.mlp_norm, options), weights.mlp);
  });
}

Value mtp_head(const Value& ids, const Value& hidden, const MtpWeights& weights, const DecoderOptions& options,
               const std::string& label) {
  expect_axes(hidden, 3, label, "hidden must be [batch, length, width]");
  const LlamaWeights& decoder = weights.decoder;
  return hidden.graph().block(label, "mtp_head", [&] {
    const Value tokens = normed(gather(weights.embedding, ids), weights.embedding_norm, options);
    const Value c = matmul(concat({tokens, normed(hidden, weights.hidden_norm, options)}, -1), weights.projection);
    const Value x = normed(c, decoder.attention_norm, options);
    const Value query_and_gate = split_heads(matmul(x, decoder.query), options.heads);
    const Dim width = extent(query_and_gate, 3) / 2;
    const Value q = normed(slice(query_and_gate, 3, 0, width), weights.query_norm, options);
    const Value k = normed(split_heads(matmul(x, decoder.key), kv_heads(options)), weights.key_norm, options);
    const Value v = split_heads(matmul(x, decoder.value), kv_heads(options));
    const Value mixed =
        self_attention(q, k, v, options, label) * sigmoid(slice(query_and_gate, 3, width, std::nullopt));

    // Positions no longer mix, so only the last one needs the rest.
    const auto last = [](const Value& sequence) {
      return gather(sequence, sequence.graph().scalar(-1, DType::i64), 1);
    };
    Value h = last(c) + matmul(last(merge_heads(mixed)), decoder.output);
    h = h + feed_forward(normed(h, decoder.mlp_norm, options), decoder.mlp);
    return matmul(normed(h, weights.final_norm, options), weights.vocabulary);
  });
}

}  // namespace ferrule::nn
