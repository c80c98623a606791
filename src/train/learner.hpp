// The model that a trainer trains: which of its weights learn, and how it behaves in a step and outside one.
#pragma once

#include "ferrule/train.hpp"
#include "loader/source.hpp"
#include "train/program.hpp"

namespace ferrule::train {

bool matches_any(const Names& patterns, std::string_view name);
/// Throws `OptionError` for a pattern that matches none of the names.
void check_patterns(std::string_view option, const Names& patterns, const Names& names);

class Learner {
 public:
  /// Of the source's initializers, `weights` are trained, and any other that `options.trained` names in full.
  Learner(const ferrule::detail::LoadedSource& source, const TrainerOptions& options, const Names& weights);

  /// The types of the store's copies, which are at least f32.
  std::vector<ir::Port> trained;
  std::vector<ir::Port> statistics;  ///< Of batch norms.
  std::vector<ir::Port> inputs;
  /// Those of the model's floating-point weights, frozen ones included.
  Names weight_names;

  /// Adds the statistics and the model's states, and fills the trained params, which must be there. Gives the slabs of
  /// statistics.
  std::vector<Tensor> add_params_to(Store& store) const;

  struct Forward {
    ir::Value output = nullptr;
    ir::Values weights;  ///< In the order of `trained`.
  };
  /// With `draw`, a u32[2] that differs for each micro-batch and process, it is a training step's: dropout drops, and
  /// statistics and states move on.
  Forward forward(Draft& draft, const Store& store, const ir::Values& given, ir::Value draw) const;
  const ir::Type& output_type() const { return for_steps_.outputs.front().value->type; }

  /// With the store's weights. They are constants, but for those that the option `params` or `keeps_params` spares.
  ir::Graph for_inference(const Store& store, bool keeps_params = false) const;
  /// The store's weights, in the model's own types.
  std::map<std::string, Tensor> weights_in(const Store& store) const;
  const onnx::ModelProto* onnx_file() const { return source_.onnx_file(); }
  /// Whether a step holds any value in f16.
  bool uses_f16() const;
  /// Covers the structure and the frozen weights.
  std::string fingerprint() const;

 private:
  void find_statistics();
  void find_trained();

  CompileOptions options_;
  ferrule::detail::LoadedSource source_;
  ir::Graph whole_;
  ir::Graph for_steps_;  ///< With only the output that the loss reads.
};

}  // namespace ferrule::train
