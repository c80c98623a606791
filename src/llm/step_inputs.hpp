// Lays a step's work out as the inputs of the program in decoder.hpp.
#pragma once

#include "llm/decoder.hpp"
#include "llm/page_cache.hpp"

namespace ferrule::llm {

/// Whether a sequence's next tokens are rows. On a CPU a token is always computed in the same way, to the same bits.
bool goes_in_rows(const Description& description, const Sequence& sequence);

struct StepInputs {
  std::vector<Tensor> tensors;
  std::vector<Work*> wanted;  ///< Whose each choice is.
};

StepInputs inputs_for(const Description& description, const PageCache& cache, std::span<Work> step);
/// For a step that only copies the pages that this one needs. Empty if it needs none.
std::vector<Tensor> copies_for(const Description& description, const PageCache& cache, std::span<Work> step);

}  // namespace ferrule::llm
