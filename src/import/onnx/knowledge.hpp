// What is known of a value before any run. Exporters compute shapes with tensor ops; evaluating those ops over integer
// expressions makes such chains evaporate, so that no converter needs a second path for them.
#pragma once

#include <unordered_map>

#include "graph/builder.hpp"

namespace ferrule::onnx {

class Knowledge {
 public:
  /// The elements of a value that is the same in every run, and cheap to compute.
  std::optional<Tensor> tensor(ir::Value value);
  /// The elements of a small tensor of integers or booleans that depends only on sizes.
  std::optional<Exprs> integers(ir::Value value);
  /// The same value with its known integers spelled out, so that what computed them is dead.
  ir::Value canonical(ir::Builder& b, ir::Value value);

  /// Sizes pass through floats on their way to a Resize. The denominator is positive.
  struct Ratio {
    Expr numerator;
    Int denominator = 1;
  };
  using Ratios = std::vector<Ratio>;

 private:
  const std::optional<Ratios>& ratios(ir::Value value);
  std::optional<Ratios> derive(const ir::Node& node);

  std::unordered_map<ir::Value, std::optional<Tensor>> tensors_;
  std::unordered_map<ir::Value, std::optional<Ratios>> ratios_;
  /// The maps are keyed by address, so the graphs must not be freed.
  std::unordered_map<const void*, std::shared_ptr<const void>> kept_graphs_;
};

}  // namespace ferrule::onnx
