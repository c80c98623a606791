#include "ferrule/graph.hpp"

#include <algorithm>

#include "base/spelling.hpp"
#include "builder/operation.hpp"
#include "ops/blocks.hpp"
#include "ops/ops.hpp"
#include "ops/params.hpp"

namespace ferrule {

using detail::Access;
using detail::expressions_of;
using detail::Operation;

namespace {

const std::string& checked_name(const std::string& name) {
  if (name.empty()) fail("a name cannot be empty");
  return name;
}

const Tensor& on_host(const Tensor& value) {
  if (value.device().kind != Device::Kind::cpu) fail("its elements must be in host memory");
  return value;
}

Tensor host_copy(const Tensor& value) { return copy_of(on_host(value)); }

}  // namespace

Dim::Dim(std::int64_t size) : Dim(Access::dim(size)) {}
Dim::Dim(const std::string& symbol) : Dim(Access::dim(sym::symbol(checked_name(symbol)))) {}

std::optional<std::int64_t> Dim::size() const { return Access::expression(*this).constant(); }

std::optional<std::int64_t> Dim::size(const DimBinding& symbols) const {
  const Expr expression = Access::expression(*this);
  const auto is_bound = [&](const sym::Atom* leaf) { return symbols.contains(leaf->name); };
  if (!std::ranges::all_of(expression.leaves(), is_bound)) return std::nullopt;
  return sym::evaluate(expression, [&](const sym::Atom& leaf) { return symbols.at(leaf.name); });
}

std::vector<std::string> Dim::symbols() const {
  std::vector<std::string> names;
  const Expr expression = Access::expression(*this);
  for (const sym::Atom* leaf : expression.leaves()) names.push_back(leaf->name);
  return names;
}

std::string Dim::text() const {
  // A lone symbol goes by its own name, even one that an expression would have to quote.
  const Expr expression = Access::expression(*this);
  return expression.atom() && expression.atom()->is_leaf() ? expression.atom()->name : sym::to_string(expression);
}

Dim operator+(Dim a, Dim b) { return Access::dim(Access::expression(a) + Access::expression(b)); }
Dim operator-(Dim a, Dim b) { return Access::dim(Access::expression(a) - Access::expression(b)); }
Dim operator*(Dim a, Dim b) { return Access::dim(Access::expression(a) * Access::expression(b)); }

Dim operator/(Dim a, Dim b) {
  if (Access::expression(b).range().high <= 0) fail("cannot divide the size {} by {}", a.text(), b.text());
  return Access::dim(sym::floor_div(Access::expression(a), Access::expression(b)));
}

DType Value::dtype() const { return Access::node(*this)->dtype(); }
std::vector<Dim> Value::shape() const { return Access::dims(Access::node(*this)->shape()); }

Graph Value::graph() const { return Access::graph(graph_); }

Graph::Graph(const std::string& name) : state_(std::make_shared<detail::GraphState>(ir::Builder(name))) {}

Value Graph::input(const std::string& name, const std::vector<Dim>& shape, DType dtype) {
  return Operation("input", state_)
      .build([&](ir::Builder& b) { return ir::input(b, checked_name(name), {dtype, expressions_of(shape)}); }, true);
}

Value Graph::size_input(const std::string& name, const std::vector<Dim>& sizes) {
  const auto declare = [&](ir::Builder& b) {
    const ir::Value input = b.add(ir::op::input, {},
                                  {{"name", checked_name(name)},
                                   {"dtype", DType::i64},
                                   {"shape", Exprs{std::ssize(sizes)}},
                                   {"sizes", expressions_of(sizes)}});
    b.declare_input(input);
    return input;
  };
  return Operation("size_input", state_).build(declare, true);
}

Value Graph::find(const std::string& name) const {
  Names known;
  for (const ir::Value input : state_->builder.graph().inputs) {
    if (known.emplace_back(name_of(input)) == name) return Access::value(state_, input);
  }
  fail("the graph has no input '{}'. {}", name, suggestion(name, known, "inputs"));
}

Value Graph::state(const std::string& name, const std::vector<Dim>& shape, DType dtype) {
  return Operation("state", state_)
      .build([&](ir::Builder& b) { return ir::state(b, checked_name(name), {dtype, expressions_of(shape)}); }, true);
}

Value Graph::param(const std::string& name, const std::vector<Dim>& shape, DType dtype) {
  const auto make = [&](ir::Builder& b) {
    return ir::param(b, checked_name(name), {dtype, expressions_of(shape)}, std::nullopt);
  };
  return Operation("param", state_).build(make, true);
}

Value Graph::param(const std::string& name, const Tensor& initial) {
  const ir::Type type{initial.dtype(), Exprs(initial.shape().begin(), initial.shape().end())};
  const auto make = [&](ir::Builder& b) { return ir::param(b, checked_name(name), type, host_copy(initial)); };
  return Operation("param", state_).build(make, true);
}

Value Graph::constant(const Tensor& value) {
  return Operation("constant", state_).build([&](ir::Builder& b) { return ir::constant(b, host_copy(value)); }, true);
}

Value Graph::weights(const Tensor& value) {
  return Operation("weights", state_).build([&](ir::Builder& b) { return ir::constant(b, on_host(value)); }, true);
}

Value Graph::weights(const PackedBlocks& blocks, const std::vector<std::int64_t>& shape, bool rounds_activations) {
  const auto make = [&](ir::Builder& b) {
    return ir::decode(b, {blocks.format, on_host(blocks.data)}, shape, rounds_activations);
  };
  return Operation("weights", state_).build(make, true);
}

void Graph::add_special_case(const Graph& special) {
  state_->special_cases.push_back(without_dead_nodes(special.state_->builder.graph()));
}

void Graph::set_notes(const std::string& text) { state_->notes = text; }

Value Graph::scalar(double value, DType dtype) {
  return Operation("scalar", state_).build([&](ir::Builder& b) { return detail::exact_scalar(b, value, dtype); });
}

Value Graph::size(Dim dim) {
  return Operation("size", state_).build([&](ir::Builder& b) { return ir::index(b, {}, Access::expression(dim)); });
}

Value Graph::arange(Dim length) {
  return Operation("arange", state_).build([&](ir::Builder& b) { return ir::iota(b, expressions_of({length}), 0); });
}

void Graph::update(const Value& state, const Value& value) {
  const Operation update("update", state_);
  state_->builder.set_next(update.outermost_node(state), update.outermost_node(value));
}

void Graph::output(const std::string& name, const Value& value) {
  state_->builder.declare_output(checked_name(name), Operation("output", state_).outermost_node(value));
}

Value Graph::block(const std::string& label, const std::string& kind, const std::function<Value()>& build) {
  const std::string full_label = state_->scope + checked_name(label);
  const detail::Scope scope(*state_, label);
  const Value result = build();
  const Operation operation("block", state_);
  return operation.build([&](ir::Builder& b) {
    return b.add(ir::op::block, {operation.node(result)}, {{"label", full_label}, {"kind", kind}});
  });
}

}  // namespace ferrule
