// `ferrule.ops`: the builder's functions that have no Python operator.
#include <nanobind/stl/pair.h>

#include <numeric>

#include "ferrule/error.hpp"
#include "graph.hpp"

namespace ferrule::python {
namespace {

using namespace nb::literals;

/// One axis, several, or None for all.
using AxisChoice = std::optional<std::variant<std::int64_t, Axes>>;

Axes axes_of(const Value& x, const AxisChoice& choice) {
  if (choice) return choice->index() == 0 ? Axes{std::get<0>(*choice)} : std::get<1>(*choice);
  Axes all(x.shape().size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

void bind_elementwise(nb::module_& module) {
  const std::pair<const char*, Value (*)(const Value&)> functions[] = {
      {"floor", floor}, {"sqrt", sqrt},   {"exp", exp},     {"log", log},         {"sin", sin},   {"cos", cos},
      {"tanh", tanh},   {"erf", erf},     {"relu", relu},   {"sigmoid", sigmoid}, {"silu", silu}, {"round", round},
      {"tan", tan},     {"atan", atan},   {"ceil", ceil},   {"asin", asin},       {"acos", acos}, {"sinh", sinh},
      {"cosh", cosh},   {"asinh", asinh}, {"acosh", acosh}, {"atanh", atanh},
  };
  for (const auto& [name, function] : functions) module.def(name, function, "x"_a);
  module.def("gelu", gelu, "x"_a, "tanh_approximation"_a = false);
  module.def("fmod", static_cast<Value (*)(const Operand&, const Operand&)>(fmod), "x"_a, "y"_a);
  module.def("minimum", minimum, "x"_a, "y"_a);
  module.def("maximum", maximum, "x"_a, "y"_a);
  module.def("where", where, "condition"_a, "x"_a, "y"_a, "Where both choices are numbers, the result is f32.");
  module.def("cast", [](const Value& x, nb::handle dtype) { return cast(x, to_dtype(dtype)); }, "x"_a, "dtype"_a);
}

void bind_movement(nb::module_& module) {
  module.def("min_size", min_size, "a"_a, "b"_a).def("max_size", max_size, "a"_a, "b"_a);
  module.def("reshape", reshape, "x"_a, "shape"_a, "One size may be -1, which takes what is left.");
  module.def("transpose", transpose, "x"_a, "order"_a, "Axis `i` of the result is axis `order[i]` of `x`.");
  module.def("broadcast_to", broadcast_to, "x"_a, "shape"_a);
  module.def("squeeze", squeeze, "x"_a, "axis"_a);
  module.def("unsqueeze", unsqueeze, "x"_a, "axis"_a);
  module.def("pad", pad, "x"_a, "axis"_a, "before"_a, "after"_a, "fill"_a = 0.0);
  module.def("repeat", repeat, "x"_a, "count"_a, "axis"_a, "As `numpy.repeat`, which is a nearest-neighbour resize.");
  module.def("concat", concat, "pieces"_a, "axis"_a);
  module.def("gather", gather, "data"_a, "indices"_a, "axis"_a = 0,
             "As `numpy.take`. An index out of range fails the run.");
  module.def("element_at", element_at, "x"_a, "position"_a, "As NumPy's `x[i, j]` with arrays of indices.");
  module.def("narrow", narrow, "x"_a, "axis"_a, "start"_a, "length"_a,
             "`length` elements from `start`, which must all exist.");
  module.def("scatter", scatter, "data"_a, "indices"_a, "values"_a, "`data` after `data[indices] = values`.");
  module.def("gather_at", gather_at, "data"_a, "position"_a,
             "As NumPy's `data[i, j]`, with arrays for the first axes.");
  module.def(
      "scatter_at",
      [](const Value& data, const std::vector<Value>& position, const Value& values, const std::string& combine) {
        const Names names{"replace", "add", "multiply", "minimum", "maximum"};
        const auto found = std::ranges::find(names, combine);
        if (found == names.end())
          throw ModelError("scatter_at can replace, add, multiply, or take the minimum or maximum, not " + combine);
        return scatter_at(data, position, values, static_cast<Combine>(found - names.begin()));
      },
      "data"_a, "position"_a, "values"_a, "combine"_a = "replace",
      "`data` after `data[i, j] = values`, or after `numpy.add.at` and its like.");
  module.def("update_slice", update_slice, "data"_a, "values"_a, "position"_a, "axis"_a,
             "`data` with `values` written along `axis` from `position`, an integer tensor with one element.");
}

using Values = std::vector<Value>;

std::pair<Values, Values> scan_with(const nb::callable& body, const Values& initial, const Values& inputs) {
  const ScanStep result = scan(initial, inputs, [&](const Values& carried, const Values& slices) {
    std::pair<Values, Values> step;
    if (!nb::try_cast(body(Values(carried), Values(slices)), step))
      throw ModelError("the body must give two lists of values: carried and collected");
    return ScanStep{step.first, step.second};
  });
  return {result.carried, result.collected};
}

void bind_reductions(nb::module_& module) {
  using Reduction = Value (*)(const Value&, const Axes&, bool);
  const std::pair<const char*, Reduction> reductions[] = {
      {"sum", sum}, {"prod", prod}, {"mean", mean}, {"min", min}, {"max", max}};
  for (const auto& [name, reduce] : reductions) {
    module.def(
        name, [reduce](const Value& x, const AxisChoice& axis, bool keep) { return reduce(x, axes_of(x, axis), keep); },
        "x"_a, "axis"_a = nb::none(), "keepdims"_a = false);
  }
  module.def("argsort", argsort, "x"_a, "axis"_a = -1, "descending"_a = false, "The stable order, as i64.");
  module.def("cumsum", cumsum, "x"_a, "axis"_a);
  module.def(
      "scan", scan_with, "body"_a, "initial"_a, "inputs"_a,
      "Walks `inputs` along their first axis. `body(carried, slices)` is called once, and gives two lists: the next "
      "carried values, and values to collect. The result is the last carried values and the collected ones, stacked.");
  module.def("fft", fft, "x"_a, "The Fourier transform of real rows [..., n], as [..., n, 2].");
  module.def(
      "welch_peaks",
      [](const Value& spectrum, std::int64_t count) {
        const Peaks peaks = welch_peaks(spectrum, count);
        return std::pair(peaks.bins, peaks.powers);
      },
      "spectrum"_a, "count"_a, "The bins and powers of the strongest peaks, from transforms [..., segments, n, 2].");
  module.def("argmax", argmax, "x"_a, "axis"_a, "keepdims"_a = false, "The position of the first maximum, as i64.");
}

void bind_layers(nb::module_& module) {
  module.def("softmax", softmax, "x"_a, "axis"_a = -1);
  module.def("log_softmax", log_softmax, "x"_a, "axis"_a = -1);
  module.def("layer_norm", layer_norm, "x"_a, "epsilon"_a = 1e-5, "Over the last axis, with no scale or shift.");
  module.def("rms_norm", rms_norm, "x"_a, "epsilon"_a = 1e-5, "Over the last axis, with no scale.");
  module.def(
      "conv",
      [](const Value& x, const Value& weights, const Axes& strides, const Axes& padding, const Axes& dilations,
         std::int64_t groups) { return conv(x, weights, {strides, padding, dilations, groups}); },
      "x"_a, "weights"_a, nb::kw_only(), "strides"_a = Axes(), "padding"_a = Axes(), "dilations"_a = Axes(),
      "groups"_a = 1,
      "`x` is [batch, channels, positions...], and `weights` are [outputs, channels / groups, kernel...].");
  module.def(
      "attention",
      [](const Value& q, const Value& k, const Value& v, const std::optional<Value>& mask, bool causal,
         std::optional<double> scale, double soft_cap, std::int64_t window, const std::optional<Value>& key_padding) {
        return attention(q, k, v, {mask, causal, scale, soft_cap, window, key_padding});
      },
      "q"_a, "k"_a, "v"_a, nb::kw_only(), "mask"_a = nb::none(), "causal"_a = false, "scale"_a = nb::none(),
      "soft_cap"_a = 0.0, "window"_a = 0, "key_padding"_a = nb::none(),
      "`q` is [..., heads, queries, d]. `k` and `v` are [..., kv_heads, keys, d], where `kv_heads` divides `heads`.\n\n"
      "`mask` holds booleans that keep keys, or floats to add. With `causal`, the last query sees every key. "
      "A `window` is causal, and counts the query's own key. `key_padding` is bool[batch, keys], and keeps keys.");
}

void bind_pools(nb::module_& module) {
  for (const auto& [name, pool] : {std::pair("max_pool", &max_pool), std::pair("average_pool", &average_pool)}) {
    module.def(
        name,
        [function = pool](const Value& x, const Axes& kernel, const Axes& strides, const Axes& padding) {
          return function(x, kernel, {strides, padding});
        },
        "x"_a, "kernel"_a, nb::kw_only(), "strides"_a = Axes(), "padding"_a = Axes(),
        "`x` is [batch, channels, positions...]. The strides are by default the kernel's sizes.");
  }
}

void bind_training_ops(nb::module_& module) {
  module.def("dropout", dropout, "x"_a, "ratio"_a, "Active only in a trainer's steps.");
  module.def(
      "batch_norm",
      [](const Value& x, const Value& gain, const Value& bias, const Value& mean, const Value& variance, double epsilon,
         double momentum) { return batch_norm(x, {gain, bias, mean, variance}, epsilon, momentum); },
      "x"_a, "gain"_a, "bias"_a, "mean"_a, "variance"_a, "epsilon"_a = 1e-5, "momentum"_a = 0.1,
      "Over axis 1. Where `mean` and `variance` are params, a trainer's steps use the batch's own and update them.");
  module.def("cross_entropy", cross_entropy, "logits"_a, "labels"_a,
             "The loss of each row of `logits` [..., classes].");
  module.def("stop_gradient", stop_gradient, "x"_a);
}

}  // namespace

void bind_ops(nb::module_& module) {
  bind_elementwise(module);
  bind_movement(module);
  bind_reductions(module);
  bind_layers(module);
  bind_pools(module);
  bind_training_ops(module);
}

}  // namespace ferrule::python
