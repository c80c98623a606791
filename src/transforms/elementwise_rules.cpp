// Gradients of the scalar ops. At a kink they choose as PyTorch does.
#include <cmath>
#include <numbers>

#include "transforms/tape.hpp"

namespace ferrule::transforms {
namespace {

/// The derivative of a function of one operand. `x` and `y` give the operand and the result.
Value slope_of(Builder& b, Scalar op, const std::function<Value()>& x, const std::function<Value()>& y) {
  const auto square = [&](Value value) { return mul(b, value, value); };
  const auto inverse_root = [&](Value value) { return div(b, 1, sqrt(b, value)); };
  switch (op) {
    case Scalar::abs: return sub(b, cast(b, less(b, 0, x()), x()->dtype()), cast(b, less(b, x(), 0), x()->dtype()));
    case Scalar::sqrt: return div(b, 0.5, y());
    case Scalar::exp: return y();
    case Scalar::log: return div(b, 1, x());
    case Scalar::tanh: return sub(b, 1, square(y()));
    case Scalar::erf: return mul(b, exp(b, neg(b, square(x()))), 2 * std::numbers::inv_sqrtpi);
    case Scalar::sin: return map(b, Scalar::cos, {x()});
    case Scalar::cos: return neg(b, map(b, Scalar::sin, {x()}));
    case Scalar::tan: return add(b, square(y()), 1);
    case Scalar::asin: return inverse_root(sub(b, 1, square(x())));
    case Scalar::acos: return neg(b, inverse_root(sub(b, 1, square(x()))));
    case Scalar::atan: return div(b, 1, add(b, square(x()), 1));
    case Scalar::sinh: return map(b, Scalar::cosh, {x()});
    case Scalar::cosh: return map(b, Scalar::sinh, {x()});
    case Scalar::asinh: return inverse_root(add(b, square(x()), 1));
    case Scalar::acosh: return inverse_root(sub(b, square(x()), 1));
    case Scalar::atanh: return div(b, 1, sub(b, 1, square(x())));
    default: fail("{} has no gradient", info_of(op).name);
  }
}

/// Against a constant the result decides, as in ReLU, so the operand need not be kept. Otherwise a tie is shared.
Value chosen_share(Tape& tape, const Node& node, int side, Value g) {
  Builder& b = tape.b;
  const Value other = tape.saved(node.input(1 - side));
  const auto beats = [&](Value x) { return is_map(&node, Scalar::max) ? less(b, other, x) : less(b, x, other); };
  if (uniform_value(other) && !node.find<Int>("shares_ties")) return where(b, beats(tape.saved(&node)), g, 0);
  const Value own = tape.saved(node.input(side));
  return where(b, beats(own), g, where(b, equal(b, own, other), mul(b, g, 0.5), 0));
}

/// The cotangent of a power of `x`. A norm or a deviation of 0 has an infinite slope in each square, and each square
/// has a slope of 0. As in PyTorch, they come to 0 together.
Value finite_at_zero(Builder& b, Value g, Value x) {
  const Value is_infinite = recomputed(b, equal(b, recomputed(b, map(b, Scalar::abs, {g})), INFINITY));
  return where(b, recomputed(b, map(b, Scalar::bit_and, {is_infinite, recomputed(b, equal(b, x, 0))})), 0, g);
}

void map_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  const auto x = [&] { return tape.saved(node.input(0)); };
  const auto z = [&] { return tape.saved(node.input(1)); };
  const auto y = [&] { return tape.saved(&node); };
  const auto give = [&](int operand, const std::function<Value()>& cotangent) {
    tape.add(node.input(operand), cotangent);
  };
  switch (const Scalar op = node.get<Scalar>("op")) {
    case Scalar::cast: return give(0, [&] { return cast(b, g, node.input(0)->dtype()); });
    case Scalar::neg: return give(0, [&] { return neg(b, g); });
    case Scalar::add:
    case Scalar::sub: give(0, [&] { return g; }); return give(1, [&] { return op == Scalar::add ? g : neg(b, g); });
    case Scalar::mul: {
      const auto scaled = [&](Value factor) {
        return uniform_value(factor) ? mul(b, g, factor) : times_slope(b, g, factor);
      };
      if (node.input(0) == node.input(1))
        return give(0, [&] { return mul(b, times_slope(b, finite_at_zero(b, g, x()), x()), 2); });
      const bool is_cube = is_map(node.input(0), Scalar::mul) && node.input(0)->inputs == Values(2, node.input(1));
      if (is_cube) g = finite_at_zero(b, g, z());
      give(0, [&] { return scaled(z()); });
      return give(1, [&] { return scaled(x()); });
    }
    case Scalar::div:
      // Step by step, the gradient of a sigmoid would overflow where it is flat.
      if (const Value u = sigmoid_exponent(&node))
        return tape.add(u, [&] { return times_slope(b, g, mul(b, y(), sub(b, y(), 1))); });
      give(0, [&] { return times_slope(b, g, div(b, 1, z())); });
      return give(1, [&] { return times_slope(b, g, neg(b, div(b, y(), z()))); });
    case Scalar::rem:
      give(0, [&] { return g; });
      return give(1, [&] { return times_slope(b, g, map(b, Scalar::round, {div(b, sub(b, y(), x()), z())})); });
    case Scalar::pow:
      give(0, [&] {
        const Value slope = times_slope(b, z(), map(b, Scalar::pow, {x(), sub(b, z(), 1)}));
        return times_slope(b, finite_at_zero(b, g, slope), slope);
      });
      return give(1, [&] { return times_slope(b, g, mul(b, y(), log(b, where(b, equal(b, x(), 0), 1, x())))); });
    case Scalar::min:
    case Scalar::max:
      give(0, [&] { return chosen_share(tape, node, 0, g); });
      return give(1, [&] { return chosen_share(tape, node, 1, g); });
    case Scalar::select:
      give(1, [&] { return where(b, x(), g, 0); });
      return give(2, [&] { return where(b, x(), 0, g); });
    default: return give(0, [&] { return times_slope(b, g, slope_of(b, op, x, y)); });
  }
}

void times_slope_rule(Tape& tape, const Node& node, Value g) {
  tape.add(node.input(0), [&] { return times_slope(tape.b, g, node.input(1)); });
  tape.add(node.input(1), [&] { return times_slope(tape.b, g, node.input(0)); });
}

}  // namespace

GradientRules elementwise_rules() {
  return {{&op::map, map_rule},
          {&op::times_slope, times_slope_rule},
          {&op::straight_through, [](Tape& tape, const Node& node, Value g) { tape.add(node.input(1), g); }}};
}

}  // namespace ferrule::transforms
