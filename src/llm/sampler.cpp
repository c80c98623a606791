// Sampling without a sort. Top-k, top-p and the draw itself all ask one question: how far along some order must one go
// to have gathered so much weight? Keys and weights are integers, so that sums do not depend on their order.
#include "llm/sampler.hpp"

#include <cmath>

#include "nn/shapes.hpp"

namespace ferrule::llm {
namespace {

// As many as a logit has, and more than any vocabulary needs.
constexpr int key_bits = 24;
constexpr double likeliest_weight = 1 << 30;
// Sums are taken over pieces of this many tokens first, to spread them over the device.
constexpr int piece = 1024;

Value as_i64(const Value& x) { return cast(x, DType::i64); }

/// From [a, b, vocabulary] to [a, b, 1, pieces, piece].
Value in_pieces(const Value& x, double fill) {
  const Dim pieces = (nn::extent(x, 2) + (piece - 1)) / piece;
  return reshape(pad(x, 2, 0, pieces * piece - nn::extent(x, 2), fill),
                 {nn::extent(x, 0), nn::extent(x, 1), 1, pieces, piece});
}

/// From [a, b, any, pieces, piece] to [a, b, any, 1, 1].
Value total_of(const Value& weights) { return sum(sum(as_i64(weights), {4}, true), {3}, true); }

/// The least key such that the tokens up to it weigh at least `target`.
Value least_bound(const Value& keys, const Value& weights, const Value& target, int search_bits) {
  const int candidates = (1 << search_bits) - 1;
  const Value steps = reshape(cast(keys.graph().arange(candidates) + 1, DType::i32), {candidates, 1, 1});
  Value low = keys.graph().scalar(0, DType::i32);
  for (int bit = key_bits - search_bits; bit >= 0; bit -= search_bits) {
    const Value gathered = total_of(where(less(keys, low + steps * (1 << bit)), weights, 0));
    low = low + sum(cast(less(gathered, target), DType::i32), {2}, true) * (1 << bit);
  }
  return low;
}

}  // namespace

Value penalize_repeats(const Value& logits, const Value& seen, double penalty) {
  Graph graph = logits.graph();
  const Value a = unsqueeze(unsqueeze(graph.arange(nn::extent(logits, 0)), -1), -1);
  const Value b = unsqueeze(graph.arange(nn::extent(logits, 1)), -1);
  const Value before = gather_at(logits, {a, b, seen});
  return scatter_at(logits, {a, b, seen}, where(less(before, 0), before * penalty, before / penalty));
}

Value likeliest_tokens(const Value& logits) {
  Graph graph = logits.graph();
  const Dim a = nn::extent(logits, 0);
  const Dim b = nn::extent(logits, 1);
  const std::int64_t vocabulary = nn::fixed_extent(logits, 2, "the vocabulary");
  const Value start = argmax(max(in_pieces(logits, -INFINITY), {4}), 3) * piece;
  const Value rows = reshape(graph.arange(a * b), {a, b, 1}) * static_cast<double>(vocabulary);
  const Value candidates = gather(reshape(logits, {a * b * vocabulary}),
                                  rows + minimum(start + graph.arange(piece), static_cast<double>(vocabulary - 1)));
  return squeeze(start, 2) + argmax(candidates, 2);
}

Value draw_tokens(const Value& logits, const Value& settings, int search_bits) {
  Graph graph = logits.graph();
  const Dim a = nn::extent(logits, 0);
  const Dim b = nn::extent(logits, 1);
  const std::int64_t vocabulary = nn::fixed_extent(logits, 2, "the vocabulary");
  const std::int64_t pieces = (vocabulary + piece - 1) / piece;
  const auto setting = [&](int field) { return narrow(settings, 2, field, 1); };
  const auto share_of = [&](const Value& weights, int field) {
    return as_i64(cast(total_of(weights), DType::f64) * reshape(cast(setting(field), DType::f64), {a, b, 1, 1, 1})) + 1;
  };

  return graph.block("sampling", "sampling", [&] {
    constexpr double last_key = (1 << key_bits) - 1;
    const Value peak = max(logits, {2}, true);
    const Value gaps = peak - logits;
    const Value range = maximum(peak - min(logits, {2}, true), 1e-6);
    const Value ranks = in_pieces(cast(minimum(gaps / range * last_key, last_key), DType::i32), last_key);
    Value weights = in_pieces(cast(exp(-gaps / setting(0)) * likeliest_weight, DType::i32), 0);
    const auto keep_up_to = [&](const Value& bound) { weights = where(less_equal(ranks, bound), weights, 0); };
    keep_up_to(
        least_bound(ranks, graph.scalar(1, DType::i32), reshape(as_i64(setting(1)), {a, b, 1, 1, 1}), search_bits));
    keep_up_to(least_bound(ranks, weights, share_of(weights, 2), search_bits));
    const Value ids = reshape(cast(graph.arange(pieces * piece), DType::i32), {pieces, piece});
    return as_i64(reshape(least_bound(ids, weights, share_of(weights, 3), search_bits), {a, b}));
  });
}

}  // namespace ferrule::llm
