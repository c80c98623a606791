// Sampling without a sort. Top-k and top-p ask one question: how far down the ranks must one go to have gathered so
// much weight? Ranks and weights are integers, so that sums do not depend on their order.
#include "llm/sampler.hpp"

#include <cmath>

#include "nn/shapes.hpp"

namespace ferrule::llm {
namespace {

using nn::extent;

// As many as a logit has.
constexpr int rank_bits = 24;
constexpr double last_rank = (1 << rank_bits) - 1;
constexpr double likeliest_weight = 1 << 30;
// A token that is so many temperatures behind the likeliest has no weight.
constexpr double widest_gap = 21;
// Sums are taken over pieces of this many tokens first, to spread them over the device.
constexpr int piece = 1024;

Value as_i64(const Value& x) { return cast(x, DType::i64); }

/// The rows of a stage that a step takes `times` times, which is 0 or 1.
Value if_taken(const Value& x, Dim times, Dim rows) { return narrow(x, 0, 0, times * rows); }
/// The result of such a stage if it is taken.
Value or_else(const Value& result, const Value& otherwise) {
  return narrow(concat({result, otherwise}, 0), 0, 0, extent(otherwise, 0));
}

/// From [rows, vocabulary] to [rows, pieces, piece].
Value in_pieces(const Value& x, double fill) {
  const Dim pieces = (extent(x, 1) + (piece - 1)) / piece;
  return reshape(pad(x, 1, 0, pieces * piece - extent(x, 1), fill), {extent(x, 0), pieces, piece});
}

/// One piece of each row, as [rows, piece]. `numbers` is [rows, 1].
Value piece_at(const Value& pieces, const Value& numbers) {
  return gather_at(pieces, {pieces.graph().arange(extent(pieces, 0)), squeeze(numbers, 1)});
}

/// Over the last two axes.
Value total_of(const Value& weights) { return sum(sum(as_i64(weights), {-1}, true), {-2}, true); }

/// The least rank such that the tokens up to it weigh at least `target`. Each operand is [rows, pieces, piece].
Value least_bound(const Value& ranks, const Value& weights, const Value& target, int search_bits) {
  Graph graph = ranks.graph();
  const int candidates = (1 << search_bits) - 1;
  const Value steps = reshape(cast(graph.arange(candidates) + 1, DType::i32), {candidates, 1, 1});
  Value low = graph.scalar(0, DType::i32);
  for (int bit = rank_bits - search_bits; bit >= 0; bit -= search_bits) {
    const Value gathered =
        total_of(where(less(unsqueeze(ranks, 1), low + steps * (1 << bit)), unsqueeze(weights, 1), 0));
    low = low + sum(cast(less(gathered, unsqueeze(target, 1)), DType::i32), {1}, true) * (1 << bit);
  }
  return squeeze(low, 1);
}

/// The least whole number above a share of `total`.
Value share_of(const Value& total, const Value& share) {
  return as_i64(cast(total, DType::f64) * cast(share, DType::f64)) + 1;
}

/// Finds the piece first, and then the token in it.
Value draw(const Value& weights, const Value& uniform) {
  const Value sums = sum(as_i64(weights), {2});
  const Value target = share_of(sum(sums, {1}, true), uniform);
  const Value is_before = less(cumsum(sums, 1), target);
  const Value number =
      minimum(sum(as_i64(is_before), {1}, true), static_cast<double>(nn::fixed_extent(sums, 1, "the pieces") - 1));
  const Value rest = target - sum(where(is_before, sums, 0), {1}, true);
  return squeeze(number, 1) * piece + sum(as_i64(less(cumsum(as_i64(piece_at(weights, number)), 1), rest)), {1});
}

Value sample(const Value& scores, const Value& settings, const SamplerInputs& inputs, int search_bits) {
  const Dim rows = extent(inputs.sampling, 1);
  const auto setting = [&](SamplingField field) { return narrow(settings, 1, Int{field}, 1); };
  const auto limit = [&](SamplingField field, Dim times) {
    return unsqueeze(if_taken(setting(field), times, rows), -1);
  };
  const Value temperature = maximum(setting(sampling_temperature), 1e-20);
  const Value peak = max(scores, {1}, true);
  const Value gaps = peak - scores;
  const Value range = maximum(minimum(peak - min(scores, {1}, true), temperature * widest_gap), 1e-6);
  const Value ranks = in_pieces(cast(minimum(gaps / range * last_rank, last_rank), DType::i32), last_rank);
  Value weights = in_pieces(cast(exp(-gaps / temperature) * likeliest_weight, DType::i32), 0);
  const auto keep_up_to = [&](Dim times, const Value& counted, const Value& target) {
    const Value bound = least_bound(if_taken(ranks, times, rows), counted, target, search_bits);
    weights = where(less_equal(ranks, pad(bound, 0, 0, extent(scores, 0) - times * rows, last_rank)), weights, 0);
  };
  keep_up_to(inputs.cuts_top_k, reshape(scores.graph().scalar(1, DType::i32), {1, 1, 1}),
             as_i64(limit(sampling_top_k, inputs.cuts_top_k)));
  const Value counted = if_taken(weights, inputs.cuts_top_p, rows);
  keep_up_to(inputs.cuts_top_p, counted, share_of(total_of(counted), limit(sampling_top_p, inputs.cuts_top_p)));
  const Value least_weight = cast(unsqueeze(setting(sampling_min_p), -1) * likeliest_weight, DType::i32);
  return draw(where(less(weights, least_weight), 0, weights), setting(sampling_uniform));
}

/// With the penalties, the bias and the masks.
Value steered(const Value& logits, const SamplerInputs& inputs) {
  const Int vocabulary = nn::fixed_extent(logits, 1, "the vocabulary");
  const Value flat = reshape(logits, {extent(logits, 0) * vocabulary});
  const auto field = [&](int number) { return squeeze(narrow(inputs.adjustments, 1, number, 1), 1); };
  const Value before = gather(flat, inputs.adjusted);
  const Value adjusted =
      scatter(flat, inputs.adjusted, where(less(before, 0), before * field(0), before / field(0)) + field(1));

  const Dim masked = extent(inputs.masks, 0) * extent(inputs.masks, 1);
  const Value words =
      pad(reshape(inputs.masks, {masked, extent(inputs.masks, 2)}), 0, 0, extent(logits, 0) - masked, -1);
  const Value bits = shift_right(unsqueeze(words, -1), cast(logits.graph().arange(mask_word_bits), DType::i32)) & 1;
  const Value allowed = narrow(reshape(bits, {extent(logits, 0), extent(words, 1) * mask_word_bits}), 1, 0, vocabulary);
  return where(equal(allowed, 0), -INFINITY, reshape(adjusted, logits.shape()));
}

}  // namespace

SamplerInputs sampler_inputs(Graph& graph, const StepSizes<Dim>& sizes, Int vocabulary) {
  return {graph.input("adjusted", {"adjusted"}, DType::i64),
          graph.input("adjustments", {"adjusted", 2}),
          graph.input("masks", {"masks", sizes.wanted, mask_words(vocabulary)}, DType::i32),
          graph.input("sampling", {"samples", sizes.wanted, Int{sampling_fields}}),
          sizes.steers,
          sizes.cuts_top_k,
          sizes.cuts_top_p};
}

Value likeliest_tokens(const Value& logits) {
  Graph graph = logits.graph();
  const auto last = static_cast<double>(nn::fixed_extent(logits, 1, "the vocabulary") - 1);
  const Value start = argmax(max(in_pieces(logits, -INFINITY), {2}), 1, true) * piece;
  const Value candidates = gather_along(logits, minimum(start + graph.arange(piece), last), 1);
  return minimum(squeeze(start, 1) + argmax(candidates, 1), last);
}

Choices choose_tokens(const Value& logits, const SamplerInputs& inputs, int search_bits) {
  const Dim rows = extent(logits, 0);
  const auto last = static_cast<double>(nn::fixed_extent(logits, 1, "the vocabulary") - 1);
  const Value tokens = logits.graph().block("sampling", "sampling", [&] {
    const Value scores = steered(if_taken(logits, inputs.steers, rows), inputs);
    const Value likeliest = or_else(likeliest_tokens(scores), likeliest_tokens(logits));
    const Dim samples = extent(inputs.sampling, 0);
    const Value settings = reshape(inputs.sampling, {samples * rows, Int{sampling_fields}});
    const Value drawn = minimum(sample(if_taken(scores, samples, rows), settings, inputs, search_bits), last);
    const Value is_greedy = equal(squeeze(narrow(settings, 1, Int{sampling_temperature}, 1), 1), 0);
    return or_else(where(is_greedy, if_taken(likeliest, samples, rows), drawn), likeliest);
  });
  return {tokens, squeeze(gather_along(logits, unsqueeze(tokens, 1), 1), 1) -
                      log_sum_exp(log_sum_exp(in_pieces(logits, -INFINITY), {2}), {1})};
}

}  // namespace ferrule::llm
