#include "import/mlir/literals.hpp"

#include <map>

#include "import/onnx/proto.hpp"

namespace ferrule::mlir {
namespace {

using onnx::Text;

void read_elements(Scanner& in, std::vector<Text>& into, int depth) {
  if (depth > onnx::max_nesting) in.refuse("lists nest deeper than the limit of {}", onnx::max_nesting);
  const auto read_inner = [&] { read_elements(in, into, depth + 1); };
  if (in.accept("[")) return in.list("]", read_inner);
  if (in.accept("(")) return in.list(")", read_inner);
  into.push_back(in.accept("true") ? "true" : in.accept("false") ? "false" : in.number());
}

}  // namespace

std::optional<Int> element_code(Text name) {
  static const std::map<Text, Int> codes{
      {"f32", 1},   {"ui8", 2},       {"i8", 3},          {"ui16", 4},    {"i16", 5},         {"i32", 6},
      {"i64", 7},   {"i1", 9},        {"f16", 10},        {"f64", 11},    {"ui32", 12},       {"ui64", 13},
      {"bf16", 16}, {"f8E4M3FN", 17}, {"f8E4M3FNUZ", 18}, {"f8E5M2", 19}, {"f8E5M2FNUZ", 20}, {"ui4", 21},
      {"i4", 22},   {"f4E2M1FN", 23}, {"f8E8M0FNU", 24},  {"index", 7}};
  const auto found = codes.find(name.starts_with("si") ? name.substr(1) : name);
  return found == codes.end() ? std::nullopt : std::optional(found->second);
}

Number number_spelled(const Scanner& in, Text spelled, DType dtype) {
  if (spelled == "true" || spelled == "false") return number_of(spelled == "true" ? 1 : 0, dtype);
  if (const auto bits = spelled.starts_with("0x") ? parsed<std::uint64_t>(spelled.substr(2), 16) : std::nullopt) {
    return load_element(dtype, &*bits, 0);
  }
  if (const auto real = is_float(dtype) ? parsed<double>(spelled) : std::nullopt) return {.real = *real};
  const std::optional<Int> integer =
      dtype == DType::u64 ? parsed<std::uint64_t>(spelled) : std::optional<std::uint64_t>(parsed<Int>(spelled));
  if (is_float(dtype) || !integer ||
      convert({.integer = *integer}, dtype == DType::u64 ? dtype : DType::i64, dtype).integer != *integer) {
    in.refuse("'{}' is no number of the type {}", spelled, name_of(dtype));
  }
  return {.integer = *integer};
}

DenseLiteral dense_literal(Scanner& in) {
  DenseLiteral literal;
  in.expect("<");
  if (in.peek() == '"') {
    literal.hex = in.string();
  } else if (in.peek() != '>') {
    read_elements(in, literal.listed, 0);
  }
  in.expect(">");
  return literal;
}

std::string bytes_of(const Scanner& in, const DenseLiteral& literal, DType dtype, Int count) {
  const auto& [hex, listed] = literal;
  std::string bytes(listed.size() * size_of(dtype), '\0');
  for (Int i = 0; i < std::ssize(listed); ++i)
    store_element(dtype, bytes.data(), i, number_spelled(in, listed[i], dtype));
  if (!hex) return bytes;
  if (!hex->starts_with("0x") || hex->size() % 2 != 0) in.refuse("a constant's string is not hexadecimal");
  // Booleans come as bits, unless there is a byte for each.
  const bool holds_bits = dtype == DType::boolean && std::ssize(*hex) - 2 != 2 * count;
  bytes.reserve(hex->size() / 2);
  for (std::size_t i = 2; i < hex->size(); i += 2) {
    const auto byte = parsed<std::uint8_t>(Text(hex->data() + i, 2), 16);
    if (!byte) in.refuse("a constant's string is not hexadecimal");
    for (int bit = 0; holds_bits && bit < 8 && std::ssize(bytes) < count; ++bit)
      bytes += static_cast<char>(*byte >> bit & 1);
    if (!holds_bits) bytes += static_cast<char>(dtype == DType::boolean ? *byte != 0 : *byte);
  }
  return bytes;
}

}  // namespace ferrule::mlir
