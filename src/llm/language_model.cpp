// The public classes: they load a model, check what callers give, and hand it to the scheduler.
#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "codegen/backend.hpp"
#include "llm/mixes.hpp"
#include "llm/quantized_folders.hpp"
#include "llm/sampler.hpp"
#include "llm/scheduler.hpp"

namespace ferrule::llm {
namespace {

constexpr Int max_top_logprobs = 20;
// Larger ones could make a logit overflow.
constexpr double max_penalty = 1e9;

std::unique_ptr<Engine> load_artifact(const std::filesystem::path& path, const CompileOptions& options,
                                      const LoadOptions& loading) {
  for (const auto& [name, is_set] : {std::pair("adapter", !loading.adapter.empty()),
                                     {"quantize", !loading.quantize.empty()},
                                     {"kv_cache_type", !loading.kv_cache_type.empty()},
                                     {"cache_tokens", loading.cache_tokens != 0}}) {
    if (is_set) fail<OptionError>("{} is compiled already, and takes no {}", path.string(), name);
  }
  const Model model = load(path, options);
  Description description(Json::parse(model.metadata()).value("notes", ""));
  const Capacity& fixed = description.capacity;
  if ((loading.context != 0 && loading.context != fixed.context) ||
      (loading.sequences > 1 && loading.sequences != fixed.sequences) || (!loading.speculates && fixed.speculates)) {
    fail<OptionError>("{} was saved with context {}, {} sequences and speculation {}, which cannot be changed",
                      path.string(), fixed.context, fixed.sequences, fixed.speculates ? "on" : "off");
  }
  if (loading.sequences == 1) description.capacity.sequences = 1;
  if (loading.repetition_penalty) description.repetition.penalty = *loading.repetition_penalty;
  return (description.version == 1 ? make_slot_engine : make_paged_engine)(model, std::move(description));
}

std::unique_ptr<Engine> compile_checkpoint(const std::filesystem::path& path, CompileOptions options,
                                           const LoadOptions& loading) {
  const std::string mix = loading.quantize.empty() ? "" : mix_named(loading.quantize);
  Checkpoint checkpoint = std::filesystem::is_directory(path) ? read_hugging_face(path) : read_gguf(path);
  if (!loading.adapter.empty()) add_adapter(checkpoint, loading.adapter);
  if (loading.repetition_penalty) checkpoint.config.repetition.penalty = *loading.repetition_penalty;
  const auto is_float_layer = [](const auto& entry) {
    return entry.first.starts_with("blk.") && can_be_quantized(entry.first, entry.second);
  };
  if (!mix.empty() && std::ranges::none_of(checkpoint.tensors, is_float_layer))
    fail<OptionError>("quantize needs layers of floats with a multiple of {} inputs, and {} has none", slab_size,
                      path.string());
  const bool is_on_gpu = options.device() != Device();
  if (is_on_gpu && !loading.keeps_f32 && options.precision() == Precision::f32) options.precision(Precision::bf16);
  const passes::Traits traits = codegen::make_backend(options)->traits();
  return prefixing_errors(path.string() + ": ", [&] {
    if (!mix.empty()) apply_mix(checkpoint, mix);
    const Numerics numerics = numerics_for(checkpoint, options, loading, traits);
    const Capacity capacity = capacity_for(checkpoint, options, loading, numerics, traits);
    lay_rows_together(checkpoint);
    repack_quantized_layers(checkpoint, numerics.multiplies_f8);
    Graph graph = build_decoder(checkpoint, capacity, numerics);
    const std::string notes = Description::notes_for(checkpoint, capacity, is_on_gpu);
    graph.set_notes(notes);
    return make_paged_engine(compile(graph, options, loading.progress), Description(notes));
  });
}

constexpr const char* repetition_rule = "must be above 0, from 1e-9 to 1e9";
bool is_repetition_penalty(double penalty) { return penalty >= 1 / max_penalty && penalty <= max_penalty; }

std::unique_ptr<Engine> engine_for(const std::filesystem::path& path, const CompileOptions& options,
                                   const LoadOptions& loading) {
  if (const double penalty = loading.repetition_penalty.value_or(1); !is_repetition_penalty(penalty))
    fail<OptionError>("repetition_penalty is {}, and {}", penalty, repetition_rule);
  const bool is_artifact = path.extension() == ".so" || path.extension() == ".bc";
  return is_artifact ? load_artifact(path, options, loading) : compile_checkpoint(path, options, loading);
}

void check_token(Int token, const Description& description) {
  if (token < 0 || token >= description.vocabulary)
    fail<InputError>("there is no token {} in a vocabulary of {}", token, description.vocabulary);
}

void check_prompt(const Tokens& tokens, const Description& description) {
  if (tokens.empty()) fail<InputError>("the prompt has no tokens");
  if (std::ssize(tokens) > description.capacity.context) {
    fail<InputError>(
        "the prompt has {} tokens, and the context holds {}. Shorten it, or load the model with a larger context",
        tokens.size(), description.capacity.context);
  }
  for (const Int token : tokens) check_token(token, description);
}

/// With the model's defaults filled in.
Sampling checked(Sampling sampling, const Engine& engine) {
  const Description& description = engine.description;
  if (!sampling.stop_tokens) sampling.stop_tokens = description.stop_tokens;
  const double repetition =
      *(sampling.repetition_penalty = sampling.repetition_penalty.value_or(description.repetition.penalty));
  const auto require = [](bool holds, const char* name, auto value, std::string_view rule) {
    if (!holds) fail<InputError>("{} is {}, and {}", name, value, rule);
  };
  const auto require_moderate = [&](const char* name, double value) {
    require(std::abs(value) <= max_penalty, name, value, fmt::format("must be within {:g} of 0", max_penalty));
  };
  require(sampling.max_tokens >= 0, "max_tokens", sampling.max_tokens, "cannot be negative");
  require(std::isfinite(sampling.temperature) && sampling.temperature >= 0, "temperature", sampling.temperature,
          "must be 0 or more");
  require(sampling.top_k >= 0, "top_k", sampling.top_k, "cannot be negative");
  require(sampling.top_p > 0 && sampling.top_p <= 1, "top_p", sampling.top_p, "must be above 0 and at most 1");
  require(sampling.min_p >= 0 && sampling.min_p <= 1, "min_p", sampling.min_p, "must be from 0 to 1");
  require(is_repetition_penalty(repetition), "repetition_penalty", repetition, repetition_rule);
  require_moderate("presence_penalty", sampling.presence_penalty);
  require_moderate("frequency_penalty", sampling.frequency_penalty);
  require(sampling.top_logprobs >= 0 && sampling.top_logprobs <= max_top_logprobs, "top_logprobs",
          sampling.top_logprobs, fmt::format("must be from 0 to {}", max_top_logprobs));
  for (auto& [token, bias] : sampling.logit_bias) {
    check_token(token, description);
    // Minus infinity is the usual way to forbid a token.
    if (bias == -INFINITY) bias = -max_penalty;
    require_moderate("a logit_bias", bias);
  }
  engine.check(sampling);
  return sampling;
}

void check_position(const Job& job, std::size_t prompt) {
  if (prompt >= job.prompts.size()) fail<InputError>("there is no prompt {} among {}", prompt, job.prompts.size());
}

}  // namespace

LanguageModel::LanguageModel(const std::filesystem::path& path, const CompileOptions& options,
                             const LoadOptions& loading)
    : scheduler_(std::make_shared<Scheduler>(engine_for(path, options, loading))) {}

Tensor LanguageModel::logits(const Tokens& tokens) const {
  const Description& description = scheduler_->engine().description;
  check_prompt(tokens, description);
  const Tensor all(DType::f32, {std::ssize(tokens), description.vocabulary});
  const auto job = std::make_shared<Job>(Job{.logits = all});
  scheduler_->submit(job, {tokens});
  Generation(scheduler_, job).next();
  return all;
}

Generation LanguageModel::generate(std::vector<Tokens> prompts, const Sampling& sampling) const {
  const auto job = std::make_shared<Job>(Job{.sampling = checked(sampling, scheduler_->engine())});
  for (const Tokens& prompt : prompts) check_prompt(prompt, scheduler_->engine().description);
  scheduler_->submit(job, std::move(prompts));
  return {scheduler_, job};
}

void LanguageModel::reset() const { scheduler_->reset(); }
Usage LanguageModel::usage() const { return scheduler_->usage(); }
void LanguageModel::run_in_background() const { scheduler_->run_in_background(); }
std::vector<std::uint64_t> LanguageModel::wait_for_news(std::chrono::duration<double> timeout) const {
  return scheduler_->wait_for_news(timeout);
}
const std::string& LanguageModel::description() const { return scheduler_->engine().description.text; }
const Model& LanguageModel::model() const { return scheduler_->engine().model; }

// Its pointer to the job counts only the copies of itself.
Generation::Generation(std::shared_ptr<Scheduler> scheduler, std::shared_ptr<Job> job)
    : scheduler_(std::move(scheduler)),
      job_(job.get(), [job, scheduler = scheduler_](Job*) { scheduler->cancel(*job); }) {}

std::vector<Token> Generation::next() { return scheduler_->next(*job_); }
std::vector<Token> Generation::take() { return scheduler_->take(*job_); }
std::uint64_t Generation::number() const { return job_->number; }

void Generation::cancel(std::optional<std::size_t> prompt) {
  if (prompt) check_position(*job_, *prompt);
  scheduler_->cancel(*job_, prompt);
}

bool Generation::is_over() const {
  const auto lock = scheduler_->lock();
  return job_->unfinished == 0 && job_->unread.empty();
}

FinishReason Generation::finish_reason(std::size_t prompt) const {
  check_position(*job_, prompt);
  const auto lock = scheduler_->lock();
  return job_->prompts[prompt].finish_reason;
}

Statistics Generation::statistics() const {
  const auto lock = scheduler_->lock();
  return job_->statistics;
}

void Generation::allow(std::vector<std::uint32_t> mask, std::size_t prompt) {
  check_position(*job_, prompt);
  const Int vocabulary = scheduler_->engine().description.vocabulary;
  if (!job_->sampling.is_constrained) fail<InputError>("only a constrained generation takes masks");
  if (std::ssize(mask) < mask_words(vocabulary))
    fail<InputError>("the mask has {} words, and needs {}", mask.size(), mask_words(vocabulary));
  mask.resize(mask_words(vocabulary));
  mask.back() &= ~0U >> (std::ssize(mask) * mask_word_bits - vocabulary);
  if (std::ranges::count(mask, 0U) == std::ssize(mask)) fail<InputError>("the mask allows no token");
  scheduler_->allow(*job_, prompt, std::move(mask));
}

}  // namespace ferrule::llm
