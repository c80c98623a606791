#pragma once

#include <functional>
#include <set>
#include <variant>

#include "ferrule/options.hpp"
#include "graph/graph.hpp"
#include "import/onnx/call.hpp"

namespace ferrule::onnx {

using CustomOps = std::map<std::string, std::function<Item(Call&)>, std::less<>>;

struct ImportOptions {
  DimBinding sizes;
  /// Inputs to treat as these constants. They remain inputs of the graph.
  std::map<std::string, Tensor> fixed_inputs;
  Int unroll_limit = 64;
  Rng rng;
  /// Initializers of the outermost graph that become params.
  std::set<std::string, std::less<>> params;
  bool keeps_unused_nodes = false;
  /// Dropout and batch norm become the ops that a trainer switches, whichever mode the file has them in.
  bool is_for_training = false;
  /// Named as `OpRow`s are. They take the place of built-in ones.
  CustomOps custom_ops;
};

/// The graph's structure depends on the values of these inputs and symbols. Import again once they are known.
struct Undecided {
  std::set<std::string> inputs;
  std::set<std::string> symbols;
  std::string node;
};

/// Throws one `ModelError` that lists every node which cannot be converted.
std::variant<ir::Graph, Undecided> import_model(const ModelProto& model, const ImportOptions& options);

/// The tensors that carry the inputs, as declared. Each unnamed size is a symbol of its own.
std::vector<ir::Port> declared_inputs(const ModelProto& model);
/// The outputs as declared, which may be stale: only for a model that cannot be imported yet.
std::vector<ir::Port> declared_outputs(const ModelProto& model);
/// See `Manifest::encoding`.
std::string encoding_of(const ModelProto& model);

}  // namespace ferrule::onnx
