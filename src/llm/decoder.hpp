// The graph of one step of a language model: some new tokens of some sequences, given what the caches hold.
//
// A step's tokens are one flat list, so that they share each product. The first are *rows*, each of which attends by
// itself and reads its pages where they lie. The others are pieces of prompts, which attend in *segments* of one
// length.
//
//   in   tokens                i64[rows + others, token_fields]
//        segments              i64[segments, segment_fields]
//        sizes                 i64[10]              see `StepSizes`
//        row_pages             i64[rows, any]       the pages that each attends to, and then the null page
//        segment_pages         i64[segments, any]
//        row_window_pages, segment_window_pages     the same for layers with a window, if there are any
//        copies                i64[any, 2, 2]       from and to, for each pool of pages. Only for a step of no tokens
//        wanted                i64[wanted]          the tokens after which another is chosen
//        and those of sampler.hpp
//   out  chosen                i64[wanted]
//        logprobs              f32[wanted]
//        logits                f32[shown, vocabulary]
//        drafts                i64[drafted]         a prediction head's guess for the token after the chosen one
//
// With sinks, each list of pages starts with the null page, whose first key stands for the sink.
#pragma once

#include "llm/capacity.hpp"

namespace ferrule::llm {

enum TokenField : std::uint8_t {
  token_id,
  token_position,
  /// Where its keys go in each pool of pages: the page times `page_size`, plus the place in it.
  token_slot,
  token_window_slot,
  /// Its position, counted from the first page that is listed for layers with a window.
  token_window_position,
  token_is_long,    ///< Whether its sequence has LongRoPE's second frequencies.
  token_following,  ///< The next token, or -1 - i for the one that is chosen for `wanted[i]`.
  token_place,      ///< If it is no row: its segment times the length of a segment, plus its place there.
  /// For a row: the slots of its recurrent states, before and after it.
  token_state_from,
  token_state_to,
  token_fields,
};

enum SegmentField : std::uint8_t {
  segment_first_token,
  segment_tokens,
  segment_state_from,
  segment_state_to,
  segment_fields
};

/// The length of a segment is a multiple of this. With recurrent layers it is a page.
constexpr Int segment_unit = 32;

template <class Size>
struct StepSizes {
  Size rows, others, segments;
  Size segment_units;  ///< After a segment's first.
  Size wanted, shown;
  /// With 2, the step is two rows of one sequence, the second of which is a draft.
  Size drafted;
  /// Each is 0 or 1. See sampler.hpp.
  Size steers, cuts_top_k, cuts_top_p;

  std::vector<Size> all() const {
    return {rows, others, segments, segment_units, wanted, shown, drafted, steers, cuts_top_k, cuts_top_p};
  }
};

/// With special cases for one row, for a draft and for copies.
Graph build_decoder(const Checkpoint& checkpoint, const Capacity& capacity, const Numerics& numerics);

}  // namespace ferrule::llm
