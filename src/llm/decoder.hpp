// The graph of one step of a language model: some new tokens of some sequences, given what the caches hold.
//
//   in   tokens     i64[batch, length]
//        starts     i64[batch]           the position of each row's first token
//        sizes      i64[5]               first, copies, span, wanted and shown
//        sampling   f32[sampled, batch, 4]   see sampler.hpp. `sampled` is 1 or 0
//        banks      i64[batch]           with recurrent layers: 1 forgets the last token of a step of two
//        seen       i64[batch, wanted, span]   with a repetition penalty: the tokens that it is for, some repeated
//        following  i64[batch, length]   with a prediction head: the token after each, or -1 for the likeliest
//   out  likeliest  i64[batch, wanted]   after each of the last `wanted` tokens
//        drawn      i64[sampled, batch]
//        logits     f32[batch, shown, vocabulary]
//        drafts     i64[batch, wanted]   with a prediction head: its guess for the token after the likeliest
//
// Row b continues the sequence in cache `first + b`. A single row may be written to `copies` caches from there on.
// Attention looks at the first `span` positions of a cache.
#pragma once

#include "llm/checkpoint.hpp"

namespace ferrule::llm {

/// What the program is built for.
struct Capacity {
  Int context;
  Int sequences;
  Int chunk;  ///< The most tokens in a row.
  bool speculates;
};

struct Numerics {
  DType cache_type;
  bool rounds_activations;
  int search_bits;
  /// Otherwise the second of the two products takes the activation as its epilogue.
  bool merges_gate_and_up;
};

/// With special cases for decoding.
Graph build_decoder(const Checkpoint& checkpoint, const Capacity& capacity, const Numerics& numerics);

}  // namespace ferrule::llm
