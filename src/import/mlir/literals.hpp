// Element types, numbers and `dense<...>` literals, which every dialect spells alike.
#pragma once

#include <charconv>
#include <vector>

#include "base/number.hpp"
#include "import/mlir/scanner.hpp"

namespace ferrule::mlir {

/// Null unless the whole text is one number.
template <class T, class... Base>
std::optional<T> parsed(std::string_view text, Base... base) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

/// Of a type such as "ui8": its code in ONNX's `TensorProto.DataType`.
std::optional<Int> element_code(std::string_view name);

/// A float in hexadecimal gives its bits.
Number number_spelled(const Scanner& in, std::string_view spelled, DType dtype);

/// Its type follows it in the text, so the elements wait as they are written.
struct DenseLiteral {
  std::optional<std::string> hex;
  std::vector<std::string_view> listed;  ///< A complex number is two.
};
/// Reads `<...>`, after the word `dense`.
DenseLiteral dense_literal(Scanner& in);
/// The elements that are written: all `count` of them, or one for all, unless the text is wrong.
std::string bytes_of(const Scanner& in, const DenseLiteral& literal, DType dtype, Int count);

}  // namespace ferrule::mlir
