// A cast to 8-bit floats is built as some thirty integer ops. Some GPUs have an instruction for it.
#include <algorithm>

#include "ops/ops.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

/// What those ops round, or null. The last of them asks whether that is NaN.
Value rounded_to_float8(Value codes) {
  if (!is_map(codes, Scalar::bitcast) || codes->dtype() != DType::f8e4m3 || !codes->find<Int>("is_rounding"))
    return nullptr;
  const Value byte = codes->input(0);
  if (!is_map(byte, Scalar::cast) || !is_map(byte->input(0), Scalar::select)) return nullptr;
  const Value test = byte->input(0)->input(0);
  return is_map(test, Scalar::ne) && test->input(0) == test->input(1) && test->input(0)->dtype() == DType::f32
             ? test->input(0)
             : nullptr;
}

}  // namespace

Graph lower_float8(const Graph& graph, const Traits& traits) {
  if (std::ranges::count(graph.nodes(), DType::f8e4m3, &Node::dtype) == 0) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::map) || old.dtype() != DType::f8e4m3) return nullptr;
    const bool has_instruction = traits.multiplies_f8 && !old.is_static();
    // Graph text may have been made for another back end.
    if (is_map(&old, Scalar::cast)) return has_instruction ? nullptr : cast(b, inputs[0], DType::f8e4m3);
    if (!has_instruction || !rounded_to_float8(&old)) return nullptr;
    const Value x = rounded_to_float8(b.add(op::map, inputs, old.attributes));
    return x ? b.add(op::map, {x}, {{"op", Scalar::cast}, {"dtype", DType::f8e4m3}}) : nullptr;
  });
}

}  // namespace ferrule::passes
