#include "llm/checkpoint.hpp"

#include "base/check.hpp"

namespace ferrule::llm {

// Only the heads of Qwen's hybrid models have been checked against their definition.
void find_prediction_head(Checkpoint& checkpoint, Int extra_layers) {
  Config& config = checkpoint.config;
  const Int layers = std::ssize(config.layers);
  config.has_prediction_head = config.attention.is_gated && config.layers.back().mixer == Mixer::attention &&
                               checkpoint.tensors.contains(fmt::format("blk.{}.nextn.eh_proj.weight", layers));
  for (Int layer = layers + (config.has_prediction_head ? 1 : 0); layer < layers + extra_layers; ++layer) {
    std::erase_if(checkpoint.tensors, [prefix = fmt::format("blk.{}.", layer)](const auto& entry) {
      return entry.first.starts_with(prefix);
    });
  }
}

}  // namespace ferrule::llm
