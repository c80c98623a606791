#include "import/mlir/values.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstring>

#include "import/onnx/writer.hpp"

namespace ferrule::mlir {
namespace {

using onnx::AttributeProto;
using onnx::ValueInfoProto;

// One number stands for a whole tensor, so a few bytes of text could ask for all memory.
constexpr Int max_dense_elements = Int{1} << 30;

/// Its code in `TensorProto.DataType`.
std::optional<Int> element_code(Text name) {
  static const std::map<Text, Int> codes{
      {"f32", 1},   {"ui8", 2},       {"i8", 3},          {"ui16", 4},    {"i16", 5},         {"i32", 6},
      {"i64", 7},   {"i1", 9},        {"f16", 10},        {"f64", 11},    {"ui32", 12},       {"ui64", 13},
      {"bf16", 16}, {"f8E4M3FN", 17}, {"f8E4M3FNUZ", 18}, {"f8E5M2", 19}, {"f8E5M2FNUZ", 20}, {"ui4", 21},
      {"i4", 22},   {"f4E2M1FN", 23}, {"f8E8M0FNU", 24},  {"index", 7}};
  const auto found = codes.find(name.starts_with("si") ? name.substr(1) : name);
  return found == codes.end() ? std::nullopt : std::optional(found->second);
}

template <class T, class... Base>
std::optional<T> parsed(Text text, Base... base) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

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
  if (!element_code(element)) in_.refuse("the type '{}' is not supported", element);
  type.element_type = *element_code(element);
  if (!type.kind.empty()) in_.expect(">");
  return type;
}

// A float in hexadecimal gives its bits.
Number ValueReader::number(Text spelled, DType dtype) const {
  if (spelled == "true" || spelled == "false") return number_of(spelled == "true" ? 1 : 0, dtype);
  if (const auto bits = spelled.starts_with("0x") ? parsed<std::uint64_t>(spelled.substr(2), 16) : std::nullopt) {
    return load_element(dtype, &*bits, 0);
  }
  if (const auto real = is_float(dtype) ? parsed<double>(spelled) : std::nullopt) return {.real = *real};
  const std::optional<Int> integer =
      dtype == DType::u64 ? parsed<std::uint64_t>(spelled) : std::optional<std::uint64_t>(parsed<Int>(spelled));
  if (is_float(dtype) || !integer ||
      convert({.integer = *integer}, dtype == DType::u64 ? dtype : DType::i64, dtype).integer != *integer) {
    in_.refuse("'{}' is no number of the type {}", spelled, name_of(dtype));
  }
  return {.integer = *integer};
}

void ValueReader::elements(std::vector<Text>& into, int depth) {
  if (depth > onnx::max_nesting) in_.refuse("lists nest deeper than the limit of {}", onnx::max_nesting);
  if (in_.accept("[")) return in_.list("]", [&] { elements(into, depth + 1); });
  into.push_back(in_.accept("true") ? "true" : in_.accept("false") ? "false" : in_.number());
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
  in_.expect("<");
  const std::optional<std::string> hex = in_.peek() == '"' ? std::optional(in_.string()) : std::nullopt;
  std::vector<Text> listed;
  if (!hex && in_.peek() != '>') elements(listed, 0);
  in_.expect(">");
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

  std::string bytes(listed.size() * size, '\0');
  for (Int i = 0; i < std::ssize(listed); ++i) store_element(dtype, bytes.data(), i, number(listed[i], dtype));
  for (std::size_t i = 2; hex && i < hex->size(); i += 2) {
    const auto byte = parsed<std::uint8_t>(Text(*hex).substr(i, 2), 16);
    if (!byte || !hex->starts_with("0x") || hex->size() % 2 != 0) in_.refuse("a constant's string is not hexadecimal");
    // Booleans come as bits, unless there is a byte for each.
    const bool holds_bits = dtype == DType::boolean && std::ssize(*hex) - 2 != 2 * count;
    for (int bit = 0; holds_bits && bit < 8 && std::ssize(bytes) < count; ++bit)
      bytes += static_cast<char>(*byte >> bit & 1);
    if (!holds_bits) bytes += static_cast<char>(*byte);
  }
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
    const Number given = number(spelled, dtype);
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
