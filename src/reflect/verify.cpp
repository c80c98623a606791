#include "ferrule/verify.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "interpreter/interpreter.hpp"
#include "loader/source.hpp"
#include "model/compiled_graph.hpp"
#include "ops/host.hpp"
#include "passes/precision.hpp"
#include "runtime/tensors.hpp"

namespace ferrule {
namespace {

using Tensors = std::vector<Tensor>;

/// The coarsest type that the model computes in sets how far results may drift.
double tolerance_for(const ir::Graph& graph, Precision precision) {
  const auto uses = [&](DType dtype) { return std::ranges::count(graph.nodes(), dtype, &ir::Node::dtype) > 0; };
  if (precision == Precision::bf16 || uses(DType::bf16)) return 8e-2;
  return precision != Precision::f32 || uses(DType::f16) ? 1e-2 : 1e-4;
}

bool has_infinity(const Tensor& tensor) {
  for (Int i = 0, size = is_float(tensor.dtype()) ? tensor.size() : 0; i < size; ++i) {
    if (std::isinf(element(tensor, i).real)) return true;
  }
  return false;
}

/// Marks the nodes that an infinity may reach which was given on purpose, as those of masks are.
std::vector<bool> given_infinities(const ir::Graph& graph, const Tensors& inputs) {
  std::vector<bool> is_marked(graph.nodes().size());
  for (std::size_t i = 0; i < inputs.size(); ++i) is_marked[graph.inputs[i]->id] = has_infinity(inputs[i]);
  for (const ir::Node& node : graph.nodes()) {
    const auto* value = node.find<Tensor>("value");
    const auto* fill = node.find<double>("fill");
    const bool passes_it_on = !node.is(ir::op::softmax) && !node.is(ir::op::reduce);
    if ((value && has_infinity(*value)) || (fill && std::isinf(*fill)) ||
        (passes_it_on && std::ranges::any_of(node.inputs, [&](ir::Value input) { return is_marked[input->id]; }))) {
      is_marked[node.id] = true;
    }
  }
  return is_marked;
}

Verification compare(const Tensor& actual, const Tensor& expected, double tolerance, Precision precision,
                     bool may_be_infinite) {
  if (actual.shape() != expected.shape()) return {.verdict = Verdict::differs, .error = INFINITY};
  const DType dtype = expected.dtype();
  const bool is_in_half = is_half(dtype) || (is_float(dtype) && precision != Precision::f32);
  bool has_nan = false;
  bool overflows = false;
  double difference = 0;
  double magnitude = 0;
  for (Int i = 0, size = expected.size(); i < size; ++i) {
    const double got = to_double(element(actual, i), dtype);
    const double wanted = to_double(element(expected, i), dtype);
    has_nan |= std::isnan(got);
    // In a model that is itself in half precision, the reference overflows too.
    overflows |= is_in_half && std::isinf(got) && (std::isfinite(wanted) || (is_half(dtype) && !may_be_infinite));
    if (std::isfinite(wanted)) magnitude += wanted * wanted;
    if (got != wanted && !(std::isnan(got) && std::isnan(wanted))) difference += (got - wanted) * (got - wanted);
  }
  const double error = difference == 0 ? 0 : std::sqrt(difference / magnitude);
  const bool agrees = error <= (is_float(dtype) ? tolerance : 0);
  Verdict verdict = agrees ? Verdict::agrees : Verdict::differs;
  if (has_nan) verdict = Verdict::nan;
  if (overflows) verdict = Verdict::overflow;
  return {.verdict = verdict, .error = std::isnan(error) ? INFINITY : error};
}

Tensors fresh_states(const ir::Graph& graph) {
  Tensors states;
  for (const ir::State& state : graph.states)
    states.push_back(zeroed_tensor(state.current->dtype(), *ir::fixed_sizes(state.current->shape())));
  return states;
}

/// The first output, or next value of a state, that is at fault.
Verification check_outputs(const ir::Graph& graph, const Tensors& inputs, const CompileOptions& options) {
  const Tensors expected = ir::interpret(graph, joined(inputs, fresh_states(graph)));
  const detail::CompiledGraph compiled(graph, CompileOptions(options).donated_args({"auto"}).dce(true));
  runtime::SessionState fresh;
  Tensors actual = compiled.instance().run(inputs, fresh, {});
  for (const Tensor& state : fresh.tensors) actual.push_back(runtime::on_host(state));

  const Precision precision = passes::StoragePolicy(options).coarsest_precision();
  Verification all{.tolerance = tolerance_for(graph, precision)};
  const std::vector<bool> may_be_infinite = given_infinities(graph, inputs);
  const ir::Values results = graph.results();
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Verification one = compare(actual[i], expected[i], all.tolerance, precision, may_be_infinite[results[i]->id]);
    if (one.verdict != Verdict::agrees) return {one.verdict, results[i]->source, one.error, all.tolerance};
    all.error = std::max(all.error, one.error);
  }
  return all;
}

/// The graph with an output, in order, for each value that passes from one of the user's nodes to another.
ir::Graph with_every_result(ir::Graph graph) {
  std::vector<ir::Values> users = users_of(graph);
  for (const ir::Value result : graph.results()) users[result->id].push_back(nullptr);
  graph.outputs.clear();
  for (const ir::Node& node : graph.nodes()) {
    if (node.is(ir::op::input) || node.is(ir::op::constant) || node.is(ir::op::branch) || node.is(ir::op::loop))
      continue;
    const auto is_outside = [&](ir::Value user) { return !user || user->source != node.source; };
    if (std::ranges::any_of(users[node.id], is_outside)) graph.outputs.push_back({std::to_string(node.id), &node});
  }
  return graph;
}

std::string describe(const Verification& result) {
  const std::string error =
      fmt::format("a relative error of {:.2g}, where {:g} is allowed", result.error, result.tolerance);
  switch (result.verdict) {
    case Verdict::agrees: return "compiled code agrees with the reference: " + error;
    case Verdict::differs: return fmt::format("{} is the first node that differs: {}", result.node, error);
    case Verdict::nan: return fmt::format("{} is the first node that gives NaN", result.node);
    case Verdict::overflow: return fmt::format("{} is the first node that overflows in half precision", result.node);
  }
  internal_error("unknown verdict");
}

}  // namespace

std::string_view name_of(Verdict verdict) {
  return std::array{"agrees", "differs", "nan", "overflow"}.at(static_cast<std::size_t>(verdict));
}

Verification verify(const Source& source, const Feeds& feeds, const CompileOptions& options) {
  const detail::LoadedSource loaded(source, options);
  const Tensors inputs = detail::in_order(feeds, loaded.manifest(loaded.import()).inputs);
  for (const Tensor& tensor : inputs) {
    if (tensor.device() != Device()) fail<InputError>("the reference takes only tensors on the host");
  }
  onnx::Undecided decided;
  const ir::Graph graph = loaded.import_for(inputs, decided);
  Verification result = check_outputs(graph, inputs, options);
  result.message = describe(result);
  if (result.verdict == Verdict::agrees) return result;

  const ir::Graph exposed = with_every_result(graph);
  if (exposed.outputs.empty()) return result;
  Verification first = check_outputs(exposed, inputs, options);
  if (first.verdict == Verdict::agrees) {
    result.message += ", but only when it is fused with the nodes before it";
    return result;
  }
  first.message = describe(first);
  return first;
}

}  // namespace ferrule
