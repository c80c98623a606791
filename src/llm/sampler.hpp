// Chooses each next token, on the device. A step takes each stage for all of its rows or for none.
//
//   adjusted     i64[any]                          places in the logits, as row * vocabulary + token
//   adjustments  f32[any, 2]                       for each, a repetition penalty, and then what is added
//   masks        i32[0 or 1, wanted, words]        a bit for each token that is allowed
//   sampling     f32[0 or 1, wanted, sampling_fields]
//
// `StepSizes::steers` is 1 if any of these has elements, and `cuts_top_k` and `cuts_top_p` if any row needs that.
#pragma once

#include "ferrule/ops.hpp"
#include "llm/decoder.hpp"

namespace ferrule::llm {

enum SamplingField : std::uint8_t {
  sampling_temperature,
  sampling_top_k,  ///< The size of the vocabulary for none.
  sampling_top_p,
  sampling_min_p,
  sampling_uniform,  ///< A random number from 0 up to 1.
  sampling_fields,
};

constexpr Int mask_word_bits = 32;
inline Int mask_words(Int vocabulary) { return (vocabulary + mask_word_bits - 1) / mask_word_bits; }

struct SamplerInputs {
  Value adjusted, adjustments, masks, sampling;
  Dim steers, cuts_top_k, cuts_top_p;
};

SamplerInputs sampler_inputs(Graph& graph, const StepSizes<Dim>& sizes, Int vocabulary);

struct Choices {
  Value tokens, logprobs;
};

/// From `logits` [wanted, vocabulary]. Each round of its searches settles `search_bits` bits: more mean fewer kernels,
/// and more arithmetic.
Choices choose_tokens(const Value& logits, const SamplerInputs& inputs, int search_bits);

/// `argmax` of [rows, vocabulary], in steps that spread over a device.
Value likeliest_tokens(const Value& logits);

}  // namespace ferrule::llm
