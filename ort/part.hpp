// A claimed part of a model, ready to run.
//
// It is compiled for the shapes that the model declares, since that is faster: attention fuses only if its sizes are
// known to agree. But ONNX Runtime checks neither the `value_info` of an inner value nor that dimensions of one name
// have one size. A part that relies on either keeps its source, and compiles a more general version when a run needs
// it.
#pragma once

#include <fstream>
#include <mutex>

#include "ferrule/ferrule.hpp"
#include "serialize.hpp"

namespace ferrule::ort {

/// Whether ONNX Runtime's own checks of `graph_inputs` ensure that these inputs are as declared.
bool has_checked_shapes(const Manifest& manifest, const Names& graph_inputs);

class Part {
 public:
  /// `source` is the part as an ONNX file, if there is such a file. It may be removed afterwards.
  Part(Model compiled, const std::filesystem::path& source, CompileOptions options);

  const Manifest& manifest() const { return declared_.manifest(); }
  /// Several threads may call it at once.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs);

 private:
  Model general_version(const std::vector<Tensor>& inputs);

  const Model declared_;
  CompileOptions options_;
  std::mutex mutex_;
  std::ifstream source_;
  std::map<std::vector<Extents>, Model> general_;
};

}  // namespace ferrule::ort
