// Inputs, constants and index expressions, and the list of the ops that have a text form.
#include <algorithm>
#include <array>

#include "ops/algorithms.hpp"
#include "ops/blocks.hpp"
#include "ops/experts.hpp"
#include "ops/forest.hpp"
#include "ops/host.hpp"
#include "ops/rules.hpp"
#include "ops/selection.hpp"
#include "ops/spectrum.hpp"
#include "ops/training.hpp"
#include "ops/winograd.hpp"

namespace ferrule::ir {

const Op op::input{"input",
                   [](const Node& node) -> Type {
                     expect_operands(node, 0);
                     node.get<std::string>("name");
                     const Type type{node.get<DType>("dtype"), node.get<Exprs>("shape")};
                     if (node.find<Int>("is_param") && !fixed_sizes(type.shape)) {
                       fail("the param '{}' needs a fixed shape, not {}", name_of(&node), to_string(type));
                     }
                     const auto* initial = node.find<Tensor>("initial");
                     if (initial && (initial->dtype() != type.dtype || initial->shape() != fixed_sizes(type.shape))) {
                       fail("the initial value of '{}' is not {}", name_of(&node), to_string(type));
                     }
                     const auto* sizes = node.find<Exprs>("sizes");
                     if (sizes && type != Type{DType::i64, {std::ssize(*sizes)}}) {
                       fail("the input '{}' holds {} sizes, so it cannot be {}", name_of(&node), sizes->size(),
                            to_string(type));
                     }
                     return type;
                   },
                   nullptr, true};

const Op op::constant{"constant", [](const Node& node) -> Type {
                        expect_operands(node, 0);
                        const auto& value = node.get<Tensor>("value");
                        return {value.dtype(), Shape(value.shape().begin(), value.shape().end())};
                      }};

const Op op::index{"index", [](const Node& node) -> Type {
                     expect_operands(node, 0);
                     if (node.get<Exprs>("value").size() != 1) fail("index takes one expression");
                     return {DType::i64, node.get<Exprs>("shape")};
                   }};

const Op op::block{"block",
                   [](const Node& node) {
                     expect_operands(node, 1);
                     node.get<std::string>("label");
                     node.get<std::string>("kind");
                     return node.input(0)->type;
                   },
                   [](Builder&, const Node& node) { return node.input(0); }};

const Op* op::named(std::string_view name) {
  static constexpr std::array all{&input,        &constant,       &index,
                                  &map,          &view,           &contiguous,
                                  &concat,       &gather,         &scatter,
                                  &reduce,       &cumulative,     &contract,
                                  &scores,       &attend,         &softmax,
                                  &layer_norm,   &rms_norm,       &conv,
                                  &overlap_add,  &branch,         &loop,
                                  &result,       &host_call,      &winograd,
                                  &block,        &segment_power,  &decode,
                                  &pack,         &linear,         &dropout_factors,
                                  &batch_norm,   &cross_entropy,  &straight_through,
                                  &times_slope,  &argsort,        &fourier,
                                  &sort_runs,    &merge_runs,     &pack_flags,
                                  &flag_offsets, &suppress,       &fft,
                                  &forest,       &expert_product, &scaled_codes};
  const auto* found = std::ranges::find(all, name, &Op::name);
  return found == all.end() ? nullptr : *found;
}

void expect_operands(const Node& node, std::size_t count) {
  if (node.inputs.size() != count) fail("{} takes {} operands, not {}", node.op->name, count, node.inputs.size());
}

int axis_count(const Node& node, std::string_view attribute, int most) {
  const Int count = node.get<Int>(attribute);
  if (count < 0 || count > most)
    fail("'{}' of {} is {}, and must be from 0 to {}", attribute, node.op->name, count, most);
  return static_cast<int>(count);
}

int checked_axis(Int axis, Int rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for a tensor with {} axes", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

namespace {
Value placeholder(Builder& b, const std::string& name, const Type& type) {
  return b.add(op::input, {}, {{"name", name}, {"dtype", type.dtype}, {"shape", type.shape}});
}
}  // namespace

Value input(Builder& b, const std::string& name, const Type& type) {
  const Value value = placeholder(b, name, type);
  b.declare_input(value);
  return value;
}

Value state(Builder& b, const std::string& name, const Type& type) {
  const Value value = placeholder(b, name, type);
  b.declare_state(value);
  return value;
}

Value constant(Builder& b, const Tensor& value) { return b.add(op::constant, {}, {{"value", value}}); }

Value scalar(Builder& b, double value, DType dtype) {
  return constant(b, scalar_tensor(dtype, number_of(value, dtype)));
}

Value full(Builder& b, const Shape& shape, double value, DType dtype) {
  return broadcast_to(b, scalar(b, value, dtype), shape);
}

Value index(Builder& b, const Shape& shape, Expr value) {
  if (const auto number = value.constant()) {
    return broadcast_to(b, constant(b, scalar_tensor(DType::i64, {.integer = *number})), shape);
  }
  return b.add(op::index, {}, {{"shape", shape}, {"value", Exprs{value}}});
}

Value iota(Builder& b, const Shape& shape, Int axis) {
  return index(b, shape, coordinates_of(shape)[checked_axis(axis, std::ssize(shape))]);
}

std::optional<Number> uniform_value(Value value) {
  if (value->is(op::view) && !value->get<Exprs>("guards").empty()) return std::nullopt;
  const Value source = viewed(value);
  if (!source->is(op::constant) || source->get<Tensor>("value").size() != 1) return std::nullopt;
  return element(source->get<Tensor>("value"), 0);
}

}  // namespace ferrule::ir
