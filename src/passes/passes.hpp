// The graph-to-graph passes. `compiler/pipeline.cpp` has their order.
#pragma once

#include "ferrule/options.hpp"
#include "ferrule/report.hpp"
#include "ops/ops.hpp"
#include "passes/traits.hpp"

namespace ferrule::passes {

using ir::Graph;

// On the whole model, as it is imported.
/// Applies `param_bindings` and `quant_param_bindings`, and checks the names in `params`.
Graph bind_params(const Graph& graph, const CompileOptions& options);
Graph unroll_loops(const Graph& graph, Int max_trips);
/// With `keeps_gradients`, those pass straight through the rounding.
Graph quantize_products(const Graph& graph, const ScaledQuant& how, bool keeps_gradients = false);
/// Sums the power of an FFT as it is computed, where nothing else needs the spectrum.
Graph fuse_welch_peaks(const Graph& graph, const RowLimits& limits);
Graph shorten_sorts(const Graph& graph);
/// These two leave only the primitives of `ops/algorithms.hpp`.
Graph lower_sorts(const Graph& graph, const RowLimits& limits);
Graph lower_fourier(const Graph& graph, const RowLimits& limits);
std::vector<Finding> lint_numerics(const Graph& graph, const Traits& traits);

// On a graph, and on each region in it.

/// Rounds to 8-bit floats in one step where the device can, and by integer arithmetic elsewhere.
Graph lower_float8(const Graph& graph, const Traits& traits);
Graph sort_by_expert(const Graph& graph, const Traits& traits);
/// Has products and look-ups read quantized weights in their blocks. Any other use decodes them before the first run.
Graph keep_blocks_packed(const Graph& graph, const Traits& traits);
/// Trades the multiplications of 3 x 3 convolutions for additions, where that is estimated to be faster.
Graph use_winograd(const Graph& graph);
Graph convolve_narrow_groups(const Graph& graph, const Traits& traits);
/// Takes the statistics of group and instance norms in pieces, where a row kernel would be slow.
Graph split_norms(const Graph& graph, const Traits& traits);
/// Folds small constants and index arithmetic, applies exact identities, and computes before broadcasting.
Graph simplify(const Graph& graph);
/// Multiplies the codes of quantized operands, and decodes the result instead.
Graph multiply_codes(const Graph& graph, const Traits& traits);
/// Whether a value is decoded from bytes, in the way that `multiply_codes` looks for.
bool is_quantized(ir::Value value);

/// Reduces in two steps where a few results would each take a long time.
Graph split_long_reductions(const Graph& graph, const Traits& traits);
/// Casts the few elements that a gather reads, and not all of its data.
Graph narrow_lookups(const Graph& graph);

Graph split_long_scans(const Graph& graph);
/// Marks arithmetic on constants as work for every run.
Graph unfold_constants(const Graph& graph);
Graph assume_no_nan(const Graph& graph, bool nor_infinity);
/// Finds product, elementwise ops, softmax, product, whatever views lie between them.
Graph recognize_attention(const Graph& graph, const Traits& traits);
/// Turns fused attention back into products and softmax, but for the nodes that `stays_fused` accepts.
Graph expand_attention(const Graph& graph, const std::function<bool(const ir::Node& attend)>& stays_fused = {});
/// The `scores` that an attention's logits are elementwise in.
ir::Values scores_under(ir::Value logits);
/// Makes one product of those that share their left operand and whose results are only viewed, as Q, K and V are.
Graph merge_siblings(const Graph& graph);
Graph propagate_views(const Graph& graph, Direction transposes, Direction reshapes);
/// Lifts the named parts of index-style kernels: "reads", "result", "products" or "all". Sums that stay loops go in
/// `missed`.
Graph raise_kernels(const Graph& graph, const Names& parts, std::vector<MissedFusion>* missed = nullptr);
/// Turns a scatter that adds rows of floats into sums of segments, which have the same bits in every run.
Graph sum_scattered_rows(const Graph& graph, const RowLimits& limits);
/// What `lower_sorts` makes of the `argsort` of a vector.
ir::Value sorted_order(ir::Builder& b, ir::Value x, const RowLimits& limits);
Graph form_regions(const Graph& graph, const FusionOptions& options);
/// Packs, pads or copies the operands of heavy ops until the back end can stream them.
Graph arrange_operands(const Graph& graph, const Traits& traits);

}  // namespace ferrule::passes
