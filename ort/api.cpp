#include "api.hpp"

#include <stdexcept>

namespace ferrule::ort {
namespace {

/// Asks for the length of a list, and then for the list.
template <class Element, class Count, class Fill, class Owner>
std::vector<Element> list_of(Count count, Fill fill, Owner owner) {
  std::vector<Element> list(ask<std::size_t>(count, owner));
  if (!list.empty()) check(fill(owner, list.data(), list.size()));
  return list;
}

TensorType type_in(const OrtTensorTypeAndShapeInfo* info) {
  const auto symbols = list_of<const char*>(abi::GetDimensionsCount, abi::GetSymbolicDimensions, info);
  TensorType type{ask<abi::ElementType>(abi::GetTensorElementType, info), abi::TensorTypeAndShape_HasShape(info),
                  list_of<std::int64_t>(abi::GetDimensionsCount, abi::GetDimensions, info)};
  for (const char* symbol : symbols) type.symbols.emplace_back(symbol ? symbol : "");
  return type;
}

}  // namespace

void check(OrtStatus* status) {
  if (status) throw std::runtime_error(abi::GetErrorMessage(owned(status, abi::ReleaseStatus).get()));
}

std::optional<TensorType> type_of(const OrtValueInfo* value) {
  const auto* type = ask<const OrtTypeInfo*>(abi::GetValueInfoTypeInfo, value);
  if (!type || ask<abi::ValueKind>(abi::GetOnnxTypeFromTypeInfo, type) != abi::ValueKind::tensor) return std::nullopt;
  return type_in(ask<const OrtTensorTypeAndShapeInfo*>(abi::CastTypeInfoToTensorInfo, type));
}

TensorType type_of(const OrtValue* tensor) {
  auto* info = ask<OrtTensorTypeAndShapeInfo*>(abi::GetTensorTypeAndShape, tensor);
  return type_in(owned(info, abi::ReleaseTensorTypeAndShapeInfo).get());
}

std::string_view bytes_of(const OrtValue* tensor) {
  return {static_cast<const char*>(ask<const void*>(abi::GetTensorData, tensor)),
          ask<std::size_t>(abi::GetTensorSizeInBytes, tensor)};
}

std::string name_of(const OrtValueInfo* value) { return value ? ask<const char*>(abi::GetValueInfoName, value) : ""; }
std::string name_of(const OrtNode* node) { return ask<const char*>(abi::Node_GetName, node); }
std::string name_of(const OrtOpAttr* attribute) { return ask<const char*>(abi::OpAttr_GetName, attribute); }
std::string op_type_of(const OrtNode* node) { return ask<const char*>(abi::Node_GetOperatorType, node); }
std::string model_path_of(const OrtGraph* graph) { return ask<const char*>(abi::Graph_GetModelPath, graph); }
bool is_constant(const OrtValueInfo* value) { return ask<bool>(abi::ValueInfo_IsConstantInitializer, value); }

Nodes nodes_of(const OrtGraph* graph) {
  return list_of<const OrtNode*>(abi::Graph_GetNumNodes, abi::Graph_GetNodes, graph);
}
Values inputs_of(const OrtGraph* graph) {
  return list_of<const OrtValueInfo*>(abi::Graph_GetNumInputs, abi::Graph_GetInputs, graph);
}
Values outputs_of(const OrtGraph* graph) {
  return list_of<const OrtValueInfo*>(abi::Graph_GetNumOutputs, abi::Graph_GetOutputs, graph);
}
Values inputs_of(const OrtNode* node) {
  return list_of<const OrtValueInfo*>(abi::Node_GetNumInputs, abi::Node_GetInputs, node);
}
Values outputs_of(const OrtNode* node) {
  return list_of<const OrtValueInfo*>(abi::Node_GetNumOutputs, abi::Node_GetOutputs, node);
}
std::vector<const OrtOpAttr*> attributes_of(const OrtNode* node) {
  return list_of<const OrtOpAttr*>(abi::Node_GetNumAttributes, abi::Node_GetAttributes, node);
}

Values operands_of(const OrtNode* node) {
  Values operands = list_of<const OrtValueInfo*>(abi::Node_GetNumImplicitInputs, abi::Node_GetImplicitInputs, node);
  for (const OrtValueInfo* input : inputs_of(node)) {
    if (input) operands.push_back(input);
  }
  return operands;
}

std::map<std::string, const OrtGraph*> subgraphs_of(const OrtNode* node) {
  std::vector<const OrtGraph*> graphs(ask<std::size_t>(abi::Node_GetNumSubgraphs, node));
  std::vector<const char*> names(graphs.size());
  if (!graphs.empty()) check(abi::Node_GetSubgraphs(node, graphs.data(), graphs.size(), names.data()));
  std::map<std::string, const OrtGraph*> named;
  for (std::size_t i = 0; i < graphs.size(); ++i) named[names[i]] = graphs[i];
  return named;
}

std::map<std::string, std::int64_t> opsets_of(const OrtGraph* graph) {
  std::vector<const char*> domains(ask<std::size_t>(abi::Graph_GetNumOperatorSets, graph));
  std::vector<std::int64_t> versions(domains.size());
  if (!domains.empty()) check(abi::Graph_GetOperatorSets(graph, domains.data(), versions.data(), domains.size()));
  std::map<std::string, std::int64_t> opsets;
  for (std::size_t i = 0; i < domains.size(); ++i) opsets[domains[i]] = versions[i];
  return opsets;
}

std::map<std::string, std::string> entries_of(const OrtSessionOptions* session) {
  const auto pairs =
      owned(ask<OrtKeyValuePairs*>(abi::GetSessionOptionsConfigEntries, session), abi::ReleaseKeyValuePairs);
  const char* const* keys = nullptr;
  const char* const* values = nullptr;
  std::size_t count = 0;
  abi::GetKeyValuePairs(pairs.get(), &keys, &values, &count);
  std::map<std::string, std::string> entries;
  for (std::size_t i = 0; i < count; ++i) entries[keys[i]] = values[i];
  return entries;
}

std::string bytes_of(const OrtOpAttr* attribute, abi::AttributeType type) {
  if (ask<abi::AttributeType>(abi::OpAttr_GetType, attribute) != type)
    throw std::runtime_error("the attribute '" + name_of(attribute) + "' has the wrong type");
  // Given no room, it fails and says how much it needs.
  std::size_t size = 0;
  abi::ReleaseStatus(abi::ReadOpAttr(attribute, type, nullptr, 0, &size));
  std::string bytes(size, '\0');
  if (size > 0) check(abi::ReadOpAttr(attribute, type, bytes.data(), size, &size));
  return bytes;
}

}  // namespace ferrule::ort
