// Transforms from a model to a graph. The result is a source like any other, so they compose: `jvp(grad(f))` gives
// Hessian-vector products, and `vmap(grad(f))` a gradient for each sample.
#pragma once

#include "ferrule/model.hpp"

namespace ferrule {

struct GradOptions {
  /// Inputs, params or ONNX initializers. By default, every floating-point input and weight.
  std::vector<std::string> wrt;
  /// The outputs to differentiate, whose gradients are summed. By default, every floating-point one.
  std::vector<std::string> of;
  /// Adds an input `cotangent_NAME` that weighs each of those. Without it, each must be a single number.
  bool takes_cotangents = false;
  /// Gives the model's own outputs too, first.
  bool keeps_outputs = false;
};

/// Has an output `grad_NAME` for each name in `wrt`. Initializers among those become params.
FERRULE_API Graph grad(const Source& source, const GradOptions& how = {},
                       const CompileOptions& options = CompileOptions::from_env());

/// Adds an input `tangent_NAME` for each name in `wrt`, by default the floating-point inputs. After the model's own
/// outputs come their derivatives in that direction, each as `tangent_NAME`.
FERRULE_API Graph jvp(const Source& source, const std::vector<std::string>& wrt = {},
                      const CompileOptions& options = CompileOptions::from_env());

/// Gives each input in `axes` a new axis of `size` at that position, by default every input at the front. Each output
/// gains it at the front. Without `size`, it is a symbol of its own.
FERRULE_API Graph vmap(const Source& source, const std::map<std::string, std::int64_t>& axes = {},
                       const std::optional<Dim>& size = std::nullopt,
                       const CompileOptions& options = CompileOptions::from_env());

}  // namespace ferrule
