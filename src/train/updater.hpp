// The optimizer program. The params that share hyperparameters lie in one slab, and so do their gradients and moments,
// so a step is a few long kernels however many params there are.
#pragma once

#include "ferrule/train.hpp"
#include "train/program.hpp"

namespace ferrule::train {

/// Throws `OptionError` for a value that is out of range, or that this kind of optimizer does not have.
void check(const Optimizer& optimizer);
std::string_view name_of(Optimizer::Kind kind);

class Updater {
 public:
  /// Adds the params, as "weights", with their "gradient" and moments to the store.
  Updater(const TrainerOptions& options, const std::vector<ir::Port>& params, Store& store);

  /// Also divides these by `processes` in each step, once they have been summed.
  void average(const std::vector<Tensor>& slabs, int processes);
  struct Outcome {
    double lr = 0;
    std::optional<double> gradient_norm;
  };
  /// The gradients are sums of `count` terms, times `loss_scale`. The first step is 0.
  Outcome run(Int step, double count, double loss_scale);

  std::vector<Tensor> slabs_of(const std::string& kind) const;
  std::optional<Program> program;

 private:
  struct Group {
    Hyperparameters hyperparameters;
    std::map<std::string, Tensor> slabs;
  };

  void compile();
  void update(Draft& draft, const Group& group, ir::Value gradient,
              const std::function<ir::Value(int)>& coefficient) const;

  const TrainerOptions& options_;
  const Store& store_;
  std::vector<Group> groups_;
  std::vector<Tensor> averaged_;
  int processes_ = 1;
  DType widest_ = DType::f32;
};

}  // namespace ferrule::train
