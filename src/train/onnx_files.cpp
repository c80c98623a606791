#include "train/onnx_files.hpp"

#include <algorithm>
#include <cstring>

#include "import/onnx/wire.hpp"
#include "import/onnx/writer.hpp"
#include "train/checkpoint.hpp"

namespace ferrule::train {
namespace {

using onnx::Message, onnx::Text;

constexpr std::size_t max_inline_bytes = std::size_t{1800} << 20;
// Shape inference reads small tensors, and looks in no other file.
constexpr std::size_t min_external_bytes = 1024;

Tensor packed(const Tensor& value) {
  const int bits = value.dtype() == DType::boolean ? 8 : bits_of(value.dtype());
  if (bits >= 8) return value;
  Tensor bytes = zeroed_tensor(DType::u8, {(value.size() * bits + 7) / 8});
  for (Int i = 0; i < value.size(); ++i)
    bytes.values<std::uint8_t>()[i * bits / 8] |= (value.values<std::uint8_t>()[i] & ((1 << bits) - 1))
                                                  << (i * bits % 8);
  return bytes;
}

/// Copies a message. `edit` sees each string and message in it, and returns true if it has written something else.
std::string edited(Text message, const std::function<bool(unsigned tag, Text field, Message& out)>& edit) {
  Message out;
  const char* start = message.data();
  for (onnx::Reader reader(message.data(), message.size()); reader.next(); start = reader.data().data()) {
    const unsigned tag = reader.tag();
    if (reader.wire_type() != onnx::Wire::length_delimited) {
      reader.skip();
    } else if (edit(tag, onnx::text_field(reader), out)) {
      continue;
    }
    out.bytes.append(start, reader.data().data());
  }
  return std::move(out.bytes);
}

/// Each function takes the message of its name. Fields go by their numbers in `onnx.proto`.
struct Rewriter {
  using Part = std::string (Rewriter::*)(Text);

  std::string with_parts(Text message, const std::map<unsigned, Part>& parts) {
    return edited(message, [&](unsigned tag, Text field, Message& out) {
      if (parts.contains(tag)) out.text(tag, (this->*parts.at(tag))(field));
      return parts.contains(tag);
    });
  }

  std::string model(Text message) {
    return with_parts(message, {{7, &Rewriter::main_graph}, {25, &Rewriter::function}});
  }
  std::string main_graph(Text message) { return with_parts(message, {{1, &Rewriter::node}, {5, &Rewriter::weight}}); }
  std::string graph(Text message) { return with_parts(message, {{1, &Rewriter::node}, {5, &Rewriter::tensor}}); }
  std::string function(Text message) { return with_parts(message, {{7, &Rewriter::node}}); }
  std::string attribute(Text message) { return with_parts(message, {{5, &Rewriter::tensor}, {6, &Rewriter::graph}}); }

  std::string node(Text message) {
    const Text op = onnx::find_field(message, 4).value_or("");
    int inputs = 0;
    int outputs = 0;
    const std::string for_inference = edited(message, [&](unsigned tag, Text field, Message&) {
      if (op == "Dropout") return tag == 1 && ++inputs > 2;
      return op == "BatchNormalization" &&
             (tag == 2 ? ++outputs > 1 : tag == 5 && onnx::find_field(field, 1) == "training_mode");
    });
    return with_parts(for_inference, {{5, &Rewriter::attribute}});
  }

  std::string weight(Text message) {
    const auto found = weights.find(std::string(onnx::find_field(message, 8).value_or("")));
    return found == weights.end() ? tensor(message) : file.tensor(found->first, found->second);
  }

  /// External data is brought along, since the new file may be in another folder.
  std::string tensor(Text message) {
    if (!onnx::find_field(message, 13)) return std::string(message);
    return file.tensor(onnx::find_field(message, 8).value_or(""), reader.read(message));
  }

  OnnxFile& file;
  const std::map<std::string, Tensor>& weights;
  onnx::TensorReader reader;
};

}  // namespace

OnnxFile::OnnxFile(const std::filesystem::path& path, std::size_t other_bytes)
    : path_(path),
      data_path_(path.string() + ".data"),
      replaced_data_path_(path.string() + ".2.data"),
      inline_bytes_(other_bytes) {
  // Two names take turns, so that the earlier model keeps its data until the new one is in place.
  std::error_code ignored;
  const bool is_in_use = std::filesystem::exists(data_path_, ignored) &&
                         std::filesystem::is_regular_file(path, ignored) &&
                         map_file(path).text().find(data_path_.filename().string()) != Text::npos;
  if (is_in_use) std::swap(data_path_, replaced_data_path_);
}

std::string OnnxFile::tensor(std::string_view name, const Tensor& value) {
  const Tensor raw = packed(value);
  const Int type = onnx::element_type_of(value.dtype());
  if (raw.bytes() < min_external_bytes || (inline_bytes_ += raw.bytes()) <= max_inline_bytes)
    return onnx::tensor_message(name, type, value.shape(), raw_bytes(raw));
  external_.push_back(raw);
  const std::size_t offset = std::exchange(external_bytes_, external_bytes_ + raw.bytes());
  return onnx::tensor_message(name, type, value.shape(), "",
                              {{"location", data_path_.filename().string()},
                               {"offset", std::to_string(offset)},
                               {"length", std::to_string(raw.bytes())}});
}

void OnnxFile::write(const std::string& model) const {
  if (!external_.empty()) {
    write_file(data_path_, [&](const runtime::File& data) {
      for (const Tensor& tensor : external_) data.write(raw_bytes(tensor));
    });
  }
  write_file(path_, [&](const runtime::File& file) { file.write(model); });
  std::error_code ignored;
  if (!external_.empty()) std::filesystem::remove(replaced_data_path_, ignored);
}

void write_with_weights(const std::filesystem::path& path, const onnx::ModelProto& model,
                        const std::map<std::string, Tensor>& weights) {
  std::size_t kept_bytes = model.bytes.span.size();
  for (const auto& initializer : model.graph.initializers) {
    if (weights.contains(std::string(initializer.name))) kept_bytes -= initializer.message.size();
  }
  OnnxFile file(path, kept_bytes);
  file.write(Rewriter{file, weights, onnx::TensorReader(model)}.model(model.bytes.text()));
}

}  // namespace ferrule::train
