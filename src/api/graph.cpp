#include "ferrule/graph.hpp"

#include <algorithm>

#include "api/operation.hpp"
#include "ops/ops.hpp"

namespace ferrule {

using detail::Access;
using detail::expressions_of;
using detail::Operation;

namespace {

const std::string& checked_name(const std::string& name) {
  if (name.empty()) fail("a name cannot be empty");
  return name;
}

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
  for (const sym::Atom* leaf : Access::expression(*this).leaves()) names.push_back(leaf->name);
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

Graph::Graph(const std::string& name) : state_(std::make_shared<detail::GraphState>(ir::Builder(name))) {}

Value Graph::input(const std::string& name, const std::vector<Dim>& shape, DType dtype) {
  return Operation("input", state_).build([&](ir::Builder& b) {
    return ir::input(b, checked_name(name), {dtype, expressions_of(shape)});
  });
}

Value Graph::state(const std::string& name, const std::vector<Dim>& shape, DType dtype) {
  return Operation("state", state_).build([&](ir::Builder& b) {
    return ir::state(b, checked_name(name), {dtype, expressions_of(shape)});
  });
}

Value Graph::constant(const Tensor& value) {
  return Operation("constant", state_).build([&](ir::Builder& b) {
    if (value.device().kind != Device::Kind::cpu) fail("its elements must be in host memory");
    const Tensor copy(value.dtype(), value.shape());
    std::copy_n(static_cast<const char*>(value.data()), value.bytes(), static_cast<char*>(copy.data()));
    return ir::constant(b, copy);
  });
}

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
  state_->builder.set_next(update.node(state), update.node(value));
}

void Graph::output(const std::string& name, const Value& value) {
  state_->builder.declare_output(checked_name(name), Operation("output", state_).node(value));
}

}  // namespace ferrule
