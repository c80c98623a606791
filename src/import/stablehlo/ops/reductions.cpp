// Reductions. Sums, products, extrema and the positions of extrema are recognised, and any other region is applied in a
// tree. The batch norms, which are reductions too, are here as well.
#include "import/stablehlo/ops/reductions.hpp"

#include "import/stablehlo/known.hpp"
#include "import/stablehlo/ops/families.hpp"
#include "ops/movement.hpp"
#include "ops/normalization.hpp"
#include "ops/selection.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

Items inputs_of(const Call& call, Int count) {
  if (count < 1 || call.size() < 2 * count) fail("it needs an initial value for each input");
  return part(call.operands, 0, count);
}

bool is_identity(Value x, Scalar op) {
  return is_number(x, to_double(identity_of(op, x->dtype()), x->dtype())) &&
         (is_float(x->dtype()) || uniform_value(x)->integer == identity_of(op, x->dtype()).integer);
}

/// JAX's argmax and argmin carry a value and its position. The first NaN wins, and then the first of equal values.
std::optional<Scalar> extremum_with_position(Builder& b, const Reduction& reduction, const Ints& axes) {
  const Values& inputs = reduction.inputs;
  if (inputs.size() != 2 || axes.size() != 1 || !is_integer(inputs[1]->dtype()) || inputs[0]->extent(axes[0]) == 0 ||
      is_storage_only(inputs[0]->dtype()) || is_storage_only(inputs[1]->dtype())) {
    return std::nullopt;
  }
  const Exprs at = coordinates_of(inputs[1]->shape());
  if (known_element(b, inputs[1], at) != at[axes[0]] || !is_number(reduction.initial[1], 0)) return std::nullopt;
  const Values& p = reduction.region.parameters;
  const auto [value, position, other_value, other_position] = std::tuple(p[0], p[1], p[2], p[3]);
  for (const Scalar op : {Scalar::max, Scalar::min}) {
    const Value is_better = op == Scalar::max ? less(b, other_value, value) : less(b, value, other_value);
    const Value wins = either(b, is_better, is_nan(b, value));
    const Value wins_tie = both(b, equal(b, value, other_value), less(b, position, other_position));
    const Values expected{where(b, wins, value, other_value),
                          where(b, either(b, wins, wins_tie), position, other_position)};
    if (reduction.region.results == expected && is_identity(reduction.initial[0], op)) return op;
  }
  return std::nullopt;
}

Items reduce_axes(Call& call) {
  Builder& b = call.b;
  const Reduction reduction(call, call.size() / 2);
  const Value x = reduction.inputs.front();
  const Ints axes = call.axes("dimensions", x->rank());
  if (const auto op = extremum_with_position(b, reduction, axes)) {
    const Value position = position_of_extremum(b, *op, x, axes[0], false);
    return {reduce(b, *op, x, axes), cast(b, position, reduction.inputs[1]->dtype())};
  }
  return grouped_like(reduction.items, reduction.over(b, reduction.inputs, axes));
}

Items map_region(Call& call) {
  conform_operands(call);
  const Computation region(call, call.operands);
  const Values results = region(call.b, parts_of(call.operands));
  if (results.size() != (call.result_type().is_complex ? 2 : 1)) fail("its region must give one value");
  return {Item(results.front(), results.size() == 2 ? results.back() : nullptr)};
}

/// The operands of a batch norm: the first, and vectors with an element for each of its features.
struct BatchNorm {
  explicit BatchNorm(const Call& given)
      : call(given), b(call.b), x(call[0]), axis(call.axis("feature_index", x->rank())) {}

  Value feature(Int position) const {
    return along(b, conformed(b, call[position], {x->extent(axis)}), axis, x->rank());
  }
  Ints others() const { return other_axes({axis}, x->rank()); }
  Value deviation(Value variance) const { return sqrt(b, add(b, variance, call.real("epsilon"))); }
  Value standardized(Value mean, Value variance) const { return div(b, sub(b, x, mean), deviation(variance)); }
  Value result(Value mean, Value variance) const {
    return add(b, mul(b, standardized(mean, variance), feature(1)), feature(2));
  }

  const Call& call;
  Builder& b;
  Value x;
  Int axis;
};

// (x, scale, offset, mean, variance)
Value batch_norm_inference(Call& call) {
  const BatchNorm norm(call);
  return norm.result(norm.feature(3), norm.feature(4));
}

// (x, scale, offset)
Items batch_norm_training(Call& call) {
  const BatchNorm norm(call);
  const auto [mean, variance] = moments(call.b, norm.x, norm.others(), true);
  return {norm.result(mean, variance), flattened(call.b, mean), flattened(call.b, variance)};
}

