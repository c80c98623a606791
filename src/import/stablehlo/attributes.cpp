#include "import/stablehlo/attributes.hpp"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "graph/graph.hpp"
#include "import/mlir/literals.hpp"
#include "import/onnx/proto.hpp"

namespace ferrule::stablehlo {
namespace {

// As for a tensor in a graph.
constexpr Int max_elements = Int{1} << 48;

void read_element_type(Scanner& in, TensorType& type) {
  type.is_complex = in.accept("complex");
  if (type.is_complex) in.expect("<");
  const std::string_view name = in.word();
  if (const auto code = mlir::element_code(name)) {
    type.dtype = onnx::dtype_of(*code);
  } else {
    type.unsupported = name;
    if (in.peek() == '<') in.skip_group();
  }
  if (type.is_complex && type.dtype != DType::f32 && type.dtype != DType::f64)
    in.refuse("the parts of a complex number are f32 or f64, not {}", name);
  if (type.is_complex) in.expect(">");
}

Attribute read_dense(Scanner& in) {
  const mlir::DenseLiteral literal = mlir::dense_literal(in);
  in.expect(":");
  Attribute attribute{.type = read_type(in)};
  const TensorType& type = attribute.type;
  if (!type.unsupported.empty()) return attribute;
  Ints shape;
  Int count = 1;
  for (const std::optional<Int> size : type.shape) {
    if (!size) in.refuse("a constant cannot have a size of '?'");
    if (__builtin_mul_overflow(count, *size, &count) || count > max_elements) in.refuse("a constant is too large");
    shape.push_back(*size);
  }
  const std::string bytes = bytes_of(in, literal, type.dtype, count);
  const Int element_bytes = static_cast<Int>(size_of(type.dtype)) * (type.is_complex ? 2 : 1);
  if (std::ssize(bytes) == element_bytes) {
    shape.clear();
  } else if (std::ssize(bytes) != count * element_bytes) {
    in.refuse("a constant of the shape {} has {} elements", shape, std::ssize(bytes) / element_bytes);
  }
  if (type.is_complex) shape.push_back(2);
  std::memcpy(attribute.elements.emplace(type.dtype, shape).data(), bytes.data(), bytes.size());
  return attribute;
}

/// `name = value, ...` up to `closing`. A name may stand alone.
Attributes read_fields(Scanner& in, std::string_view closing, int depth) {
  Attributes fields;
  in.list(closing, [&] {
    std::string name = in.peek() == '"' ? in.string() : std::string(in.word());
    fields.push_back(in.accept("=") ? read_attribute(in, depth + 1) : Attribute());
    fields.back().name = std::move(name);
    if (in.accept(":")) read_type(in);
  });
  return fields;
}

/// `#dialect.name<...>`. Only StableHLO's own can change a result.
Attribute read_dialect_attribute(Scanner& in, int depth) {
  const std::string_view name = in.word();
  Attribute attribute;
  if (name == "#stablehlo") {
    in.expect("<");
    in.word();
    attribute.text = in.word();
    in.expect(">");
  } else if (name == "#stablehlo.conv") {
    in.expect("<");
    attribute = read_layouts(in);
    in.expect(">");
  } else if (name == "#stablehlo.result_accuracy_mode") {
    in.expect("<");
    attribute.text = in.word();
    in.expect(">");
  } else if (name.starts_with("#stablehlo.") && name != "#stablehlo.bounds") {
    in.expect("<");
    attribute.items = read_fields(in, ">", depth);
  } else if (in.peek() == '<') {
    in.skip_group();
  }
  return attribute;
}

}  // namespace

TensorType read_type(Scanner& in) {
  TensorType type;
  if (!in.accept("tensor")) {
    read_element_type(in, type);
    return type;
  }
  in.expect("<");
  bool is_unranked = false;
  while (const auto size = in.dimension()) {
    type.shape.push_back(mlir::parsed<Int>(*size));
    is_unranked |= *size == "*";
    if (*size != "?" && *size != "*" && type.shape.back().value_or(max_elements + 1) > max_elements)
      in.refuse("'{}' is no size", *size);
    if (type.shape.size() > ir::max_rank) in.refuse("a tensor has more than the limit of {} axes", ir::max_rank);
  }
  read_element_type(in, type);
  if (is_unranked) type.unsupported = "tensor<*>";
  // Bounds on the dynamic sizes, which change no result.
  if (in.accept(",")) {
    in.word();
    if (in.peek() == '<') in.skip_group();
  }
  in.expect(">");
  return type;
}

std::vector<TensorType> read_types(Scanner& in) {
  if (!in.accept("(")) return {read_type(in)};
  std::vector<TensorType> types;
  in.list(")", [&] { types.push_back(read_type(in)); });
  return types;
}

std::string read_symbol(Scanner& in) {
  in.expect("@");
  return in.peek() == '"' ? in.string() : std::string(in.word());
}

Attribute read_attribute(Scanner& in, int depth) {
  if (depth > max_nesting) in.refuse("attributes nest deeper than the limit of {}", max_nesting);
  const char next = in.peek();
  if (next == '"') return {.text = in.string()};
  if (next == '@') return {.text = read_symbol(in)};
  if (next == '#') return read_dialect_attribute(in, depth);
  if (next == '{') return {.items = read_dictionary(in, depth)};
  if (next == '-' || std::isdigit(static_cast<unsigned char>(next)) != 0) return {.text = std::string(in.number())};
  if (in.accept("<")) return {.items = read_fields(in, ">", depth)};
  if (in.accept("dense")) return read_dense(in);
  if (in.accept("dense_resource"))
    in.refuse("dense_resource is not supported. Print the module with its constants inline");

  Attribute attribute;
  const auto read_item = [&] {
    attribute.items.push_back(read_attribute(in, depth + 1));
    if (in.accept(":")) read_type(in);
  };
  if (in.accept("[")) {
    in.list("]", read_item);
  } else if (in.accept("array")) {
    in.expect("<");
    in.word();
    in.accept(":");
    in.list(">", read_item);
  } else if (next == '(') {
    // A function's type, which its body repeats.
    read_types(in);
    in.expect("->");
    read_types(in);
  } else {
    attribute.text = in.word();
    if (in.peek() == '<') in.skip_group();
  }
  return attribute;
}

Attributes read_dictionary(Scanner& in, int depth) {
  return in.accept("{") ? read_fields(in, "}", depth) : Attributes();
}

Attribute read_layouts(Scanner& in) {
  Attribute layouts;
  for (const std::string_view before : {"", "x", "->"}) {
    if (!before.empty()) in.expect(before);
    Attributes& axes = layouts.items.emplace_back().items;
    in.expect("[");
    in.list("]", [&] { axes.push_back({.text = std::string(in.word())}); });
  }
  return layouts;
}

const Attribute* find_attribute(const Attributes& attributes, std::string_view name) {
  if (const auto found = std::ranges::find(attributes, name, &Attribute::name); found != attributes.end())
    return &*found;
  for (const Attribute& outer : attributes) {
    // These are the user's own notes, under any names.
    if (outer.name == "mhlo.frontend_attributes") continue;
    if (const auto found = std::ranges::find(outer.items, name, &Attribute::name); found != outer.items.end())
      return &*found;
  }
  return nullptr;
}

}  // namespace ferrule::stablehlo
