// Training, with every part of a step compiled.
#pragma once

#include <concepts>
#include <functional>

#include "ferrule/model.hpp"

namespace ferrule::train {

/// A number, or a function of how many optimizer steps have been taken. Neither is compiled in.
struct Schedule {
  Schedule(double value) : at([value](std::int64_t) { return value; }), constant(value) {}
  template <std::invocable<std::int64_t> Function>
  Schedule(Function function) : at(std::move(function)) {}

  std::function<double(std::int64_t)> at;
  std::optional<double> constant;
};

/// Both rise to `peak` over `warmup` steps, reach `last` at step `total`, and stay there.
FERRULE_API Schedule cosine_schedule(double peak, std::int64_t total, std::int64_t warmup = 0, double last = 0);
FERRULE_API Schedule linear_schedule(double peak, std::int64_t total, std::int64_t warmup = 0, double last = 0);
/// Multiplies by `factor` after each `interval` steps.
FERRULE_API Schedule step_schedule(double first, std::int64_t interval, double factor = 0.1);

/// They mean what they do in PyTorch, and have its defaults.
struct Hyperparameters {
  std::optional<Schedule> lr, weight_decay;
  std::optional<Schedule> momentum, dampening;  ///< For SGD.
  std::optional<Schedule> beta1, beta2, eps;    ///< For the others.
};

/// Params are chosen by patterns, in which `*` stands for any text and `?` for one character.
struct ParamGroup {
  Names params;
  Hyperparameters hyperparameters;
};

struct Optimizer {
  enum class Kind : std::uint8_t { sgd, adam, adamw, radam };
  Kind kind = Kind::adamw;
  Hyperparameters hyperparameters;
  /// A param takes the values that its first matching group has, and the others from above.
  std::vector<ParamGroup> groups;
  bool nesterov = false;
  bool amsgrad = false;
  bool decoupled_weight_decay = false;
  bool maximize = false;
};

/// Builds a loss or a metric, whose elements are averaged. A single number is taken as the mean of its batch.
using Measure = std::function<Value(const Value& output, const std::optional<Value>& target)>;

namespace detail {
class Job;
class Trainer;
}  // namespace detail

/// The processes that `mpirun` or Slurm started, which train one model on different data.
class FERRULE_API Job {
 public:
  /// Loads Open MPI. A process that waits longer than `timeout_seconds` for the others ends the job.
  static Job join(double timeout_seconds = 1800);

  int rank() const;
  int size() const;
  /// Among the processes on this machine, for choosing a GPU.
  int local_rank() const;
  /// Whether any process says true. All must call it.
  bool any(bool value) const;

 private:
  explicit Job(detail::Job& job) : job_(&job) {}

  detail::Job* job_;
  friend class detail::Trainer;
};

struct TrainerOptions {
  /// "cross_entropy", "binary_cross_entropy", "mse", "l1", "none" where the output is the loss, or a function.
  std::variant<std::string, Measure> loss = "cross_entropy";
  std::string output;  ///< What the loss reads. By default, the first.
  std::map<std::string, Measure> metrics;
  Optimizer optimizer;
  std::int64_t accumulate = 1;      ///< Micro-batches in an optimizer step.
  std::optional<double> clip_norm;  ///< The largest norm of all gradients together.
  Names trained = {"*"};            ///< Patterns, as in `ParamGroup`.
  Names frozen;                     ///< These win.
  std::optional<Job> job;
  CompileOptions compile_options = CompileOptions::from_env();
};

struct TrainerStatus {
  std::int64_t steps = 0;               ///< Of the optimizer.
  std::int64_t pending = 0;             ///< Micro-batches since the last one.
  double lr = 0;                        ///< Of the last one, outside any group.
  std::optional<double> gradient_norm;  ///< Of the last one, before clipping. It is computed only for that.
};

/// Copies refer to the same trainer. Calls from several threads take turns. In a job, every process must make the same
/// calls to the constructor, `step`, `finish_step`, `finish_evaluation` and `save`.
class FERRULE_API Trainer {
 public:
  /// Checks the options and reads the model. Each program is compiled at its first use.
  explicit Trainer(const Source& source, const TrainerOptions& options = {});

  /// Runs one micro-batch, and the optimizer if it is due. Gives the loss, over all processes of a job. A loss or a
  /// gradient that is not finite throws `TrainingError`, and leaves the params as they were.
  double step(const Feeds& feeds, const std::optional<Tensor>& target, const RunOptions& options = {}) const;
  /// Runs the optimizer on the micro-batches that are pending, if any.
  void finish_step() const;

  /// Adds a batch to the evaluation.
  void evaluate(const Feeds& feeds, const std::optional<Tensor>& target, const RunOptions& options = {}) const;
  /// Gives "loss" and each metric, and starts the next evaluation. It is empty if there were no batches.
  std::map<std::string, double> finish_evaluation() const;

  /// Writes a checkpoint, with the caller's `notes`. A failure leaves an earlier file whole.
  void save(const std::filesystem::path& path, const std::string& notes = "") const;
  /// Gives the notes. A checkpoint that is damaged, or of another model or optimizer, changes nothing.
  std::string resume(const std::filesystem::path& path) const;
  /// Writes the model for inference: ONNX if the name ends in ".onnx", and otherwise an artifact.
  void export_to(const std::filesystem::path& path, const Storage& storage = {}) const;

  /// Copies of the trained params and running statistics, on the host.
  std::map<std::string, Tensor> params() const;
  /// The names of the weights that the optimizer changes.
  Names trained() const;
  const std::vector<TensorInfo>& inputs() const;
  TrainerStatus status() const;
  /// For "gradient", "optimizer", "evaluation" and "metric", once each has been compiled.
  std::map<std::string, Report> reports() const;
  /// As `Model::profile`, for the gradient program.
  std::vector<KernelProfile> profile(const Feeds& feeds, const std::optional<Tensor>& target) const;

 private:
  std::shared_ptr<detail::Trainer> trainer_;
};

}  // namespace ferrule::train