// (x, scale, mean, variance, cotangent)
Items batch_norm_grad(Call& call) {
  Builder& b = call.b;
  const BatchNorm norm(call);
  const Value g = conformed(b, call[4], norm.x->shape());
  const Value standard = norm.standardized(norm.feature(2), norm.feature(3));
  const Value aligned = mul(b, g, standard);
  const Value explained =
      add(b, mean(b, g, norm.others(), true), mul(b, standard, mean(b, aligned, norm.others(), true)));
  return {mul(b, sub(b, g, explained), div(b, norm.feature(1), norm.deviation(norm.feature(3)))),
          reduce(b, Scalar::add, aligned, norm.others()), reduce(b, Scalar::add, g, norm.others())};
}

/// The op of a scan's body, if that only combines its two arguments, and both gives and carries the result.
std::optional<Scalar> running_op_of(const Region& body) {
  static const std::map<std::string_view, Scalar> ops{{"stablehlo.add", Scalar::add},
                                                      {"stablehlo.maximum", Scalar::max},
                                                      {"stablehlo.minimum", Scalar::min},
                                                      {"stablehlo.multiply", Scalar::mul}};
  if (body.arguments.size() != 2 || body.operations.size() != 1) return std::nullopt;
  const Operation& step = body.operations.front();
  const bool is_running =
      ops.contains(step.name) && step.results.size() == 1 && body.returned == ValueIds(2, step.results.front()) &&
      std::ranges::is_permutation(step.operands, ValueIds{body.arguments[0].id, body.arguments[1].id});
  return is_running ? std::optional(ops.at(step.name)) : std::nullopt;
}

// What JAX makes of `cumsum` for a GPU.
Items scan(Call& call) {
  Builder& b = call.b;
  const std::optional<Scalar> op = call.op.regions.empty() ? std::nullopt : running_op_of(call.region(0));
  if (!op || call.size() != 2 || call[0]->dtype() == DType::boolean) {
    if (call.find("decomposition")) return call.call("decomposition", call.operands);
    fail("only a running sum, product, maximum or minimum of one tensor of numbers is read. Export the function");
  }
  const Int axis = call.axis("dimension", call[0]->rank());
  const Value initial = conformed(b, call[1], extents_of(call[0], other_axes({axis}, call[0]->rank())));
  const auto ordered = [&](Value x) { return call.flag("is_reverse") ? flip(b, x, axis) : x; };
  const Value running = ordered(cumulative(b, *op, ordered(call[0]), axis));
  return {map(b, *op, {unsqueeze(b, initial, axis), running}), map(b, *op, {initial, reduce(b, *op, call[0], {axis})})};
}

}  // namespace

Reduction::Reduction(const Call& call, Int count)
    : items(inputs_of(call, count)),
      inputs(parts_of(items)),
      initial(parts_of(part(call.operands, count, 2 * count))),
      region(call, joined(items, items)) {
  region.expect_combination();
  const Values left = part(region.parameters, 0, std::ssize(inputs));
  if (!std::ranges::equal(initial, left, {}, &Node::type, &Node::type))
    fail("each initial value must be one element of its input's type");
  for (Value& x : inputs) x = conformed(call.b, x, inputs.front()->shape());
}

std::optional<Scalar> Reduction::op_of(std::size_t i) const {
  const std::optional<Scalar> op = region.op_of(i);
  return op == Scalar::add || op == Scalar::mul || op == Scalar::min || op == Scalar::max ? op : std::nullopt;
}

bool Reduction::is_separable() const {
  return std::ranges::all_of(axes_between(0, std::ssize(inputs)), [&](Int i) { return op_of(i).has_value(); });
}

bool Reduction::starts_from_identity(std::size_t i) const { return op_of(i) && is_identity(initial[i], *op_of(i)); }

Combiner Reduction::combiner() const {
  return [this](Builder& b, const Values& left, const Values& right) { return region(b, joined(left, right)); };
}

Values Reduction::over(Builder& b, const Values& operands, const Ints& axes) const {
  Values results;
  if (is_separable()) {
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const Value total = reduce(b, *op_of(i), operands[i], axes);
      results.push_back(starts_from_identity(i) ? total : map(b, *op_of(i), {initial[i], total}));
    }
    return results;
  }
  const Ints kept = other_axes(axes, operands.front()->rank());
  const Ints reduced = other_axes(kept, operands.front()->rank());
  for (const Value x : operands) {
    const Shape rows = joined(extents_of(x, kept), {sym::product(extents_of(x, reduced))});
    results.push_back(reshape(b, transpose(b, x, joined(kept, reduced)), rows));
  }
  return reduce_last_axis(b, results, initial, combiner());
}

Converters reduction_ops() {
  return {
      {"chlo.scan", {scan}},
      {"stablehlo.batch_norm_grad", {batch_norm_grad}},
      {"stablehlo.batch_norm_inference", {batch_norm_inference}},
      {"stablehlo.batch_norm_training", {batch_norm_training}},
      {"stablehlo.map", {map_region, Converter::handled}},
      {"stablehlo.reduce", {reduce_axes, Converter::handled}},
  };
}

}  // namespace ferrule::stablehlo
