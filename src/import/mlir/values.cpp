#include "import/mlir/values.hpp"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "import/mlir/literals.hpp"
#include "import/onnx/writer.hpp"

namespace ferrule::mlir {
namespace {

using onnx::AttributeProto;
using onnx::ValueInfoProto;

// One number stands for a whole tensor, so a few bytes of text could ask for all memory.
constexpr Int max_dense_elements = Int{1} << 30;

}  // namespace

ValueInfoProto ValueReader::type() {
  if (in_.accept("none")) return {.kind = "none"};
  ValueInfoProto type;
  if (in_.accept("tensor")) {
    in_.expect("<");
    type = {.kind = "tensor", .shape = std::vector<onnx::DimensionProto>()};
    while (const auto size = in_.dimension()) {
      if (!type.shape || (*size != "*" && *size != "?" && !parsed<Int>(*size)))
        in_.refuse("'{}' is no size here", *size);
      *size == "*" ? type.shape.reset() : type.shape->push_back({parsed<Int>(*size)});
    }
  }
  const Text element = in_.word();
  if (type.kind.empty() && (element == "!onnx.Seq" || element == "!onnx.Opt")) {
    in_.skip_group();
    return {.kind = element == "!onnx.Seq" ? "sequence" : "optional"};
  }
  const std::optional<Int> code = element_code(element);
  if (!code) in_.refuse("the type '{}' is not supported", element);
  type.element_type = *code;
  if (!type.kind.empty()) in_.expect(">");
  return type;
}

Ints ValueReader::fixed_shape(const ValueInfoProto& type) const {
  if (!type.shape) in_.refuse("a constant needs a tensor type with a shape");
  Ints shape;
  for (const onnx::DimensionProto& dimension : *type.shape) {
    if (!dimension.size) in_.refuse("a constant cannot have a size of '?'");
    shape.push_back(*dimension.size);
  }
  return shape;
}

Text ValueReader::dense() {
  const DenseLiteral literal = dense_literal(in_);
  in_.expect(":");
  const ValueInfoProto declared = type();
  const Ints shape = fixed_shape(declared);
  Int count = 1;
  for (const Int extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count) || count > max_dense_elements)
      in_.refuse("a constant has more than the limit of {} elements", max_dense_elements);
  }
  const DType dtype = onnx::dtype_of(declared.element_type);
  const auto size = static_cast<Int>(size_of(dtype));

  std::string bytes = bytes_of(in_, literal, dtype, count);
  if (std::ssize(bytes) == size) {
    bytes.resize(count * size);
    for (Int i = size; i < count * size; ++i) bytes[i] = bytes[i - size];
  }
  if (std::ssize(bytes) != count * size)
    in_.refuse("a constant of the shape {} has {} elements", shape, std::ssize(bytes) / size);
  if (bits_of(dtype) == 4) {
    bytes.resize((count + 1) / 2 * 2);
    for (Int i = 0; i < count; i += 2) bytes[i / 2] = static_cast<char>((bytes[i] & 15) | bytes[i + 1] << 4);
    bytes.resize((count + 1) / 2);
  }
  return keep(onnx::tensor_message("", declared.element_type, shape, bytes));
}

Text ValueReader::external_tensor(const ValueInfoProto& type, Text location, Int offset, std::optional<Int> size) {
  if (location.find("_ORT_MEM_ADDR_") != Text::npos)
    in_.refuse("a constant claims to be at an address in memory, and only files are read");
  std::map<std::string, std::string> entries{{"location", std::string(location)}, {"offset", std::to_string(offset)}};
  if (size) entries["length"] = std::to_string(*size);
  return keep(onnx::tensor_message(location, type.element_type, fixed_shape(type), "", entries));
}

AttributeProto ValueReader::attribute(int depth) {
  if (depth > onnx::max_nesting) in_.refuse("attributes nest deeper than the limit of {}", onnx::max_nesting);
  AttributeProto value;
  const auto append = [&](const AttributeProto& item) {
    if (item.integer) value.integers.push_back(*item.integer);
    if (item.real) value.reals.push_back(*item.real);
    if (item.text) value.texts.push_back(*item.text);
  };
  const char next = in_.peek();
  if (next == '"' || next == '@') {
    value.text = keep(next == '"' ? in_.string() : std::string(in_.word()));
  } else if (in_.accept("[")) {
    in_.list("]", [&] { append(attribute(depth + 1)); });
  } else if (next == '{') {
    dictionary(depth + 1);
  } else if (in_.accept("dense")) {
    value.tensor = dense();
  } else if (in_.accept("dense_resource")) {
    in_.refuse("dense_resource is not supported. Print the module with its constants inline");
  } else if (in_.accept("true") || in_.accept("false")) {
    value.integer = next == 't' ? 1 : 0;
  } else if (next == '-' || std::isdigit(static_cast<unsigned char>(next)) != 0) {
    const Text spelled = in_.number();
    const DType dtype = in_.accept(":")                   ? onnx::dtype_of(type().element_type)
                        : spelled.find('.') != Text::npos ? DType::f64
                                                          : DType::i64;
    const Number given = number_spelled(in_, spelled, dtype);
    if (is_float(dtype)) value.real = given.real;
    if (!is_float(dtype)) value.integer = given.integer;
  } else if (next == '#') {
    in_.word();
    if (in_.peek() == '<') in_.skip_group();
  } else {
    value.integer = type().element_type;
  }
  return value;
}

std::vector<AttributeProto> ValueReader::dictionary(int depth) {
  std::vector<AttributeProto> entries;
  if (!in_.accept("{")) return entries;
  in_.list("}", [&] {
    const Text name = keep(in_.peek() == '"' ? in_.string() : std::string(in_.word()));
    if (in_.accept("=")) entries.emplace_back(attribute(depth)).name = name;
  });
  return entries;
}

}  // namespace ferrule::mlir
