#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ferrule/graph.hpp"

namespace ferrule {

/// An empty list arrives as a list of integers.
using OpAttribute = std::variant<std::int64_t, double, std::string, Tensor, std::vector<std::int64_t>,
                                 std::vector<double>, std::vector<std::string>>;

/// One ONNX node, as the definition of its op sees it.
struct OpCall {
  Graph graph;                               ///< For constants. It takes no new inputs, outputs or states.
  std::vector<std::optional<Value>> inputs;  ///< Empty where the node leaves one out.
  std::map<std::string, OpAttribute> attributes;
};

/// Builds a node's outputs from its inputs. It throws `ModelError` to refuse the node.
using OpDefinition = std::function<std::vector<Value>(const OpCall&)>;

/// Defines an ONNX op, "Name" or "domain::Name", for every later compile in this process. The definition takes the
/// place of an earlier or a built-in one.
FERRULE_API void register_op(const std::string& name, OpDefinition definition);
FERRULE_API void unregister_op(const std::string& name);

}  // namespace ferrule
