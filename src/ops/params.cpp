#include "ops/params.hpp"

#include <algorithm>

#include "ops/primitives.hpp"

namespace ferrule::ir {

const Op op::hoisted{"hoisted",
                     [](const Node& node) -> Type { return {node.get<DType>("dtype"), node.get<Exprs>("shape")}; }};

Value param(Builder& b, const std::string& name, const Type& type, const std::optional<Tensor>& initial) {
  Attributes attributes{{"name", name}, {"dtype", type.dtype}, {"shape", type.shape}, {"is_param", Int{1}}};
  if (initial) attributes.emplace_back("initial", *initial);
  const Value value = b.add(op::input, {}, attributes);
  b.declare_input(value);
  return value;
}

Values params_of(const Graph& graph) {
  Values params;
  std::ranges::copy_if(graph.inputs, std::back_inserter(params), is_param);
  return params;
}

Graph replace_params(const Graph& graph, const std::function<Value(Builder&, const Node&)>& value_for) {
  if (params_of(graph).empty()) return graph;
  Graph result = rewrite(graph, [&](Builder& b, const Node& old, const Values&) -> Value {
    return old.is(op::input) && is_param(&old) ? value_for(b, old) : nullptr;
  });
  std::ranges::stable_partition(result.inputs, std::not_fn(is_param));
  return result;
}

}  // namespace ferrule::ir
