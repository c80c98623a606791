// ONNX Runtime's graphs and tensors as C++ values. The handles belong to ONNX Runtime, and a failure is an exception.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "abi.hpp"

namespace ferrule::ort {

using Nodes = std::vector<const OrtNode*>;
/// An operand or a result that is left out is null.
using Values = std::vector<const OrtValueInfo*>;

/// Throws the message of a status that is not null.
void check(OrtStatus* status);

/// Calls a function that gives its result through its last parameter.
template <class Result, class Function, class... Arguments>
Result ask(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

/// Calls `release` when it goes.
template <class T, class Release>
std::unique_ptr<T, Release> owned(T* handle, Release release) {
  return {handle, release};
}

struct TensorType {
  abi::ElementType element;
  bool has_shape = false;
  std::vector<std::int64_t> sizes;  ///< -1 where a size is a symbol, or is unknown.
  std::vector<std::string> symbols;
};
/// Nothing unless it is a tensor.
std::optional<TensorType> type_of(const OrtValueInfo* value);
TensorType type_of(const OrtValue* tensor);
/// Of a tensor of numbers.
std::string_view bytes_of(const OrtValue* tensor);

/// Empty for null.
std::string name_of(const OrtValueInfo* value);
std::string name_of(const OrtNode* node);
std::string name_of(const OrtOpAttr* attribute);
std::string op_type_of(const OrtNode* node);
std::string model_path_of(const OrtGraph* graph);
bool is_constant(const OrtValueInfo* value);

Nodes nodes_of(const OrtGraph* graph);
Values inputs_of(const OrtGraph* graph);
Values outputs_of(const OrtGraph* graph);
Values inputs_of(const OrtNode* node);
Values outputs_of(const OrtNode* node);
/// With those that its subgraphs use, and without those that are left out.
Values operands_of(const OrtNode* node);
std::vector<const OrtOpAttr*> attributes_of(const OrtNode* node);
/// By the names of their attributes.
std::map<std::string, const OrtGraph*> subgraphs_of(const OrtNode* node);
std::map<std::string, std::int64_t> opsets_of(const OrtGraph* graph);
std::map<std::string, std::string> entries_of(const OrtSessionOptions* session);

/// Its numbers as they lie in memory, its text, or its texts with a null character after each.
std::string bytes_of(const OrtOpAttr* attribute, abi::AttributeType type);

template <class Number>
std::vector<Number> numbers_of(const OrtOpAttr* attribute, abi::AttributeType type) {
  const std::string bytes = bytes_of(attribute, type);
  std::vector<Number> numbers(bytes.size() / sizeof(Number));
  bytes.copy(reinterpret_cast<char*>(numbers.data()), numbers.size() * sizeof(Number));
  return numbers;
}

}  // namespace ferrule::ort
