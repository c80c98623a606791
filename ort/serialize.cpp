#include "serialize.hpp"

#include <protozero/pbf_reader.hpp>
#include <set>

#include "ferrule/error.hpp"
#include "import/onnx/writer.hpp"

namespace ferrule::ort {
namespace {

using onnx::Message;

std::string graph_message(const Nodes& nodes, const Values& inputs, const Values& outputs);

std::string tensor_message(const std::string& name, const Ort::ConstValue& value) {
  const auto type = value.GetTensorTypeAndShapeInfo();
  // Strings have no raw form. The importer refuses them by their type.
  const bool has_bytes = type.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING;
  const std::string_view raw =
      has_bytes ? std::string_view(static_cast<const char*>(value.GetTensorRawData()), value.GetTensorSizeInBytes())
                : "";
  return onnx::tensor_message(name, type.GetElementType(), type.GetShape(), raw);
}

std::string value_message(const Ort::ConstValueInfo& value) {
  Message message;
  message.text(1, value.GetName());
  if (value.TypeInfo().GetONNXType() != ONNX_TYPE_TENSOR) return message.bytes;
  const auto type = value.TypeInfo().GetTensorTypeAndShapeInfo();
  const std::vector<const char*> symbols = type.GetSymbolicDimensions();
  Message shape;
  for (std::size_t axis = 0; const std::int64_t size : type.GetShape()) {
    shape.text(1, (size >= 0 ? Message().integer(1, size) : Message().text(2, symbols[axis])).bytes);
    ++axis;
  }
  Message tensor;
  tensor.integer(1, type.GetElementType());
  if (type.HasShape()) tensor.text(2, shape.bytes);
  return message.text(2, Message().text(1, tensor.bytes).bytes).bytes;
}

template <class T>
std::vector<T> values_of(const Ort::ConstOpAttr& attribute, bool is_list) {
  std::vector<T> values(is_list ? 0 : 1);
  Ort::ThrowOnError(is_list ? attribute.GetValueArray(values) : attribute.GetValue(values[0]));
  return values;
}

std::string attribute_message(const Ort::ConstOpAttr& attribute) {
  Message message;
  message.text(1, attribute.GetName());
  const OrtOpAttrType type = attribute.GetType();
  const bool is_list = type == ORT_OP_ATTR_INTS || type == ORT_OP_ATTR_FLOATS || type == ORT_OP_ATTR_STRINGS;
  if (type == ORT_OP_ATTR_INT || type == ORT_OP_ATTR_INTS) {
    for (const auto value : values_of<std::int64_t>(attribute, is_list)) message.integer(is_list ? 8 : 3, value);
  } else if (type == ORT_OP_ATTR_FLOAT || type == ORT_OP_ATTR_FLOATS) {
    for (const auto value : values_of<float>(attribute, is_list)) message.real(is_list ? 7 : 2, value);
  } else if (type == ORT_OP_ATTR_STRING || type == ORT_OP_ATTR_STRINGS) {
    for (const auto& value : values_of<std::string>(attribute, is_list)) message.text(is_list ? 9 : 4, value);
  } else if (Ort::Value tensor; type == ORT_OP_ATTR_TENSOR) {
    Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
    message.text(5, tensor_message("", tensor.GetConst()));
  }
  return message.bytes;
}

std::string node_message(const Ort::ConstNode& node) {
  Message message;
  for (const Ort::ConstValueInfo& input : node.GetInputs()) message.text(1, input ? input.GetName() : "");
  for (const Ort::ConstValueInfo& output : node.GetOutputs()) message.text(2, output ? output.GetName() : "");
  message.text(3, node.GetName()).text(4, node.GetOperatorType()).text(7, node.GetDomain());
  for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
    if (attribute.GetType() != ORT_OP_ATTR_GRAPH) message.text(5, attribute_message(attribute));
  }
  for (const auto& [name, graph] : node.GetSubgraphs()) {
    message.text(
        5,
        Message().text(1, name).text(6, graph_message(graph.GetNodes(), graph.GetInputs(), graph.GetOutputs())).bytes);
  }
  return message.bytes;
}

std::string graph_message(const Nodes& nodes, const Values& inputs, const Values& outputs) {
  Message graph;
  std::set<std::string> declared;
  for (const Ort::ConstValueInfo& input : inputs) {
    graph.text(11, value_message(input));
    declared.insert(input.GetName());
  }
  const auto add_constants = [&](const Values& values) {
    for (const Ort::ConstValueInfo& value : values) {
      if (!value.IsConstantInitializer() || value.IsFromOuterScope() || !declared.insert(value.GetName()).second)
        continue;
      Ort::ConstValue tensor{nullptr};
      Ort::ThrowOnError(value.GetInitializer(tensor));
      graph.text(5, tensor_message(value.GetName(), tensor));
    }
  };
  for (const Ort::ConstNode& node : nodes) {
    graph.text(1, node_message(node));
    add_constants(operands_of(node));
  }
  add_constants(outputs);
  for (const Ort::ConstValueInfo& output : outputs) graph.text(12, value_message(output));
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

Values operands_of(const Ort::ConstNode& node) {
  Values operands = node.GetImplicitInputs();
  for (const Ort::ConstValueInfo& input : node.GetInputs()) {
    if (input) operands.push_back(input);
  }
  return operands;
}

std::string model_of(const Ort::ConstGraph& graph, const Nodes& nodes, const Values& inputs, const Values& outputs) {
  Message model;
  model.integer(1, graph.GetOnnxIRVersion()).text(7, graph_message(nodes, inputs, outputs));
  for (const auto& [domain, version] : graph.GetOperatorSets())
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
