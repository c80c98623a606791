// The numbers in the switches are the field numbers of onnx.proto.
#include "base/check.hpp"
#include "import/onnx/wire.hpp"

namespace ferrule::onnx {
namespace {

GraphProto parse_graph(Text message, int depth);

Text plain_domain(Text domain) { return domain == "ai.onnx" ? "" : domain; }

AttributeProto parse_attribute(Text message, int depth) {
  AttributeProto attribute;
  std::vector<double> single;
  Int type = 0;
  for_each_field(message, [&](unsigned tag, Reader& reader) {
    switch (tag) {
      case 1: attribute.name = text_field(reader); break;
      case 2: append_reals<float>(reader, single); break;
      case 3: attribute.integer = integer_field(reader); break;
      case 4: attribute.text = text_field(reader); break;
      case 5: attribute.tensor = text_field(reader); break;
      case 6: attribute.graph = std::make_shared<GraphProto>(parse_graph(text_field(reader), depth + 1)); break;
      case 7: append_reals<float>(reader, attribute.reals); break;
      case 8: append_integers(reader, attribute.integers); break;
      case 9: attribute.texts.push_back(text_field(reader)); break;
      case 20: type = integer_field(reader); break;
      case 21: attribute.reference = text_field(reader); break;
      case 22: attribute.sparse_tensor = text_field(reader); break;
      default: return false;
    }
    return true;
  });
  // Writers that follow proto3 leave zeros out.
  if (type == 1 || !single.empty()) attribute.real = single.empty() ? 0 : single.back();
  if (type == 2) attribute.integer = attribute.integer.value_or(0);
  if (type == 3) attribute.text = attribute.text.value_or("");
  return attribute;
}

std::pair<Text, Text> metadata_entry(Text message) {
  return {find_field(message, 1).value_or(""), find_field(message, 2).value_or("")};
}

NodeProto parse_node(Text message, int depth) {
  NodeProto node;
  for_each_field(message, [&](unsigned tag, Reader& reader) {
    switch (tag) {
      case 1: node.inputs.push_back(text_field(reader)); break;
      case 2: node.outputs.push_back(text_field(reader)); break;
      case 3: node.name = text_field(reader); break;
      case 4: node.op_type = text_field(reader); break;
      case 5: node.attributes.push_back(parse_attribute(text_field(reader), depth)); break;
      case 7: node.domain = plain_domain(text_field(reader)); break;
      case 8: node.overload = text_field(reader); break;
      case 9: {
        const auto [key, value] = metadata_entry(text_field(reader));
        if (key == "pkg.torch.onnx.class_hierarchy") node.traced_from = value;
        break;
      }
      default: return false;
    }
    return true;
  });
  return node;
}

ValueInfoProto parse_value_info(Text message) {
  ValueInfoProto info{.name = find_field(message, 1).value_or(""), .kind = "tensor"};
  Text type = find_field(message, 2).value_or("");
  const auto unwrap = [&](unsigned tag) {
    const auto wrapper = find_field(type, tag);
    if (wrapper) type = find_field(*wrapper, 1).value_or("");
    return wrapper.has_value();
  };
  info.is_optional = unwrap(9);
  info.is_sequence = unwrap(4);
  if (const auto map = find_field(type, 5)) {
    info.kind = "map";
    info.key_type = find_integer(*map, 1).value_or(0);
    type = find_field(*map, 2).value_or("");
  }
  for (const auto& [tag, kind] : {std::pair(4, "sequence"), {5, "nested map"}, {8, "sparse tensor"}, {9, "optional"}}) {
    if (find_field(type, tag)) info.kind = kind;
  }
  const Text tensor = find_field(type, 1).value_or("");
  info.element_type = find_integer(tensor, 1).value_or(0);
  if (const auto shape = find_field(tensor, 2)) {
    auto& dimensions = info.shape.emplace();
    for_each_field(*shape, [&](unsigned tag, Reader& reader) {
      if (tag != 1) return false;
      const Text dimension = text_field(reader);
      dimensions.push_back({find_integer(dimension, 1), find_field(dimension, 2).value_or("")});
      return true;
    });
  }
  return info;
}

GraphProto parse_graph(Text message, int depth) {
  if (depth > max_nesting) fail("subgraphs are nested more than {} deep", max_nesting);
  GraphProto graph;
  const auto add_initializer = [&](Text tensor, bool is_sparse) {
    const Text named = is_sparse ? find_field(tensor, 1).value_or("") : tensor;
    graph.initializers.push_back({find_field(named, 8).value_or(""), tensor, is_sparse});
  };
  for_each_field(message, [&](unsigned tag, Reader& reader) {
    switch (tag) {
      case 1: graph.nodes.push_back(parse_node(text_field(reader), depth)); break;
      case 2: graph.name = text_field(reader); break;
      case 5: add_initializer(text_field(reader), false); break;
      case 11: graph.inputs.push_back(parse_value_info(text_field(reader))); break;
      case 12: graph.outputs.push_back(parse_value_info(text_field(reader))); break;
      case 13: graph.value_infos.push_back(text_field(reader)); break;
      case 15: add_initializer(text_field(reader), true); break;
      case 16: graph.metadata.insert(metadata_entry(text_field(reader))); break;
      default: return false;
    }
    return true;
  });
  return graph;
}

void add_opset(Text message, Opsets& opsets) {
  opsets[plain_domain(find_field(message, 1).value_or(""))] = find_integer(message, 2).value_or(0);
}

FunctionProto parse_function(Text message) {
  FunctionProto function;
  for_each_field(message, [&](unsigned tag, Reader& reader) {
    switch (tag) {
      case 1: function.body.name = text_field(reader); break;
      case 4: function.body.inputs.push_back({.name = text_field(reader)}); break;
      case 5: function.body.outputs.push_back({.name = text_field(reader)}); break;
      case 7: function.body.nodes.push_back(parse_node(text_field(reader), 0)); break;
      case 9: add_opset(text_field(reader), function.opsets); break;
      case 10: function.domain = plain_domain(text_field(reader)); break;
      case 11: function.defaults.push_back(parse_attribute(text_field(reader), 0)); break;
      case 13: function.overload = text_field(reader); break;
      default: return false;
    }
    return true;
  });
  return function;
}

void refuse_other_formats(Text file) {
  if (file.empty()) fail("the file is empty");
  if (is_git_lfs_pointer(file)) {
    fail("this is a Git LFS pointer, not the model itself. Fetch the model with `git lfs pull`");
  }
  for (const auto& [magic, what] : {std::pair("PK\3\4", "a zip archive, such as a PyTorch checkpoint"),
                                    {"GGUF", "a GGUF file"},
                                    {"\x1f\x8b", "a gzip archive"},
                                    {"<", "HTML or XML"},
                                    {"{", "JSON"}}) {
    if (file.starts_with(magic)) fail("this is not an ONNX model: it looks like {}", what);
  }
}

}  // namespace

Metadata metadata_in(Text message, unsigned field) {
  Metadata entries;
  for_each_field(message, [&](unsigned tag, Reader& reader) {
    if (tag == field) entries.insert(metadata_entry(text_field(reader)));
    return tag == field;
  });
  return entries;
}

void for_each_graph(const ModelProto& model, const std::function<void(const GraphProto&)>& visit) {
  std::vector<const GraphProto*> graphs{&model.graph};
  for (const FunctionProto& function : model.functions) graphs.push_back(&function.body);
  for (std::size_t i = 0; i < graphs.size(); ++i) {
    visit(*graphs[i]);
    for (const NodeProto& node : graphs[i]->nodes) {
      for (const AttributeProto& attribute : node.attributes) {
        if (attribute.graph) graphs.push_back(attribute.graph.get());
      }
    }
  }
}

ModelProto parse_model(Bytes bytes, std::optional<std::filesystem::path> directory) {
  const Text file = bytes.text();
  refuse_other_formats(file);
  ModelProto model{.bytes = std::move(bytes), .directory = std::move(directory)};
  bool has_graph = false;
  try {
    for_each_field(file, [&](unsigned tag, Reader& reader) {
      switch (tag) {
        case 7:
          model.graph = parse_graph(text_field(reader), 0);
          has_graph = true;
          break;
        case 8: add_opset(text_field(reader), model.opsets); break;
        case 25: model.functions.push_back(parse_function(text_field(reader))); break;
        default: return false;
      }
      return true;
    });
  } catch (const protozero::end_of_buffer_exception&) {
    // A model starts with its IR version, which is field 1.
    if (file.front() == '\x08') fail("the ONNX model is truncated: it ends in the middle of a field");
    has_graph = false;
  } catch (const protozero::exception&) {
    has_graph = false;
  }
  if (!has_graph) fail("this is not an ONNX model, or it is truncated or damaged");
  if (model.opsets.empty()) fail("the ONNX model names no opset: it may be truncated");
  return model;
}

}  // namespace ferrule::onnx
