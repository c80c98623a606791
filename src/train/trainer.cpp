// The public trainer: checks its options, and lets one thread at a time at its `Training`.
#include <mutex>

#include "base/spelling.hpp"
#include "compiler/compiler.hpp"
#include "model/compiled_model.hpp"
#include "train/onnx_files.hpp"
#include "train/training.hpp"

namespace ferrule::train {
namespace {

const TrainerOptions& checked(const TrainerOptions& options) {
  const CompileOptions& compile = options.compile_options;
  if (compile.donated_args() != Names{"auto"})
    fail<OptionError>("a trainer updates its weights in place by itself, so option 'donated_args' must be auto");
  for (const std::string& target : compiler::targets_of(compile))
    compiler::Compiler(CompileOptions(compile).target(target)).report();
  if (options.accumulate < 1) fail<OptionError>("`accumulate` must be at least 1, not {}", options.accumulate);
  if (options.clip_norm && !(*options.clip_norm > 0))
    fail<OptionError>("`clip_norm` must be positive, not {}", *options.clip_norm);
  check(options.optimizer);
  [[maybe_unused]] const Measures measures(options);  // It refuses an unknown loss.
  return options;
}

}  // namespace

class detail::Trainer {
 public:
  Trainer(const Source& given_source, const TrainerOptions& given)
      : options(checked(given)),
        source(given_source, options.compile_options),
        inputs(ferrule::detail::infos_of(source.inputs())) {
    source.outlive_call();
    training = training_of(source.weight_names());
  }

  std::string resume(const std::filesystem::path& path) {
    try {
      training->resume(path);
    } catch (const ArtifactError&) {
      if (!resume_with_constants_trained(path)) throw;
    }
    return training->position.notes;
  }

  std::mutex mutex;
  const TrainerOptions options;
  ferrule::detail::LoadedSource source;
  const std::vector<TensorInfo> inputs;
  std::unique_ptr<Training> training;

 private:
  std::unique_ptr<Training> training_of(const Names& weights) const {
    return std::make_unique<Training>(source, options, weights, options.job ? options.job->job_ : nullptr);
  }

  /// A run that began with release 0.1.0 has trained the exporter's constants too, and must go on doing so.
  bool resume_with_constants_trained(const std::filesystem::path& path) {
    const Names all = source.possible_weight_names();
    if (all == source.weight_names()) return false;
    try {
      std::unique_ptr<Training> wider = training_of(all);
      wider->resume(path);
      training = std::move(wider);
      return true;
    } catch (const ArtifactError&) {
      return false;
    }
  }
};

Trainer::Trainer(const Source& source, const TrainerOptions& options)
    : trainer_(std::make_shared<detail::Trainer>(source, options)) {}

double Trainer::step(const Feeds& feeds, const std::optional<Tensor>& target, const RunOptions& options) const {
  const std::scoped_lock lock(trainer_->mutex);
  return trainer_->training->step(trainer_->training->batch_of(feeds, target), options.stream);
}

void Trainer::finish_step() const {
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->training->finish_step();
}

void Trainer::evaluate(const Feeds& feeds, const std::optional<Tensor>& target, const RunOptions& options) const {
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->training->evaluate(trainer_->training->batch_of(feeds, target), options.stream);
}

std::map<std::string, double> Trainer::finish_evaluation() const {
  const std::scoped_lock lock(trainer_->mutex);
  return trainer_->training->finish_evaluation();
}

void Trainer::save(const std::filesystem::path& path, const std::string& notes) const {
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->training->save(path, notes);
}

std::string Trainer::resume(const std::filesystem::path& path) const {
  const std::scoped_lock lock(trainer_->mutex);
  return trainer_->resume(path);
}

void Trainer::export_to(const std::filesystem::path& path, const Storage& storage) const {
  const std::scoped_lock lock(trainer_->mutex);
  const Learner& learner = trainer_->training->learner;
  if (lower_case(path.extension().string()) != ".onnx") {
    ferrule::detail::CompiledModel(learner.for_inference(trainer_->training->store), trainer_->options.compile_options)
        .save(path, storage);
  } else if (learner.onnx_file()) {
    write_with_weights(path, *learner.onnx_file(), learner.weights_in(trainer_->training->store));
  } else {
    write_as_onnx(path, learner.for_inference(trainer_->training->store, true));
  }
}

std::map<std::string, Tensor> Trainer::params() const {
  const std::scoped_lock lock(trainer_->mutex);
  std::map<std::string, Tensor> copies;
  const auto& training = *trainer_->training;
  for (const ir::Port& port : joined(training.learner.trained, training.learner.statistics))
    copies[port.name] = copy_of(on_host(training.store.at("weights", port.name)));
  return copies;
}

Names Trainer::trained() const {
  const std::scoped_lock lock(trainer_->mutex);
  Names names;
  for (const ir::Port& port : trainer_->training->learner.trained) names.push_back(port.name);
  return names;
}

const std::vector<TensorInfo>& Trainer::inputs() const { return trainer_->inputs; }

TrainerStatus Trainer::status() const {
  const std::scoped_lock lock(trainer_->mutex);
  return {trainer_->training->position.steps, trainer_->training->position.pending, trainer_->training->last_update.lr,
          trainer_->training->last_update.gradient_norm};
}

std::map<std::string, Report> Trainer::reports() const {
  const std::scoped_lock lock(trainer_->mutex);
  std::map<std::string, Report> reports;
  for (const auto& [key, program] : trainer_->training->programs) reports[key.first] = program.report();
  if (trainer_->training->updater.program) reports["optimizer"] = trainer_->training->updater.program->report();
  return reports;
}

std::vector<KernelProfile> Trainer::profile(const Feeds& feeds, const std::optional<Tensor>& target) const {
  const std::scoped_lock lock(trainer_->mutex);
  return trainer_->training->profile(trainer_->training->batch_of(feeds, target));
}

}  // namespace ferrule::train
