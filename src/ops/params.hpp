// A param is an input of fixed shape that the model feeds itself.
#pragma once

#include "graph/builder.hpp"

namespace ferrule::ir {

namespace op {
/// {position, dtype, shape}: a param that passes treat as a weight, since its users are computed ahead of the run.
extern const Op hoisted;
}  // namespace op

Value param(Builder& b, const std::string& name, const Type& type, const std::optional<Tensor>& initial);
inline bool is_param(Value input) { return input->find<Int>("is_param") != nullptr; }
inline const Tensor* initial_value(Value param) { return param->find<Tensor>("initial"); }
Values params_of(const Graph& graph);

/// Replaces each param for which `value_for` gives something, and drops it from the inputs. The others move to the end.
Graph replace_params(const Graph& graph, const std::function<Value(Builder&, const Node& param)>& value_for);

}  // namespace ferrule::ir
