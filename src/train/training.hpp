// Builds the gradient, evaluation and metric programs, and runs them and the optimizer in turn.
#pragma once

#include "train/checkpoint.hpp"
#include "train/job.hpp"
#include "train/learner.hpp"
#include "train/measures.hpp"
#include "train/updater.hpp"

namespace ferrule::train {

class Training {
 public:
  /// The options must outlive it. `job` is theirs, or null. See `Learner` for `weights`.
  Training(const ferrule::detail::LoadedSource& source, const TrainerOptions& options, const Names& weights,
           detail::Job* job);

  /// The inputs of the gradient or the evaluation program, and the type under which it takes the target.
  struct Batch {
    std::vector<Tensor> tensors;
    std::optional<ir::Type> target;

    std::string key() const { return target ? to_string(*target) : ""; }
  };
  Batch batch_of(const Feeds& feeds, const std::optional<Tensor>& target) const;

  // As in `Trainer`.
  double step(const Batch& batch, void* stream);
  void finish_step();
  void evaluate(const Batch& batch, void* stream);
  std::map<std::string, double> finish_evaluation();
  void save(const std::filesystem::path& path, const std::string& notes);
  void resume(const std::filesystem::path& path);
  std::vector<KernelProfile> profile(const Batch& batch);

  const TrainerOptions& options;
  const Measures measures;
  const Learner learner;
  Store store;
  Updater updater;
  Position position;
  Updater::Outcome last_update;
  std::map<std::pair<std::string, std::string>, Program> programs;

 private:
  /// Of a micro-batch, over all processes.
  struct Tally {
    double loss_sum;
    double terms;
    double gradient_squares;
  };

  void start_together();
  const Program& program(const std::string& name, const std::string& key, const CompileOptions& how,
                         const std::function<void(Draft&)>& build);
  std::pair<ir::Values, ir::Value> declare(Draft& draft, const Batch& batch) const;
  ir::Value declare_loss(Draft& draft, ir::Value output, ir::Value target) const;
  const Program& gradient_program(const Batch& batch);
  const Program& check_program();
  const Program& metric_program(const std::vector<Tensor>& results);
  std::vector<Tensor> gradient_inputs(const Batch& batch, double loss_scale) const;
  Tally run_gradient(const Batch& batch, double loss_scale, void* stream);
  std::vector<Tensor> changed_by_micro_batch() const;
  void forget_pending();

  const std::vector<TensorInfo> inputs_;
  const std::vector<Tensor> statistics_;
  const Identity identity_;
  const bool scales_loss_;
  detail::Job* const job_;
  Tensor totals_;  ///< A sum and a count for the loss, and for each metric.
  std::optional<Program> check_;
  Snapshot before_micro_batch_;
};

}  // namespace ferrule::train
