// MLIR's types and attributes, as ONNX has them.
#pragma once

#include <deque>

#include "import/mlir/scanner.hpp"
#include "import/onnx/proto.hpp"

namespace ferrule::mlir {

using onnx::Text;

class ValueReader {
 public:
  /// What it gives points into `kept`.
  ValueReader(Scanner& scanner, std::deque<std::string>& kept) : in_(scanner), kept_(kept) {}

  /// The kind is "none" for an omitted operand, and empty for a bare element type.
  onnx::ValueInfoProto type();
  onnx::AttributeProto attribute(int depth = 0);
  /// Empty unless a `{` comes next.
  std::vector<onnx::AttributeProto> dictionary(int depth = 0);
  /// A tensor of this type that lies in a file.
  Text external_tensor(const onnx::ValueInfoProto& type, Text location, Int offset, std::optional<Int> size);

  Text keep(std::string text) { return kept_.emplace_back(std::move(text)); }

 private:
  Ints fixed_shape(const onnx::ValueInfoProto& type) const;
  Text dense();

  Scanner& in_;
  std::deque<std::string>& kept_;
};

}  // namespace ferrule::mlir
