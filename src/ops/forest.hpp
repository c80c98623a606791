// Ensembles of decision trees.
//
// Trees compare integers. Floats become keys that order as they do, so every kind of split is `key > threshold`, and
// the side that NaN takes is a choice between two copies of the features.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

namespace op {
/// (keys[rows, copies, features], and the constants nodes, trees and values) {targets} gives [rows, targets]: the
/// values of the leaves that each row reaches, added in the order of the trees. On a CPU it is an algorithm. It
/// decomposes into a gather for each level.
extern const Op forest;
}  // namespace op

struct Forest {
  enum Operand : std::uint8_t { keys_operand, nodes_operand, trees_operand, values_operand };
  /// A row goes to `above` if its key in `column` of [copies * features] exceeds `threshold`, and else to `below`.
  enum NodeField : std::uint8_t { threshold, column, below, above, node_fields };
  /// A tree's values are added to the targets from `first_target` on.
  enum TreeField : std::uint8_t { root, first_target, tree_fields };

  /// [nodes * node_fields], of the keys' type. The leaves come first, and a child comes before its parent. A node is
  /// named by its offset from the first that is no leaf, so leaves are negative. Both children of a leaf are itself.
  Tensor nodes;
  Tensor trees;   ///< i32[trees, tree_fields]
  Tensor values;  ///< [leaves, width], with at least two leaves.
  Int targets = 0;
};

/// The key of a number that is not NaN, as f32 or f64. Both zeros have the key 0.
Int ordered_key(double x, DType dtype);
/// Above every other key.
Int nan_key(DType dtype);
/// i32 for f32, and i64 for f64. With `is_nan_least`, NaN gets `-nan_key`.
Value ordered_keys(Builder& b, Value x, bool is_nan_least = false);

/// Combines the leaves by add, min or max. A target that no leaf serves gets the identity of that.
Value apply_forest(Builder& b, Value keys, const Forest& forest, Scalar combine);

/// The sizes of its kernel.
enum ForestSize : std::uint8_t { forest_trees, forest_leaves, forest_width, forest_targets };
Exprs sizes_of_forest(const Node& node);

}  // namespace ferrule::ir
