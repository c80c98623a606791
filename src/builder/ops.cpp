// Turns each row of `ops.def` into a function, which calls the row's definition on the nodes behind its arguments.
#include "ferrule/ops.hpp"

#include "builder/adapters.hpp"
#include "builder/operation.hpp"

namespace ferrule {
namespace {

using detail::Access;
using detail::Operation;

// The first value in an argument, or null. It tells which graph a call is for.
const Value* value_in(const auto& /*setting*/) { return nullptr; }
const Value* value_in(const Value& value) { return &value; }
const Value* value_in(const Operand& operand) { return std::get_if<Value>(&operand.content); }
const Value* value_in(const std::vector<Value>& values) { return values.empty() ? nullptr : &values.front(); }

/// From a public argument to what a definition takes.
struct Lowering {
  const Operation& operation;

  auto operator()(const auto& setting) const { return setting; }
  ir::Value operator()(const Value& value) const { return operation.node(value); }
  ir::Value operator()(const std::optional<Value>& value) const { return value ? operation.node(*value) : nullptr; }
  ir::Values operator()(const std::vector<Value>& values) const {
    ir::Values nodes;
    for (const Value& value : values) nodes.push_back(operation.node(value));
    return nodes;
  }
  ir::Operand operator()(const Operand& operand) const {
    if (const Value* value = value_in(operand)) return operation.node(*value);
    return std::get<double>(operand.content);
  }
  Expr operator()(const Dim& dim) const { return Access::expression(dim); }
  std::optional<Expr> operator()(const std::optional<Dim>& dim) const {
    return dim ? std::optional(Access::expression(*dim)) : std::nullopt;
  }
  Exprs operator()(const std::vector<Dim>& dims) const { return detail::expressions_of(dims); }
  std::optional<Ints> operator()(const AxisChoice& axes) const { return axes.listed; }
};

/// A tuple, since each field of a struct of options becomes an argument of its own.
template <class Argument>
auto lowered(const Lowering& lower, const Argument& argument) {
  if constexpr (detail::HasKeywords<Argument>) {
    return std::apply([&](const auto&... fields) { return std::make_tuple(lower(fields)...); }, argument.fields());
  } else {
    return std::make_tuple(lower(argument));
  }
}

template <class Result, class Definition, class... Arguments>
Result call(std::string_view name, const Definition& definition, const Arguments&... arguments) {
  const Value* operand = nullptr;
  for (const Value* value : {value_in(arguments)...}) operand = operand ? operand : value;
  if (!operand) fail("{}: at least one operand must be a value", name);
  const Operation operation(name, *operand);
  const auto define = [&](ir::Builder& b) {
    return std::apply(definition, std::tuple_cat(std::tie(b), lowered(Lowering{operation}, arguments)...));
  };
  if constexpr (std::is_same_v<Result, Value>) {
    return operation.build(define);
  } else {
    ir::Value second_node = nullptr;
    const Value first_value = operation.build([&](ir::Builder& b) {
      const auto [first, second] = define(b);
      second_node = second;
      return first;
    });
    return {first_value, Access::value(Access::state(first_value), second_node)};
  }
}

template <Scalar op>
Value unary_operator(const Value& x) {
  return call<Value>(info_of(op).name, adapt::unary<op>, x);
}

template <Scalar op>
Value binary_operator(const Operand& x, const Operand& y) {
  return call<Value>(info_of(op).name, adapt::binary<op>, x, y);
}

}  // namespace

// The lambda lets a definition be overloaded, or have defaults of its own.
#define FERRULE_OP(Result, name, definition, help, ...)                                                     \
  Result name(FERRULE_EACH(FERRULE_PARAMETER, __VA_ARGS__)) {                                               \
    const auto define = [](ir::Builder& b, const auto&... operands) { return definition(b, operands...); }; \
    return call<Result>(#name, define, FERRULE_EACH(FERRULE_ARGUMENT, __VA_ARGS__));                        \
  }
#include "ferrule/ops.def"
#undef FERRULE_OP

Value operator+(const Operand& x, const Operand& y) { return binary_operator<Scalar::add>(x, y); }
Value operator-(const Operand& x, const Operand& y) { return binary_operator<Scalar::sub>(x, y); }
Value operator*(const Operand& x, const Operand& y) { return binary_operator<Scalar::mul>(x, y); }
Value operator/(const Operand& x, const Operand& y) { return binary_operator<Scalar::div>(x, y); }
Value operator-(const Value& x) { return unary_operator<Scalar::neg>(x); }
Value operator&(const Operand& x, const Operand& y) { return binary_operator<Scalar::bit_and>(x, y); }
Value operator|(const Operand& x, const Operand& y) { return binary_operator<Scalar::bit_or>(x, y); }
Value operator^(const Operand& x, const Operand& y) { return binary_operator<Scalar::bit_xor>(x, y); }
Value operator~(const Value& x) { return unary_operator<Scalar::bit_not>(x); }

Dim to_size(const Value& x, bool may_be_negative) {
  const Operation operation("to_size", x);
  Expr size;
  operation.build([&](ir::Builder& b) {
    const ir::Value element = ir::reshape(b, operation.node(x), {});
    size = (may_be_negative ? read_integers(b, element) : read_sizes(b, element)).front();
    return element;
  });
  return Access::dim(size);
}

void name_nodes(const Graph& graph, const std::string& name) { Access::state(graph)->node_name = name; }

Dim min_size(Dim a, Dim b) { return Access::dim(sym::min(Access::expression(a), Access::expression(b))); }
Dim max_size(Dim a, Dim b) { return Access::dim(sym::max(Access::expression(a), Access::expression(b))); }

}  // namespace ferrule
