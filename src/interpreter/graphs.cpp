// The reference meaning of a whole graph: its nodes in order, and its calls, branches and loops.
#include <algorithm>
#include <cstring>

#include "base/interrupt.hpp"
#include "interpreter/interpreter.hpp"
#include "ops/decompose.hpp"
#include "ops/host.hpp"
#include "runtime/host_functions.hpp"

namespace ferrule::ir {
namespace {

using Tensors = std::vector<Tensor>;

Tensors run_graph(const Graph& graph, std::span<const Tensor> arguments, Sizes sizes);

Int integer_in(const Tensor& scalar) { return element(scalar, 0).integer; }

/// With no pieces, `each` gives their type, and a size that only a piece would give is 0.
Tensor stacked(const Tensors& pieces, const Type& each, const Sizes& sizes, const Node& loop) {
  if (pieces.empty()) {
    Ints shape{0};
    for (const Expr& extent : each.shape) shape.push_back(sizes.knows(extent) ? sizes.of(extent) : 0);
    return {each.dtype, shape};
  }
  Tensor stack(each.dtype, joined({std::ssize(pieces)}, pieces.front().shape()));
  for (auto* next = static_cast<std::byte*>(stack.data()); const Tensor& piece : pieces) {
    if (piece.shape() != pieces.front().shape())
      fail<InputError>("{}: a loop collects the shapes {} and {}", loop.source, pieces.front().shape(), piece.shape());
    if (piece.bytes() > 0) std::memcpy(std::exchange(next, next + piece.bytes()), piece.data(), piece.bytes());
  }
  return stack;
}

Tensors run_loop(const Node& loop, const Tensors& operands, const Sizes& sizes) {
  const Graph& body = *loop.get<Subgraph>("body");
  const Int carried = loop.get<Int>("carried");
  const Int trips = integer_in(operands[0]);
  bool continues = integer_in(operands[1]) != 0;
  Tensors arguments = part(operands, 1, std::ssize(operands));
  std::vector<Tensors> collected(result_count(loop) - carried);
  for (Int iteration = 0; iteration < trips && continues; ++iteration) {
    allow_interrupt();
    arguments.front() = scalar_tensor(DType::i64, {.integer = iteration});
    const Tensors step = run_graph(body, arguments, sizes);
    continues = integer_in(step.front()) != 0;
    std::copy_n(step.begin() + 1, carried, arguments.begin() + 1);
    for (std::size_t i = 0; i < collected.size(); ++i) collected[i].push_back(step[1 + carried + i]);
  }
  Tensors results = part(arguments, 1, 1 + carried);
  for (const Tensors& pieces : collected)
    results.push_back(stacked(pieces, body.outputs[1 + results.size()].value->type, sizes, loop));
  return results;
}

Tensors run_branch(const Node& branch, std::span<const Tensor> operands, const Sizes& sizes) {
  const Graph& taken = *branch.get<Subgraph>("then");
  if (integer_in(operands.front()) != 0) return run_graph(taken, operands.subspan(1, taken.inputs.size()), sizes);
  return run_graph(*branch.get<Subgraph>("else"), operands.subspan(1 + taken.inputs.size()), sizes);
}

/// `sizes` is a copy: what a region learns does not outlast it.
Tensors run_graph(const Graph& graph, std::span<const Tensor> arguments, Sizes sizes) {
  // For each node, its value. A branch or a loop has several.
  std::vector<Tensors> values(graph.nodes().size());
  for (std::size_t i = 0; const Value argument : graph.arguments()) {
    values[argument->id] = {arguments[i]};
    sizes.learn(argument->shape(), arguments[i++].shape());
  }
  sizes.check(graph.requirements);
  std::vector<std::size_t> uses_left;
  for (const Values& uses : uses_of(graph)) uses_left.push_back(uses.size());

  for (const Node& node : graph.nodes()) {
    if (node.is(op::input)) continue;
    Tensors operands;
    for (const Value input : node.inputs) {
      operands = joined(std::move(operands), values[input->id]);
      if (--uses_left[input->id] == 0) values[input->id].clear();
    }
    Tensors& value = values[node.id];
    if (node.is(op::loop)) {
      value = run_loop(node, operands, sizes);
    } else if (node.is(op::branch)) {
      value = run_branch(node, operands, sizes);
    } else if (node.op->is_external) {
      value = {node.is(op::result)
                   ? operands.at(node.get<Int>("position"))
                   : runtime::call_host_function(node.get<std::string>("function"), operands, node.source)};
      if (std::ssize(value.front().shape()) != node.rank())
        fail("{}: a result is not of its declared type", node.source);
      sizes.learn(node.shape(), value.front().shape());
      sizes.check(graph.requirements);
    } else {
      value = {evaluate(node, operands, sizes)};
    }
  }
  Tensors results;
  for (const Value result : graph.results()) results.push_back(values[result->id].front());
  return results;
}

Graph in_primitives(const Graph& graph) { return with_subgraphs(decompose(without_dead_nodes(graph)), in_primitives); }

}  // namespace

Tensors interpret(const Graph& graph, std::span<const Tensor> inputs) {
  return run_graph(in_primitives(graph), inputs, Sizes(ports_of(graph.arguments()), inputs, {}));
}

}  // namespace ferrule::ir
