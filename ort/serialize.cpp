#include "serialize.hpp"

#include <protozero/pbf_reader.hpp>
#include <set>
#include <sstream>

#include "ferrule/error.hpp"
#include "import/onnx/writer.hpp"

namespace ferrule::ort {
namespace {

using onnx::Message;

std::string graph_message(const Nodes& nodes, const Values& inputs, const Values& outputs);

std::string tensor_message(const std::string& name, const OrtValue* value) {
  const TensorType type = type_of(value);
  // Strings have no raw form. The importer finds them missing, so their nodes are left to ONNX Runtime.
  const std::string_view raw = type.element == abi::ElementType::string ? "" : bytes_of(value);
  return onnx::tensor_message(name, static_cast<int>(type.element), type.sizes, raw);
}

std::string value_message(const OrtValueInfo* value) {
  Message message;
  message.text(1, name_of(value));
  const auto type = type_of(value);
  if (!type) return message.bytes;
  Message shape;
  for (std::size_t axis = 0; const std::int64_t size : type->sizes) {
    shape.text(1, (size >= 0 ? Message().integer(1, size) : Message().text(2, type->symbols[axis])).bytes);
    ++axis;
  }
  Message tensor;
  tensor.integer(1, static_cast<int>(type->element));
  if (type->has_shape) tensor.text(2, shape.bytes);
  return message.text(2, Message().text(1, tensor.bytes).bytes).bytes;
}

std::string attribute_message(const OrtOpAttr* attribute, abi::AttributeType type) {
  using enum abi::AttributeType;
  Message message;
  message.text(1, name_of(attribute));
  if (type == integer || type == integers) {
    for (const auto value : numbers_of<std::int64_t>(attribute, type)) message.integer(type == integer ? 3 : 8, value);
  } else if (type == real || type == reals) {
    for (const auto value : numbers_of<float>(attribute, type)) message.real(type == real ? 2 : 7, value);
  } else if (type == text) {
    message.text(4, bytes_of(attribute, type));
  } else if (type == texts) {
    std::istringstream all(bytes_of(attribute, type));
    for (std::string each; std::getline(all, each, '\0');) message.text(9, each);
  } else if (type == tensor) {
    const auto value = owned(ask<OrtValue*>(abi::OpAttr_GetTensorAttributeAsOrtValue, attribute), abi::ReleaseValue);
    message.text(5, tensor_message("", value.get()));
  }
  return message.bytes;
}

std::string node_message(const OrtNode* node) {
  Message message;
  for (const OrtValueInfo* input : inputs_of(node)) message.text(1, name_of(input));
  for (const OrtValueInfo* output : outputs_of(node)) message.text(2, name_of(output));
  message.text(3, name_of(node)).text(4, op_type_of(node)).text(7, ask<const char*>(abi::Node_GetDomain, node));
  for (const OrtOpAttr* attribute : attributes_of(node)) {
    const auto type = ask<abi::AttributeType>(abi::OpAttr_GetType, attribute);
    if (type != abi::AttributeType::graph) message.text(5, attribute_message(attribute, type));
  }
  for (const auto& [name, graph] : subgraphs_of(node)) {
    message.text(
        5, Message().text(1, name).text(6, graph_message(nodes_of(graph), inputs_of(graph), outputs_of(graph))).bytes);
  }
  return message.bytes;
}

std::string graph_message(const Nodes& nodes, const Values& inputs, const Values& outputs) {
  Message graph;
  std::set<std::string> declared;
  for (const OrtValueInfo* input : inputs) {
    graph.text(11, value_message(input));
    declared.insert(name_of(input));
  }
  const auto add_constants = [&](const Values& values) {
    for (const OrtValueInfo* value : values) {
      if (!is_constant(value) || ask<bool>(abi::ValueInfo_IsFromOuterScope, value) ||
          !declared.insert(name_of(value)).second)
        continue;
      graph.text(5, tensor_message(name_of(value), ask<const OrtValue*>(abi::ValueInfo_GetInitializerValue, value)));
    }
  };
  for (const OrtNode* node : nodes) {
    graph.text(1, node_message(node));
    add_constants(operands_of(node));
  }
  add_constants(outputs);
  for (const OrtValueInfo* output : outputs) graph.text(12, value_message(output));
  return std::move(graph.bytes);
}

/// The first field of this number, which holds text or a message.
std::string_view field_of(std::string_view message, unsigned field) {
  protozero::pbf_reader reader(message.data(), message.size());
  if (!reader.next(field, protozero::pbf_wire_type::length_delimited))
    throw ArtifactError("a part's source is damaged");
  const protozero::data_view bytes = reader.get_view();
  return {bytes.data(), bytes.size()};
}

std::string with_shape(std::string_view value, const Extents& extents) {
  Message shape;
  for (const auto& size : extents) shape.text(1, size ? Message().integer(1, *size).bytes : "");
  const std::string_view old_tensor = field_of(field_of(value, 2), 1);
  protozero::pbf_reader reader(old_tensor.data(), old_tensor.size());
  Message tensor;
  if (reader.next(1, protozero::pbf_wire_type::varint)) tensor.integer(1, reader.get_int64());
  tensor.text(2, shape.bytes);
  return Message().text(1, field_of(value, 1)).text(2, Message().text(1, tensor.bytes).bytes).bytes;
}

}  // namespace

std::string model_of(const OrtGraph* graph, const Nodes& nodes, const Values& inputs, const Values& outputs) {
  Message model;
  model.integer(1, ask<std::int64_t>(abi::Graph_GetOnnxIRVersion, graph))
      .text(7, graph_message(nodes, inputs, outputs));
  for (const auto& [domain, version] : opsets_of(graph))
    model.text(8, Message().text(1, domain).integer(2, version).bytes);
  return std::move(model.bytes);
}

std::string with_input_shapes(std::string_view model, const std::vector<Extents>& shapes) {
  const std::string_view old_graph = field_of(model, 7);
  Message graph;
  std::size_t input = 0;
  for (protozero::pbf_reader reader(old_graph.data(), old_graph.size()); reader.next();) {
    const unsigned field = reader.tag();
    const std::string content = reader.get_string();
    graph.text(field, field == 11 ? with_shape(content, shapes.at(input++)) : content);
  }
  Message reshaped;
  reshaped.text(7, graph.bytes);
  for (protozero::pbf_reader reader(model.data(), model.size()); reader.next(8);) reshaped.text(8, reader.get_string());
  return std::move(reshaped.bytes);
}

}  // namespace ferrule::ort
