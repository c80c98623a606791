// Decision trees as ONNX describes them, and their translation to the tables of `ops/forest.hpp`.
#pragma once

#include <array>

#include "ops/forest.hpp"

namespace ferrule::onnx {

struct Trees {
  /// In the order that TreeEnsemble numbers them. All compare a feature with the node's values.
  enum class Test : std::uint8_t { at_most, below, at_least, above, equal, unequal, member, none };

  struct Weight {
    Int target;
    double value;
  };
  /// A leaf has no test.
  struct Node {
    Test test = Test::none;
    bool passes_nan = false;
    Int feature = 0;
    std::vector<double> values;
    std::array<Int, 2> children{};  ///< For a row that passes the test, and for one that does not.
    std::vector<Weight> weights;
  };

  std::vector<Node> nodes;
  Ints roots;
  Int targets = 0;
};

/// Gives [rows, targets] for x[rows, features]: in f64 if `x` is, and otherwise in f32. A target that no leaf serves is
/// 0. Throws `ModelError` for a cycle, and for a node, a feature or a target that does not exist.
ir::Value apply_trees(ir::Builder& b, ir::Value x, const Trees& trees, Scalar combine);

}  // namespace ferrule::onnx
