// The state of one import, shared by the walk over the graph and by `Call`.
#pragma once

#include <unordered_map>

#include "import/onnx/import.hpp"
#include "import/onnx/knowledge.hpp"
#include "import/onnx/strings.hpp"

namespace ferrule::onnx {

/// The names of one graph or function body.
struct Scope {
  Builder& builder;
  const Scope* parent = nullptr;  ///< Whose names are visible here.
  const Opsets* opsets = nullptr;
  /// Inside a function: its caller's attributes, and its caller's name.
  const std::map<Text, const AttributeProto*>* caller_attributes = nullptr;
  std::string prefix;
  int depth = 0;
  Values iterations;  ///< Of the enclosing loops that the host runs.
  Int copies = 1;     ///< How often the enclosing loops that are unrolled repeat this graph.
  std::unordered_map<Text, Item> items;
};

class Importer {
 public:
  Importer(const ModelProto& model, const ImportOptions& options);
  ir::Graph run();

  /// Missing arguments are absent.
  Items convert_graph(Scope scope, const GraphProto& graph, const Items& arguments);
  /// Throws `Undecided` if fixing inputs and sizes would make these known, and `ModelError` otherwise.
  [[noreturn]] void demand(Values values, std::vector<const sym::Atom*> symbols, const std::string& node) const;
  /// Nothing unless the tensor holds strings.
  std::optional<Item> string_constant(Builder& b, Text tensor) const;

  const ImportOptions& options;
  const Strings strings;
  Builder builder;
  TensorReader tensors;
  Knowledge knowledge;
  /// What the host has read already, so that one tensor always gives the same symbols.
  std::map<std::pair<Value, bool>, Exprs> read_sizes;
  Int random_streams = 0;

 private:
  /// How many nodes a graph has with its subgraphs and calls. Throws if they are too many, or nest too deep.
  Int count_nodes(const GraphProto& graph, int depth);
  Items declare_inputs();
  void convert_node(Scope& scope, const NodeProto& node);
  Items call_function(const Scope& scope, const FunctionProto& function, Call& call, const std::string& name);

  const ModelProto& model_;
  std::map<std::tuple<Text, Text, Text>, const FunctionProto*> functions_;
  std::unordered_map<const GraphProto*, Int> node_counts_;
  std::vector<std::string> errors_;
  Int converted_nodes_ = 0;
};

}  // namespace ferrule::onnx
