// Reading protobuf fields whose wire type the file, not the schema, has the last word on.
#pragma once

#include <protozero/pbf_reader.hpp>

#include "import/onnx/proto.hpp"

namespace ferrule::onnx {

using Reader = protozero::pbf_reader;
using Wire = protozero::pbf_wire_type;

inline void expect_wire(const Reader& reader, Wire wire) {
  if (reader.wire_type() != wire) throw protozero::unknown_pbf_wire_type_exception();
}

inline Text text_field(Reader& reader) {
  expect_wire(reader, Wire::length_delimited);
  const auto view = reader.get_view();
  return {view.data(), view.size()};
}

inline Int integer_field(Reader& reader) {
  expect_wire(reader, Wire::varint);
  return reader.get_int64();
}

/// Repeated fields may come packed or one by one.
inline void append_integers(Reader& reader, Ints& list) {
  if (reader.wire_type() != Wire::length_delimited) return list.push_back(integer_field(reader));
  for (const Int value : reader.get_packed_int64()) list.push_back(value);
}

template <class Real>
void append_reals(Reader& reader, std::vector<double>& list) {
  constexpr bool is_single = sizeof(Real) == 4;
  if (reader.wire_type() != Wire::length_delimited) {
    expect_wire(reader, is_single ? Wire::fixed32 : Wire::fixed64);
    return list.push_back(is_single ? reader.get_float() : reader.get_double());
  }
  const Text packed = text_field(reader);
  const auto count = static_cast<Int>(packed.size() / sizeof(Real));
  for (Int i = 0; i < count; ++i)
    list.push_back(load_element(is_single ? DType::f32 : DType::f64, packed.data(), i).real);
}

/// Calls `visit(tag, reader)` for each field. It returns false for a field that it leaves unread.
template <class Visit>
void for_each_field(Text message, Visit visit) {
  for (Reader reader(message.data(), message.size()); reader.next();) {
    if (!visit(reader.tag(), reader)) reader.skip();
  }
}

/// The last string or message with this tag.
inline std::optional<Text> find_field(Text message, unsigned wanted) {
  std::optional<Text> found;
  for_each_field(message, [&](unsigned tag, Reader& reader) {
    if (tag == wanted) found = text_field(reader);
    return tag == wanted;
  });
  return found;
}

inline std::optional<Int> find_integer(Text message, unsigned wanted) {
  std::optional<Int> found;
  for_each_field(message, [&](unsigned tag, Reader& reader) {
    if (tag == wanted) found = integer_field(reader);
    return tag == wanted;
  });
  return found;
}

}  // namespace ferrule::onnx
