// Which type each f32 value is stored in. The graph itself stays f32, and so does the inside of every kernel.
#pragma once

#include "passes/kinds.hpp"

namespace ferrule::passes {

/// `precision` and `policy` as one.
class StoragePolicy {
 public:
  explicit StoragePolicy(const CompileOptions& options);

  /// Throws `OptionError` if it names a node that the model lacks.
  void check_nodes(const Origins& origins) const;
  /// What the back end is told. Where products differ, that is f32, and `type_of` narrows them one by one.
  Precision shared_precision() const;
  /// The one that loses most.
  Precision coarsest_precision() const;
  bool stores_in(DType dtype) const;
  bool names_node(const ir::Node& node) const { return policy_.nodes.contains(node.source); }

  /// The type of a product's operands, when it runs as an op of `kind`.
  DType type_of(const ir::Node& product, std::string_view kind) const;
  /// For each node, the type to store it in, unless a product that reads it demands its own.
  std::vector<DType> storage_types(const ir::Graph& graph, const Origins& origins) const;

 private:
  std::optional<DType> chosen_for(const ir::Node& node, std::string_view kind, OpClass op_class) const;

  Policy policy_;
  bool quantizes_;
  Precision for_f32_;
};

}  // namespace ferrule::passes
