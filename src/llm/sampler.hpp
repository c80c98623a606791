#pragma once

#include "ferrule/ops.hpp"

namespace ferrule::llm {

/// The temperature, top-k (the size of the vocabulary for none), top-p, and a random number from 0 up to 1.
constexpr int sampling_fields = 4;

/// Lowers `logits` [a, b, vocabulary] at the tokens in `seen` [a, b, any], once however often a token is there.
Value penalize_repeats(const Value& logits, const Value& seen, double penalty);

/// `argmax` of [a, b, vocabulary], in steps that spread over a device.
Value likeliest_tokens(const Value& logits);

/// From `logits` [a, b, vocabulary] and `settings` [a, b, sampling_fields], gives tokens [a, b]. Each round of its
/// searches settles `search_bits` bits: more mean fewer kernels, and more arithmetic.
Value draw_tokens(const Value& logits, const Value& settings, int search_bits);

}  // namespace ferrule::llm
