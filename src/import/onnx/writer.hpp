// Encodes ONNX's messages. It needs nothing else of Ferrule, so that the ONNX Runtime plugin can use it too.
#pragma once

#include <map>
#include <optional>
#include <protozero/pbf_writer.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::onnx {

/// Fields are added under their numbers in `onnx.proto`.
class Message {
 public:
  Message& integer(unsigned field, std::int64_t value) {
    protozero::pbf_writer(bytes).add_int64(field, value);
    return *this;
  }
  Message& real(unsigned field, float value) {
    protozero::pbf_writer(bytes).add_float(field, value);
    return *this;
  }
  /// A string, or another message.
  Message& text(unsigned field, std::string_view value) {
    protozero::pbf_writer(bytes).add_bytes(field, value.data(), value.size());
    return *this;
  }

  std::string bytes;
};

/// Its elements are `raw`, or else in the file that the entries of `external` describe.
inline std::string tensor_message(std::string_view name, std::int64_t element_type, std::span<const std::int64_t> shape,
                                  std::string_view raw, const std::map<std::string, std::string>& external = {}) {
  Message tensor;
  for (const std::int64_t extent : shape) tensor.integer(1, extent);
  tensor.integer(2, element_type).text(8, name);
  for (const auto& [key, value] : external) tensor.text(13, Message().text(1, key).text(2, value).bytes);
  return std::move((external.empty() ? tensor.text(9, raw) : tensor.integer(14, 1)).bytes);
}

}  // namespace ferrule::onnx
