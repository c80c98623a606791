// Ops that are steps of a program and not kernels: control flow, and calls of host functions. A size that depends on
// data is a fresh symbol in the result's shape.
#pragma once

#include <functional>

#include "ops/ops.hpp"

namespace ferrule::ir {

namespace op {
/// (condition, captures of then..., captures of else...) {then, else}
extern const Op branch;
/// (trips, condition, carried..., captures...) {body, carried}. The body takes (iteration, carried..., captures...) and
/// gives (condition, carried..., collected...).
extern const Op loop;
/// (branch or loop) {position, dtype, shape}: one of its results.
extern const Op result;
/// {function, dtype, shape}: see `host_functions.hpp`.
extern const Op host_call;
}  // namespace op

constexpr std::size_t first_carried_operand = 2;
/// Of a branch, a loop or a call.
Int result_count(const Node& node);
/// Whether an operand is a branch's or a loop's condition, or a loop's count.
bool controls_flow(const Node& node, std::size_t operand);
/// Whether an operand is the first of a loop's values that all have one type.
bool is_carried_in_place(const Node& node, std::size_t operand);
/// The value of an integer or a flag, if sizes alone decide it.
std::optional<Expr> known_integer(Value scalar);

/// Thrown by `branch` when the two sides' results differ in rank.
struct RankMismatch : ModelError {
  using ModelError::ModelError;
};

/// The callbacks build in the builder that they are given, and may use any value from outside it.
using Region = std::function<Values(Builder&)>;
Values branch(Builder& b, Value condition, const Region& then_region, const Region& else_region);

struct LoopStep {
  Value keep_going = nullptr;  ///< Null means always.
  Values carried;
  Values collected;
};
/// May be called more than once, until the shapes of the carried values settle.
using LoopBody = std::function<LoopStep(Builder&, Value iteration, const Values& carried)>;
/// Gives the last carried values, then each collected value stacked along a new first axis. Either limit may be null.
Values loop(Builder& b, Value trips, Value condition, const Values& initial, const LoopBody& body);

/// The elements of an integer tensor of fixed size, as symbols. A negative element fails the run.
Exprs read_sizes(Builder& b, Value x);
/// The same for elements of either sign.
Exprs read_integers(Builder& b, Value x);

}  // namespace ferrule::ir
