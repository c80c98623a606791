#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "base/check.hpp"
#include "import/onnx/strings.hpp"
#include "import/onnx/wire.hpp"

namespace ferrule::onnx {
namespace {

// A sparse tensor is made dense, so a few bytes of a model could ask for all memory.
constexpr Int max_sparse_elements = Int{1} << 30;

constexpr unsigned external_data_field = 13;

struct TensorProto {
  Text name;
  Ints shape;
  Int element_type = 0;
  std::optional<Text> raw;
  Ints integers;
  std::vector<double> reals;
  std::vector<Text> strings;
  std::map<Text, Text> external;
  bool is_external = false;
};

TensorProto parse_tensor(Text message) {
  TensorProto tensor;
  for_each_field(message, [&](unsigned tag, Reader& reader) {
    switch (tag) {
      case 1: append_integers(reader, tensor.shape); break;
      case 2: tensor.element_type = integer_field(reader); break;
      case 4: append_reals<float>(reader, tensor.reals); break;
      case 5:
      case 7:
      case 11: append_integers(reader, tensor.integers); break;
      case 6: tensor.strings.push_back(text_field(reader)); break;
      case 8: tensor.name = text_field(reader); break;
      case 9: tensor.raw = text_field(reader); break;
      case 10: append_reals<double>(reader, tensor.reals); break;
      case external_data_field: {
        const Text entry = text_field(reader);
        tensor.external[find_field(entry, 1).value_or("")] = find_field(entry, 2).value_or("");
        break;
      }
      case 14: tensor.is_external = integer_field(reader) == 1; break;
      default: return false;
    }
    return true;
  });
  return tensor;
}

Int checked_count(Text name, const Ints& shape) {
  Int count = 1;
  for (const Int extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count) || count > Int{1} << 48) {
      fail("tensor '{}' has the impossible shape {}", name, shape);
    }
  }
  return count;
}

/// The typed fields hold floats by value, and everything else as its bits.
Bytes bytes_of_fields(const TensorProto& tensor, DType dtype) {
  const bool is_real = dtype == DType::f32 || dtype == DType::f64;
  const std::size_t count = is_real ? tensor.reals.size() : tensor.integers.size();
  const std::size_t size = size_of(dtype);
  const auto memory = allocate(count * size);
  for (std::size_t i = 0; i < count; ++i) {
    if (is_real) store_element(dtype, memory.get(), static_cast<Int>(i), {.real = tensor.reals[i]});
    if (!is_real) std::memcpy(memory.get() + i * size, &tensor.integers[i], size);
  }
  return {{memory.get(), count * size}, memory};
}

template <class Read>
auto read_undamaged(Read read) {
  try {
    return read();
  } catch (const protozero::exception&) {
    fail("a tensor in the model is damaged");
  }
}

// In the order of TensorProto.DataType.
constexpr auto element_types = [] {
  using enum DType;
  constexpr std::optional<DType> none;
  return std::array<std::optional<DType>, 27>{none,       f32,    u8,         i8,  u16, i16,    i32,    i64,  none,
                                              boolean,    f16,    f64,        u32, u64, none,   none,   bf16, f8e4m3,
                                              f8e4m3fnuz, f8e5m2, f8e5m2fnuz, u4,  i4,  f4e2m1, f8e8m0, u2,   i2};
}();

}  // namespace

Int element_type_of(DType dtype) { return std::ranges::find(element_types, dtype) - element_types.begin(); }

DType dtype_of(Int element_type) {
  if (element_type == string_type) refuse_text();
  if (element_type == 14 || element_type == 15) fail("complex numbers are not supported");
  const auto dtype =
      element_type >= 0 && element_type < std::ssize(element_types) ? element_types[element_type] : std::nullopt;
  if (!dtype) fail("element type {} is not supported", element_type);
  return *dtype;
}

void copy_external_files(ModelProto& model) {
  TensorReader reader(model);
  const auto copy = [&](Text message, bool is_sparse) {
    const std::vector<Text> parts =
        is_sparse ? std::vector{find_field(message, 1).value_or(""), find_field(message, 2).value_or("")}
                  : std::vector{message};
    for (const Text part : parts) {
      const Text location = metadata_in(part, external_data_field)["location"];
      if (location.empty() || model.external_files.contains(location)) continue;
      model.external_files.emplace(location, copy_of(reader.external_file(find_field(part, 8).value_or(""), location)));
    }
  };
  const auto visit = [&](const GraphProto& graph) {
    for (const InitializerProto& initializer : graph.initializers) copy(initializer.message, initializer.is_sparse);
    for (const NodeProto& node : graph.nodes) {
      for (const AttributeProto& attribute : node.attributes) {
        if (attribute.tensor) copy(*attribute.tensor, false);
        if (attribute.sparse_tensor) copy(*attribute.sparse_tensor, true);
      }
    }
  };
  read_undamaged([&] { for_each_graph(model, visit); });
}

