// The text form of a graph:
//
//   ferrule 1 "name"
//   %0 = input() {name="x", dtype=f32, shape=[batch, 4]} : f32[batch, 4]
//   %1 = map(%0) {op=exp} : f32[batch, 4] from "node name"
//   input %0
//   output "y" %1
//   state %2 %7
//   require 512 - length "message" "node name"
//
// In an attribute, `#n` is a coordinate along axis n of the node's `shape` (in `inverse`, of its operand's), and `?n`
// is a variable below entry n of its `extents`.
#pragma once

#include <functional>

#include "graph/graph.hpp"

namespace ferrule::ir {

constexpr std::string_view text_magic = "ferrule ";
constexpr int text_version = 1;
/// Larger constants print as `...`, and a graph that has one cannot be read back.
constexpr Int max_printed_elements = 1 << 16;

std::string print(const Graph& graph);
/// Every node must pass its op's shape rule.
Graph parse(std::string_view text, const std::function<const Op*(std::string_view)>& op_named);

}  // namespace ferrule::ir
