// Transforms that take a graph to the graph of another function. Their results are ordinary graphs, so they compose.
#pragma once

#include "graph/builder.hpp"

namespace ferrule::transforms {

using namespace ir;
using ir::Graph, ir::Value;

/// Puts a graph in the form that the rules are written for. With `fuses_attention` its gradient stores no scores, but
/// must be prepared again before it is transformed further.
Graph prepared(const Graph& graph, bool fuses_attention);

/// Reverse mode: for each source, the sum over the outputs of cotangent times derivative. That is null where no output
/// depends on the source. Sources must not be views, since other views look through those.
Values pull_back(Builder& b, const Values& outputs, const Values& cotangents, const Values& sources);
/// Forward mode: for each output, its derivative along `tangents`.
Values push_forward(Builder& b, const Values& outputs, const Values& sources, const Values& tangents);

/// A value, which may have gained a first axis.
struct Mapped {
  Value value = nullptr;
  bool has_axis = false;
};
/// The results of a graph, for `count` sets of arguments at once.
std::vector<Mapped> map_over(Builder& b, const Graph& graph, const std::vector<Mapped>& arguments, Expr count);
Value with_axis(Builder& b, const Mapped& x, Expr count);

}  // namespace ferrule::transforms