std::optional<std::pair<Ints, std::vector<Text>>> strings_in(Text tensor) {
  return read_undamaged([&]() -> std::optional<std::pair<Ints, std::vector<Text>>> {
    if (find_integer(tensor, 2) != string_type) return std::nullopt;
    const TensorProto proto = parse_tensor(tensor);
    if (checked_count(proto.name, proto.shape) != std::ssize(proto.strings))
      fail("tensor '{}' has the shape {}, but {} strings", proto.name, proto.shape, proto.strings.size());
    return std::pair(proto.shape, proto.strings);
  });
}

const Bytes& TensorReader::external_file(Text name, Text location) {
  if (const auto found = model_.external_files.find(location); found != model_.external_files.end())
    return found->second;
  // Only the text is checked. The Hugging Face cache makes every file a link to another folder.
  const std::filesystem::path relative = std::filesystem::path(location).lexically_normal();
  if (location.empty() || relative.is_absolute() || *relative.begin() == "..") {
    fail("tensor '{}' keeps its data in '{}', which is not inside the model's folder", name, location);
  }
  if (!model_.directory) {
    fail("tensor '{}' keeps its data in the file '{}'. Compile the model from its path, so that it is found", name,
         location);
  }
  if (!files_.contains(location)) files_[location] = map_file(*model_.directory / relative);
  return files_[location];
}

Bytes TensorReader::external_data(Text name, const std::map<Text, Text>& entries) {
  const Text location = entries.contains("location") ? entries.at("location") : "";
  const Bytes& file = external_file(name, location);
  const auto number = [&](Text key, std::size_t value) {
    const Text text = entries.contains(key) ? entries.at(key) : "";
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (!text.empty() && (error != std::errc() || end != text.end())) {
      fail("tensor '{}' has the {} '{}', which is no byte count", name, key, text);
    }
    return value;
  };
  const std::size_t offset = number("offset", 0);
  const std::size_t length = number("length", file.span.size() - std::min(offset, file.span.size()));
  if (offset > file.span.size() || length > file.span.size() - offset) {
    fail("'{}' is {}: tensor '{}' needs {} bytes from offset {}, and the file has {}", location,
         is_git_lfs_pointer(file.text()) ? "a Git LFS pointer" : "truncated", name, length, offset, file.span.size());
  }
  return {file.span.subspan(offset, length), file.owner};
}

Tensor TensorReader::read(Text message) {
  return read_undamaged([&] {
    const TensorProto proto = parse_tensor(message);
    const DType dtype = dtype_of(proto.element_type);
    const Int count = checked_count(proto.name, proto.shape);
    const Bytes data = proto.is_external ? external_data(proto.name, proto.external)
                       : proto.raw       ? Bytes{std::as_bytes(std::span(*proto.raw)), model_.bytes.owner}
                                         : bytes_of_fields(proto, dtype);
    const int bits = dtype == DType::boolean ? 8 : bits_of(dtype);
    const auto needed = static_cast<std::size_t>((count * bits + 7) / 8);
    const bool runs_to_end_of_file = proto.is_external && !proto.external.contains("length");
    if (runs_to_end_of_file ? data.span.size() < needed : data.span.size() != needed) {
      fail("tensor '{}' is {}{} and needs {} bytes, but has {}", proto.name, name_of(dtype), proto.shape, needed,
           data.span.size());
    }
    if (bits >= 8) return Tensor(dtype, proto.shape, const_cast<std::byte*>(data.span.data()), data.owner);
    Tensor unpacked(dtype, proto.shape);
    const std::span codes = unpacked.values<std::uint8_t>();
    for (Int i = 0; i < count; ++i) {
      codes[i] = (std::to_integer<int>(data.span[i * bits / 8]) >> (i * bits % 8)) & ((1 << bits) - 1);
    }
    return unpacked;
  });
}

Tensor TensorReader::read_sparse(Text message) {
  return read_undamaged([&] {
    const Tensor values = read(find_field(message, 1).value_or(""));
    const Tensor indices = read(find_field(message, 2).value_or(""));
    Ints shape;
    for_each_field(message, [&](unsigned tag, Reader& reader) {
      if (tag == 3) append_integers(reader, shape);
      return tag == 3;
    });
    const Int count = checked_count("sparse", shape);
    if (count > max_sparse_elements)
      fail("a sparse tensor has {} elements, and the limit is {}", count, max_sparse_elements);
    // An index is either a row-major offset or a whole position.
    const Ints extents = indices.shape().size() == 1 ? Ints{count} : shape;
    if (indices.size() != values.size() * std::ssize(extents))
      fail("a sparse tensor's indices do not match its values");
    Tensor dense = zeroed_tensor(values.dtype(), shape);
    for (Int i = 0, next = 0; i < values.size(); ++i) {
      Int offset = 0;
      for (const Int extent : extents) {
        const Int at = element(indices, next++).integer;
        if (at < 0 || at >= extent) fail("a sparse tensor's index {} is out of range", at);
        offset = offset * extent + at;
      }
      store_element(dense.dtype(), dense.data(), offset, element(values, i));
    }
    return dense;
  });
}

}  // namespace ferrule::onnx
