// From what the user brings to a verified graph.
#pragma once

#include "ferrule/model.hpp"
#include "import/onnx/import.hpp"
#include "import/onnx/weights.hpp"

namespace ferrule::detail {

class LoadedSource {
 public:
  LoadedSource(const Source& source, const CompileOptions& options);

  /// The graph, once the inputs and symbols in `decided` have the values that `inputs` give them.
  std::variant<ir::Graph, onnx::Undecided> import(const onnx::Undecided& decided = {},
                                                  std::span<const Tensor> inputs = {}) const;
  /// Imports until nothing is undecided, and adds what mattered to `decided`. Params keep their initial values.
  ir::Graph import_for(std::span<const Tensor> inputs, onnx::Undecided& decided) const;
  /// Throws `ModelError` if the structure depends on inputs.
  ir::Graph import_whole() const;

  /// Those of a built graph, treated as `import` treated the graph that became `general`.
  std::vector<ir::Graph> special_cases(const ir::Graph& general) const;

  const std::vector<ir::Port>& inputs() const { return inputs_; }
  Manifest manifest(const std::variant<ir::Graph, onnx::Undecided>& imported) const;
  /// Of an ONNX or MLIR model: see `onnx::weights_of`.
  Names weight_names() const { return proto_ ? weights_of(*proto_) : Names{}; }
  Names possible_weight_names() const { return proto_ ? possible_weights_of(*proto_) : Names{}; }
  /// Null unless the source is an ONNX file.
  const onnx::ModelProto* onnx_file() const { return proto_ && !is_mlir_ ? &*proto_ : nullptr; }
  /// Copies what the caller only lent, and may change: the model's bytes or files, and the values of bound params.
  void outlive_call();
  /// After that, for an ONNX or MLIR model: its own file, then those of its external data.
  Files files() const;

  onnx::ImportOptions import_options;
  /// Lets gradients pass straight through `scaled_quant`.
  bool keeps_gradients = false;
  std::string notes;

 private:
  CompileOptions options_;
  std::string prefix_;  ///< For errors.
  Bytes bytes_;
  std::optional<onnx::ModelProto> proto_;
  bool is_mlir_ = false;
  bool is_stablehlo_ = false;
  std::optional<ir::Graph> graph_;
  std::vector<ir::Graph> special_cases_;
  std::vector<ir::Port> inputs_;
};

std::vector<TensorInfo> infos_of(const std::vector<ir::Port>& ports);

/// Puts named tensors in the order of `ports`. Throws `InputError` for one that is missing or unknown.
std::vector<Tensor> in_order(const Feeds& feeds, const std::vector<TensorInfo>& ports);

}  // namespace ferrule::detail
