// A language model as its files describe it. Both kinds of file end up with GGUF's names for the tensors.
#pragma once

#include "base/block_format.hpp"
#include "llm/config.hpp"

namespace ferrule::llm {

struct Stored {
  Ints shape;
  std::optional<BlockFormat> format;
  /// Elements in that shape, or the bytes of the format's blocks, or floats that are to be rounded to them.
  Tensor data;
  bool is_transposed = false;  ///< The last two axes of `data` are.
  std::string name_in_file;
};

/// A layer `x` has "x.weight", and may have "x.bias", and:
///
///   x.scale           A factor of its results: one, or one for each output or each expert.
///   x.square_scales   For 8-bit floats, a factor for each square of them.
///   x.order           The input that each column of its weights meets.
///   x.lora_a, x.lora_b and x.lora_scale
///
/// Experts are stacked in "x.weight", or else are the layers "x.0", "x.1" and so on.
using StoredTensors = std::map<std::string, Stored>;

struct Checkpoint {
  Config config;
  StoredTensors tensors;
  Json tokenizer;
  const Json* family = nullptr;
  bool is_gguf = false;
  /// A folder's `quantization_config`, or null.
  Json quantization;
};

Checkpoint read_gguf(const std::filesystem::path& path);
Checkpoint read_hugging_face(const std::filesystem::path& folder);
/// Adds a LoRA adapter that PEFT saved.
void add_adapter(Checkpoint& checkpoint, const std::filesystem::path& folder);

/// Notes whether the layer after the last is a prediction head that can be used, and drops the other `extra_layers`.
void find_prediction_head(Checkpoint& checkpoint, Int extra_layers);

}  // namespace ferrule::llm
