// Rotary position embeddings, and the ways to stretch them over a longer context than that of the first training.
#pragma once

#include "llm/settings.hpp"

namespace ferrule::llm {

struct Rope {
  std::vector<double> frequencies;  ///< Of each pair of channels, in radians for each position.
  bool is_interleaved = false;      ///< Pairs 2i with 2i + 1, and not i with i + pairs.
  double magnitude = 1;             ///< Scales the channels that turn.
  /// LongRoPE: a sequence with more than `short_context` tokens has other frequencies, at all of its positions.
  std::vector<double> long_frequencies;
  Int short_context = 0;
  /// YaRN: how many tokens it reaches, and by how much latent attention sharpens its logits.
  Int stretched_context = 0;
  double latent_sharpening = 1;
  /// Llama 4: queries grow by this much with the logarithm of the number of such periods before them.
  double query_growth = 0;
  double growth_period = 0;

  bool operator==(const Rope&) const = default;
};

/// For a layer of this type, as `layer_types` has it.
Rope read_rope(const Settings& model, const std::string& layer_type, Int head_width);

}  // namespace ferrule::llm
