// Language models, from token ids to token ids. Text is the Python package's job.
#pragma once

#include "ferrule/model.hpp"

namespace ferrule::llm {

using Tokens = std::vector<std::int64_t>;

struct LoadOptions {
  /// The most tokens in a sequence. 0 means what the model was trained for, up to 4096.
  std::int64_t context = 0;
  /// How many are generated at once. Each has a cache of its own.
  std::int64_t sequences = 1;
  /// Uses a multi-token-prediction head, if there is one, for the greedy generation of one sequence.
  bool speculates = true;
  /// Otherwise a GPU computes in bf16 where `precision` is f32, products with quantized weights round their
  /// activations to 8 bits, and beside such weights a CPU keeps its cache in f16.
  bool keeps_f32 = false;
  Progress progress;
  /// Above 1, tokens that a sequence already has become less likely. By default it is what the model's files say.
  std::optional<double> repetition_penalty;
  /// A folder that PEFT saved a LoRA adapter in, for a model that is a Hugging Face folder. Empty means none.
  std::filesystem::path adapter;
};

struct Sampling {
  std::int64_t max_tokens = 256;
  double temperature = 0;  ///< 0 always takes the likeliest token.
  std::int64_t top_k = 0;  ///< 0 keeps all. Ties with the last one are kept too.
  double top_p = 1;        ///< Applies to what `top_k` has kept.
  std::optional<std::uint64_t> seed;
  std::optional<Tokens> stop_tokens;  ///< By default the model's own. They are not given out.
};

struct Token {
  std::size_t prompt;  ///< The position of the prompt that it continues.
  std::int64_t id;
};

struct Statistics {
  std::int64_t prompt_tokens = 0;
  std::int64_t computed_prompt_tokens = 0;  ///< The others were in a cache, or shared with another prompt.
  std::int64_t generated_tokens = 0;
  std::int64_t drafts = 0;
  std::int64_t accepted_drafts = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

class Engine;
class Batch;

/// Work in progress. It lasts until its model is given other work.
class FERRULE_API Generation {
 public:
  /// Runs the model until there are new tokens. None means the end: each sequence has met a stop token, `max_tokens` or
  /// the end of the context.
  std::vector<Token> next();
  const Statistics& statistics() const;

 private:
  explicit Generation(std::shared_ptr<Batch> batch) : batch_(std::move(batch)) {}
  std::shared_ptr<Batch> batch_;
  friend class LanguageModel;
};

class FERRULE_API LanguageModel {
 public:
  /// `path` is a GGUF file, a folder with config.json and safetensors, or an artifact that `save` wrote.
  explicit LanguageModel(const std::filesystem::path& path, const CompileOptions& options = CompileOptions::from_env(),
                         const LoadOptions& loading = {});

  /// f32[tokens, vocabulary], from an empty cache.
  Tensor logits(const Tokens& tokens) const;
  /// What a prompt has in common with the cache, or with the other prompts, is not computed again.
  Generation generate(std::vector<Tokens> prompts, const Sampling& sampling = {}) const;
  /// Forgets what the caches hold.
  void reset() const;

  /// JSON with the architecture, the sizes, the stop tokens, and what the model's files say about its tokenizer.
  const std::string& description() const;
  /// The compiled program, for its report, or to save it.
  const Model& model() const;

 private:
  std::shared_ptr<Engine> engine_;
};

}  // namespace ferrule::llm
