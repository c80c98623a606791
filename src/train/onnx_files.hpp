// A trained model as an ONNX file.
#pragma once

#include "graph/graph.hpp"
#include "import/onnx/proto.hpp"

namespace ferrule::train {

/// The same file with new values for these initializers, and with dropout and batch norm set for inference.
void write_with_weights(const std::filesystem::path& path, const onnx::ModelProto& model,
                        const std::map<std::string, Tensor>& weights);
/// For a model that came as no ONNX file. Params become initializers of the same names.
void write_as_onnx(const std::filesystem::path& path, const ir::Graph& graph);

/// Protobuf stops at 2 GB. Tensors that would come near that go to a second file, whose name ends in ".data".
class OnnxFile {
 public:
  OnnxFile(const std::filesystem::path& path, std::size_t other_bytes);

  std::string tensor(std::string_view name, const Tensor& value);
  void write(const std::string& model) const;

 private:
  std::filesystem::path path_;
  std::filesystem::path data_path_;
  std::filesystem::path replaced_data_path_;
  std::size_t inline_bytes_;
  std::size_t external_bytes_ = 0;
  std::vector<Tensor> external_;
};

}  // namespace ferrule::train
