// Gradients of the ops along axes. Those of softmax, the norms and cross-entropy are one row kernel each.
#include "ops/rules.hpp"
#include "transforms/tape.hpp"

namespace ferrule::transforms {
namespace {

/// `x` as a value of the backward pass alone. What is computed from it is not shared with the forward pass, and so
/// stays inside the row kernel that needs it.
Value own_copy(Tape& tape, Value x) {
  return tape.b.add(op::map, {tape.saved(x)}, {{"op", Scalar::cast}, {"dtype", x->dtype()}, {"recomputed", Int{1}}});
}

void reduce_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  const Value operand = node.input(0);
  const Ints axes = axes_between(-node.get<Int>("depth"), 0);
  const auto spread = [&](Value result) {
    return view(b, result,
                {.shape = operand->shape(), .index = part(coordinates_of(operand->shape()), 0, node.rank())});
  };
  const Scalar op = node.get<Scalar>("op");
  if (op == Scalar::add) return tape.add(operand, spread(g));
  const Value x = tape.saved(operand);
  const auto count = [&](Value condition) { return reduce(b, Scalar::add, cast(b, condition, x->dtype()), axes); };
  if (node.find<Int>("first_wins")) {
    const Shape reduced = part(x->shape(), node.rank(), x->rank());
    const DType narrowest = sym::product(reduced).range().high <= INT32_MAX ? DType::i32 : DType::i64;
    const Value place =
        cast(b, index(b, x->shape(), flatten(coordinates_of(reduced, node.rank()), reduced)), narrowest);
    const Value is_best = map(b, Scalar::bit_or, {equal(b, x, spread(&node)), is_nan(b, x)});
    const Value past_all = cast(b, index(b, {}, sym::product(reduced)), narrowest);
    const Value first = reduce(b, Scalar::min, where(b, is_best, place, past_all), axes);
    return tape.add(operand, where(b, equal(b, place, spread(first)), spread(g), 0));
  }
  if (op != Scalar::mul) {
    const Value wins = recomputed(b, equal(b, x, spread(&node)));
    return tape.add(operand, where(b, wins, spread(div(b, g, count(wins))), 0));
  }
  const Value is_zero = equal(b, x, 0);
  const Value nonzero = where(b, is_zero, 1, x);
  const Value others = div(b, spread(mul(b, g, reduce(b, Scalar::mul, nonzero, axes))), nonzero);
  tape.add(operand, where(b, equal(b, spread(count(is_zero)), cast(b, is_zero, x->dtype())), others, 0));
}

void cumulative_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  const Value x = node.input(0);
  const Expr length = x->extent(-1);
  View flip{.shape = x->shape(), .index = coordinates_of(x->shape())};
  flip.index.back() = length - 1 - flip.index.back();
  flip.inverse = flip.index;
  const auto sum_from_back = [&](Value terms) {
    return view(b, cumulative(b, Scalar::add, view(b, terms, flip), -1), flip);
  };
  const Scalar op = node.get<Scalar>("op");
  if (op == Scalar::add) return tape.add(x, sum_from_back(g));
  if (op != Scalar::mul) {
    const Value winners = cumulative(b, Scalar::max, where(b, equal(b, x, &node), iota(b, x->shape(), -1), 0), -1);
    Exprs target = coordinates_of(x->shape());
    target.back() = sym::variable(0, length);
    return tape.add(x, scatter(b, zeros_like(b, x), g, {winners}, {length}, target, Scalar::add));
  }
  // Dividing by the factor serves until the first zero, which is left out of the products instead.
  const Value is_zero = equal(b, x, 0);
  const Value zeros = cumulative(b, Scalar::add, cast(b, is_zero, DType::i64), -1);
  const Value is_first = map(b, Scalar::bit_and, {is_zero, equal(b, zeros, 1)});
  const Value at_first = sum_from_back(mul(b, g, cumulative(b, Scalar::mul, where(b, is_first, 1, x), -1)));
  tape.add(x, where(b, is_first, at_first, div(b, sum_from_back(mul(b, g, &node)), where(b, is_zero, 1, x))));
}

void softmax_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  // A row that is masked whole is NaN, and its cotangent is 0.
  const Value expected = reduce(b, Scalar::add, times_slope(b, g, &node), {-1}, true);
  tape.add(node.input(0), times_slope(b, sub(b, g, expected), &node));
}

/// The parts of a norm, for the backward pass.
struct Norm {
  Norm(Tape& tape, const Node& norm)
      : b(tape.b),
        node(norm),
        axes(axes_between(-norm.get<Int>("depth"), 0)),
        x(centered(wide(own_copy(tape, norm.input(0))))) {}

  Value wide(Value y) const { return is_half(y->dtype()) ? recomputed(b, cast(b, y, DType::f32)) : y; }
  Value average(Value y) const { return mean(b, y, axes, true); }
  Value centered(Value y) const { return node.is(op::layer_norm) ? recomputed(b, sub(b, y, average(y))) : y; }
  Value factor() const { return div(b, 1, sqrt(b, add(b, average(mul(b, x, x)), node.get<double>("epsilon")))); }
  Value result() const { return recomputed(b, mul(b, x, factor())); }

  Builder& b;
  const Node& node;
  const Ints axes;
  const Value x;
};

void norm_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  const Norm norm(tape, node);
  g = norm.wide(g);
  const Value along = mul(b, norm.result(), norm.average(mul(b, g, norm.result())));
  tape.add(node.input(0), cast(b, mul(b, sub(b, norm.centered(g), along), norm.factor()), node.dtype()));
}

void batch_norm_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  if (node.inputs.size() > 3) return tape.add(node.op->decompose(b, node), g);
  const Channels channels(b, node.input(0));
  const Value variance = add(b, channels.variance(), node.get<double>("epsilon"));
  const Value sum = channels.sum(g);
  const Value covariance = channels.sum(mul(b, g, channels.centered()));
  tape.add(node.input(2), sum);
  tape.add(node.input(1), div(b, covariance, sqrt(b, variance)));
  const Value along =
      mul(b, channels.centered(), channels.spread(div(b, covariance, mul(b, variance, channels.count()))));
  const Value free = sub(b, sub(b, g, channels.spread(div(b, sum, channels.count()))), along);
  tape.add(node.input(0), mul(b, free, channels.spread(div(b, node.input(1), sqrt(b, variance)))));
}

void cross_entropy_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  const Value chances = softmax(b, own_copy(tape, node.input(0)), -1);
  const Value is_label = equal(b, iota(b, chances->shape(), -1), unsqueeze(b, node.input(1), -1));
  const Value each = broadcast_to(b, unsqueeze(b, g, -1), chances->shape());
  tape.add(node.input(0), times_slope(b, each, sub(b, chances, cast(b, is_label, node.dtype()))));
}

}  // namespace

Value normalized_again(Tape& tape, const Node& norm) { return cast(tape.b, Norm(tape, norm).result(), norm.dtype()); }

GradientRules reduction_rules() {
  return {{&op::reduce, reduce_rule},
          {&op::cumulative, cumulative_rule},
          {&op::softmax, softmax_rule},
          {&op::layer_norm, norm_rule},
          {&op::rms_norm, norm_rule},
          {&op::batch_norm, batch_norm_rule},
          {&op::cross_entropy, cross_entropy_rule}};
}

}  // namespace ferrule::transforms
