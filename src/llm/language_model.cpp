#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "llm/batch.hpp"

namespace ferrule::llm {
namespace {

constexpr Int default_context = 4096;
constexpr Int max_sequences = 1024;
// Enough rows to be bound by arithmetic. More would only add to the masked half of attention.
constexpr Int cpu_chunk = 128;
constexpr Int gpu_chunk = 2048;
// Each chunk of the delta rule is unrolled.
constexpr Int recurrent_chunk = 64;

Capacity capacity_for(const Config& config, const LoadOptions& loading, bool is_on_gpu) {
  if (loading.context < 0 || loading.context > config.trained_context) {
    fail<OptionError>("context is {}, and must be from 1 to the {} that the model was trained for", loading.context,
                      config.trained_context);
  }
  if (loading.sequences < 1 || loading.sequences > max_sequences)
    fail<OptionError>("sequences is {}, and must be from 1 to {}", loading.sequences, max_sequences);
  const bool is_recurrent = std::ranges::any_of(config.layers, &LayerConfig::is_recurrent);
  return {.context = loading.context > 0 ? loading.context : std::min(config.trained_context, default_context),
          .sequences = loading.sequences,
          .chunk = is_recurrent ? recurrent_chunk
                   : is_on_gpu  ? gpu_chunk
                                : cpu_chunk,
          .speculates = loading.speculates && config.has_prediction_head};
}

std::shared_ptr<Engine> load_artifact(const std::filesystem::path& path, const CompileOptions& options,
                                      const LoadOptions& loading) {
  if (!loading.adapter.empty()) fail<OptionError>("{} is compiled already, and takes no adapter", path.string());
  const Model model = load(path, options);
  auto engine = std::make_shared<Engine>(model, Json::parse(model.metadata()).value("notes", ""));
  const Capacity& fixed = engine->capacity;
  if ((loading.context != 0 && loading.context != fixed.context) ||
      (loading.sequences != 1 && loading.sequences != fixed.sequences) || (!loading.speculates && fixed.speculates)) {
    fail<OptionError>("{} was saved with context {}, {} sequences and speculation {}, which cannot be changed",
                      path.string(), fixed.context, fixed.sequences, fixed.speculates ? "on" : "off");
  }
  if (loading.repetition_penalty && *loading.repetition_penalty != engine->repetition.penalty) {
    fail<OptionError>("{} was saved with repetition_penalty {}, which cannot be changed", path.string(),
                      engine->repetition.penalty);
  }
  return engine;
}

DType cache_type_for(const Checkpoint& checkpoint, Precision precision, const LoadOptions& loading, bool is_on_gpu) {
  if (precision == Precision::bf16) return DType::bf16;
  if (is_on_gpu) return precision == Precision::f16 ? DType::f16 : DType::f32;
  // Beside quantized weights, a long cache in f32 would be a large part of what a step reads.
  const bool is_quantized =
      std::ranges::any_of(checkpoint.tensors, [](const auto& each) { return each.second.format.has_value(); });
  return is_quantized && !loading.keeps_f32 ? DType::f16 : DType::f32;
}

std::shared_ptr<Engine> compile_checkpoint(const std::filesystem::path& path, CompileOptions options,
                                           const LoadOptions& loading) {
  if (const double penalty = loading.repetition_penalty.value_or(1); !std::isfinite(penalty) || penalty <= 0)
    fail<OptionError>("repetition_penalty is {}, and must be above 0", penalty);
  Checkpoint checkpoint = std::filesystem::is_directory(path) ? read_hugging_face(path) : read_gguf(path);
  if (!loading.adapter.empty()) {
    if (!std::filesystem::is_directory(path)) fail<OptionError>("an adapter needs a Hugging Face folder as its model");
    add_adapter(checkpoint, loading.adapter);
  }
  if (loading.repetition_penalty) checkpoint.config.repetition.penalty = *loading.repetition_penalty;
  const bool is_on_gpu = options.device() != Device();
  if (is_on_gpu && !loading.keeps_f32 && options.precision() == Precision::f32) options.precision(Precision::bf16);
  const Capacity capacity = capacity_for(checkpoint.config, loading, is_on_gpu);
  const Numerics numerics{.cache_type = cache_type_for(checkpoint, options.precision(), loading, is_on_gpu),
                          .rounds_activations = !loading.keeps_f32,
                          .search_bits = is_on_gpu ? 4 : 2,
                          .merges_gate_and_up = is_on_gpu};
  return prefixing_errors(path.string() + ": ", [&] {
    Graph graph = build_decoder(checkpoint, capacity, numerics);
    std::string description = Engine::describe(checkpoint, capacity, is_on_gpu);
    graph.set_notes(description);
    return std::make_shared<Engine>(compile(graph, options, loading.progress), std::move(description));
  });
}

}  // namespace

LanguageModel::LanguageModel(const std::filesystem::path& path, const CompileOptions& options,
                             const LoadOptions& loading)
    : engine_((path.extension() == ".so" || path.extension() == ".bc") ? load_artifact(path, options, loading)
                                                                       : compile_checkpoint(path, options, loading)) {}

Tensor LanguageModel::logits(const Tokens& tokens) const {
  engine_->check(tokens);
  const std::scoped_lock lock(engine_->mutex);
  ++engine_->job;
  engine_->rewind(0, 0);
  const Tensor all(DType::f32, {std::ssize(tokens), engine_->vocabulary});
  auto next = all.values<float>().begin();
  for (auto first = tokens.begin(); first != tokens.end();) {
    const Int count = std::min<Int>(tokens.end() - first, engine_->capacity.chunk);
    const Answer answer = engine_->run({.rows = {Tokens(first, first + count)}, .wanted = count, .shows_logits = true});
    next = std::ranges::copy(answer.logits.values<float>(), next).out;
    first += count;
  }
  return all;
}

Generation LanguageModel::generate(std::vector<Tokens> prompts, const Sampling& sampling) const {
  return Generation(std::make_shared<Batch>(engine_, std::move(prompts), sampling));
}

void LanguageModel::reset() const {
  const std::scoped_lock lock(engine_->mutex);
  ++engine_->job;
  for (Int slot = 0; slot < engine_->capacity.sequences; ++slot) engine_->rewind(slot, 0);
}

const std::string& LanguageModel::description() const { return engine_->description; }
const Model& LanguageModel::model() const { return engine_->model; }

std::vector<Token> Generation::next() { return batch_->next(); }
const Statistics& Generation::statistics() const { return batch_->statistics; }

}  // namespace ferrule::llm
