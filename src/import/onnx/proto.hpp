// The parts of ONNX's messages that matter, read in place: names and weights point into the file.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "base/memory.hpp"
#include "base/number.hpp"

namespace ferrule::onnx {

using Text = std::string_view;

/// Subgraphs, and calls of local functions, may nest this deep.
constexpr int max_nesting = 32;

struct GraphProto;

using Metadata = std::map<Text, Text>;

struct AttributeProto {
  Text name;
  Text reference;  ///< In a function: the caller's attribute to use.
  std::optional<Int> integer;
  std::optional<double> real;
  std::optional<Text> text;
  std::optional<Text> tensor;  ///< Still encoded, as is the next.
  std::optional<Text> sparse_tensor;
  std::shared_ptr<GraphProto> graph;
  Ints integers;
  std::vector<double> reals;
  std::vector<Text> texts;
};

struct NodeProto {
  Text name;
  Text op_type;
  Text domain;
  Text overload;
  std::vector<Text> inputs;
  std::vector<Text> outputs;
  std::vector<AttributeProto> attributes;
  Int opset = 0;     ///< Its own, where MLIR gives it one.
  Text traced_from;  ///< The classes of the modules around it and PyTorch's op, if the exporter has noted them.
};

struct DimensionProto {
  std::optional<Int> size;
  Text symbol;
};

/// The element type of strings, which have no `DType`.
constexpr Int string_type = 8;

/// A tensor or a map, which may be in a sequence, which may be optional.
struct ValueInfoProto {
  Text name;
  /// "tensor" or "map". Anything else is not supported: "sparse tensor", or a deeper "sequence" or "optional".
  Text kind;
  Int element_type = 0;  ///< Of a tensor, or of a map's values.
  std::optional<std::vector<DimensionProto>> shape;
  Int key_type = 0;
  bool is_sequence = false;
  bool is_optional = false;
};

struct InitializerProto {
  Text name;
  Text message;
  bool is_sparse = false;
};

struct GraphProto {
  Text name;
  std::vector<NodeProto> nodes;
  std::vector<InitializerProto> initializers;
  std::vector<ValueInfoProto> inputs;
  std::vector<ValueInfoProto> outputs;
  std::vector<Text> value_infos;  ///< Still encoded. Their shapes may be stale, so only their metadata is read.
  Metadata metadata;
};

/// Domain to version. The default domain is "".
using Opsets = std::map<Text, Int>;

struct FunctionProto {
  Text domain;
  Text overload;
  GraphProto body;
  std::vector<AttributeProto> defaults;
  Opsets opsets;
};

struct ModelProto {
  Bytes bytes;
  /// Where external data is looked for. A model given as bytes has none.
  std::optional<std::filesystem::path> directory;
  GraphProto graph;
  Opsets opsets;
  std::vector<FunctionProto> functions;
  /// External data that has been read already, by its location.
  std::map<std::string, Bytes, std::less<>> external_files;
};

/// The entries of a message that are in this field.
Metadata metadata_in(Text message, unsigned field);
/// Fills `external_files` with copies, so that the model no longer depends on its folder.
void copy_external_files(ModelProto& model);

/// Throws `ModelError`, saying what the bytes are instead where that can be told.
ModelProto parse_model(Bytes bytes, std::optional<std::filesystem::path> directory);

/// Visits the outermost graph, the functions' bodies, and every graph inside those.
void for_each_graph(const ModelProto& model, const std::function<void(const GraphProto&)>& visit);

/// The shape and the elements of a tensor of strings. Nothing for any other tensor.
std::optional<std::pair<Ints, std::vector<Text>>> strings_in(Text tensor);

/// Throws `ModelError` for strings, complex numbers and unknown codes.
DType dtype_of(Int element_type);
Int element_type_of(DType dtype);

/// Decodes tensors. Raw and external data are shared with their file, and may be misaligned.
class TensorReader {
 public:
  explicit TensorReader(const ModelProto& model) : model_(model) {}
  Tensor read(Text message);
  Tensor read_sparse(Text message);
  /// A whole file of external data. Throws `ModelError` unless it is in the model's folder.
  const Bytes& external_file(Text tensor_name, Text location);

 private:
  Bytes external_data(Text name, const std::map<Text, Text>& entries);

  const ModelProto& model_;
  std::map<Text, Bytes> files_;
};

}  // namespace ferrule::onnx
