// Language models, from token ids to token ids. Text is the Python package's job.
#pragma once

#include <chrono>

#include "ferrule/model.hpp"

namespace ferrule::llm {

using Tokens = std::vector<std::int64_t>;

struct LoadOptions {
  /// The most tokens in a sequence. 0 means what the model was trained for, up to 4096.
  std::int64_t context = 0;
  /// How many are generated at once, each with room for a whole context as far as memory allows. 0 means 16, or 4 with
  /// recurrent layers, that share the room of a few.
  std::int64_t sequences = 0;
  /// Uses a multi-token-prediction head, if there is one, while one greedy sequence runs alone.
  bool speculates = true;
  /// Otherwise a GPU computes in bf16 where `precision` is f32, products with quantized weights round their
  /// activations to 8 bits, and beside such weights a CPU keeps its cache in f16.
  bool keeps_f32 = false;
  Progress progress;
  /// The default of `Sampling::repetition_penalty`. By default it is what the model's files say.
  std::optional<double> repetition_penalty;
  /// A folder that PEFT saved a LoRA adapter in. Empty means none.
  std::filesystem::path adapter;
  /// Rounds float weights as they are loaded, to one of llama.cpp's mixes such as "Q4_K_M", or to "FP8".
  std::string quantize;
  /// "f32", "f16", "bf16" or "q8_0". Empty leaves it to the precision.
  std::string kv_cache_type;
  /// How many tokens the cache holds for all sequences together. 0 leaves it to `sequences`.
  std::int64_t cache_tokens = 0;
};

/// The penalties and the bias apply first, then the temperature, top-k, top-p and min-p.
struct Sampling {
  std::int64_t max_tokens = 256;
  double temperature = 0;  ///< 0 always takes the likeliest token.
  std::int64_t top_k = 0;  ///< 0 keeps all. Ties with the last one are kept too.
  double top_p = 1;
  std::optional<std::uint64_t> seed;
  std::optional<Tokens> stop_tokens;  ///< By default the model's own. They are not given out.
  double min_p = 0;                   ///< Drops the tokens that are less likely than this share of the likeliest.
  /// Divides the positive logits of the tokens in the prompt and after it, and multiplies their negative ones.
  std::optional<double> repetition_penalty;
  double presence_penalty = 0;   ///< Is taken from the logit of each token that has been generated...
  double frequency_penalty = 0;  ///< ...and this for each time that it has.
  std::map<std::int64_t, double> logit_bias;
  std::int64_t top_logprobs = 0;  ///< How many of the likeliest tokens to list beside each.
  /// Each token then waits for `Generation::allow`.
  bool is_constrained = false;
};

/// Log-probabilities are the model's own, before any of `Sampling` applies.
struct Token {
  std::size_t prompt;  ///< The position of the prompt that it continues.
  std::int64_t id;
  float logprob = 0;
  std::vector<std::pair<std::int64_t, float>> top_logprobs;
};

enum class FinishReason : std::uint8_t {
  none,  ///< It has not finished.
  stop,
  length,  ///< It has reached `max_tokens`, or the end of the context.
  cancelled,
};

struct Statistics {
  std::int64_t prompt_tokens = 0;
  std::int64_t computed_prompt_tokens = 0;  ///< The others were in the cache.
  std::int64_t generated_tokens = 0;
  std::int64_t drafts = 0;
  std::int64_t accepted_drafts = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

/// Of a model, at one moment.
struct Usage {
  std::int64_t running = 0;
  std::int64_t waiting = 0;
  std::int64_t pages = 0;
  std::int64_t used_pages = 0;   ///< By running sequences. The others are free, or hold prefixes until they are needed.
  std::int64_t preemptions = 0;  ///< How often a sequence has had to give up its pages, so far.
};

class Scheduler;
struct Job;

/// Work in progress, which ends when its last copy goes. It pauses while many of its tokens have not been taken.
class FERRULE_API Generation {
 public:
  /// Runs the model, or waits for the thread that does, until there are new tokens. None means the end.
  std::vector<Token> next();
  /// The new tokens, without waiting.
  std::vector<Token> take();
  /// Whether all has been generated and taken.
  bool is_over() const;
  FinishReason finish_reason(std::size_t prompt = 0) const;
  Statistics statistics() const;
  /// For a constrained generation: the next token is one whose bit is set. Token t has bit t % 32 of word t / 32.
  void allow(std::vector<std::uint32_t> mask, std::size_t prompt = 0);
  /// Ends one prompt, or all, and gives their pages back.
  void cancel(std::optional<std::size_t> prompt = std::nullopt);
  /// Among those of its model.
  std::uint64_t number() const;

 private:
  Generation(std::shared_ptr<Scheduler> scheduler, std::shared_ptr<Job> job);
  std::shared_ptr<Scheduler> scheduler_;
  std::shared_ptr<Job> job_;
  friend class LanguageModel;
};

/// Any number of threads may use it at once. Their sequences share each step of the model.
class FERRULE_API LanguageModel {
 public:
  /// `path` is a GGUF file, a folder with config.json and safetensors, or an artifact that `save` wrote.
  explicit LanguageModel(const std::filesystem::path& path, const CompileOptions& options = CompileOptions::from_env(),
                         const LoadOptions& loading = {});

  /// f32[tokens, vocabulary], from an empty cache.
  Tensor logits(const Tokens& tokens) const;
  /// What a prompt has in common with the cache, or with the other prompts, is not computed again.
  Generation generate(std::vector<Tokens> prompts, const Sampling& sampling = {}) const;
  /// Forgets the prefixes that the cache holds.
  void reset() const;
  Usage usage() const;

  /// For a server: from now on the model runs on a thread of its own, whenever there is work.
  void run_in_background() const;
  /// The numbers of the generations that have had new tokens, or have ended, since the last call. It waits for some.
  std::vector<std::uint64_t> wait_for_news(std::chrono::duration<double> timeout) const;

  /// JSON with the architecture, the sizes, the stop tokens, and what the model's files say about its tokenizer.
  const std::string& description() const;
  /// The compiled program, for its report, or to save it.
  const Model& model() const;

 private:
  std::shared_ptr<Scheduler> scheduler_;
};

}  // namespace ferrule::llm
