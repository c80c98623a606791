// Kernels that users write element by element. `passes/raise.cpp` explains their edges.
#include <utility>

#include "builder/adapters.hpp"
#include "builder/operation.hpp"

namespace ferrule {
namespace {

using detail::Operation;

ir::Value edge(ir::Builder& b, ir::Value x, const char* kind) {
  return x->is(ir::op::input) || x->is_static() ? x : b.add(ir::op::contiguous, {x}, {{"kernel_edge", kind}});
}

/// Sets the number of indices while it lives.
class WithIndices {
 public:
  WithIndices(detail::GraphState& graph, int count) : graph_(graph), outer_(std::exchange(graph.kernel_rank, count)) {}
  ~WithIndices() { graph_.kernel_rank = outer_; }
  WithIndices(const WithIndices&) = delete;
  WithIndices& operator=(const WithIndices&) = delete;

 private:
  detail::GraphState& graph_;
  std::optional<int> outer_;
};

}  // namespace

Value Graph::kernel(const std::vector<Dim>& shape, const std::function<Value(const std::vector<Value>&)>& body) {
  const Operation operation("kernel", state_);
  const Exprs extents = detail::expressions_of(shape);
  std::vector<Value> position;
  for (Int axis = 0; axis < std::ssize(extents); ++axis) {
    position.push_back(operation.build([&](ir::Builder& b) { return ir::iota(b, extents, axis); }));
  }
  const WithIndices indices(*state_, static_cast<int>(shape.size()));
  const Value result = body(position);
  return operation.build(
      [&](ir::Builder& b) { return edge(b, ir::broadcast_to(b, operation.node(result), extents), "result"); });
}

// The new index is an axis in front of the others, so that all of them broadcast together.
Value Graph::sum_over(Dim count, const std::function<Value(const Value&)>& term) {
  if (!state_->kernel_rank) fail("sum_over: it belongs in the body of a kernel. Elsewhere, use sum");
  const Operation operation("sum_over", state_);
  const ir::Shape shape = ir::joined(detail::expressions_of({count}), ir::Shape(*state_->kernel_rank, 1));
  const WithIndices indices(*state_, *state_->kernel_rank + 1);
  const Value terms = term(operation.build([&](ir::Builder& b) { return ir::iota(b, shape, 0); }));
  return operation.build([&](ir::Builder& b) {
    const ir::Value all =
        ir::broadcast_to(b, operation.node(terms), broadcast_shapes(b, shape, operation.node(terms)->shape()));
    return b.add(ir::op::reduce, {move_axis(b, all, 0, -1)},
                 {{"op", Scalar::add}, {"depth", Int{1}}, {"kernel_edge", "products"}});
  });
}

ir::Value adapt::element_at(ir::Builder& b, ir::Value data, const ir::Values& position) {
  if (std::ssize(position) != data->rank())
    fail("{} needs {} indices, not {}", to_string(data->type), data->rank(), position.size());
  return adapt::gather_at(b, edge(b, data, "reads"), position);
}

}  // namespace ferrule
