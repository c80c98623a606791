#include "train/measures.hpp"

#include "base/spelling.hpp"
#include "ops/rules.hpp"
#include "ops/shorthand.hpp"
#include "ops/training.hpp"

namespace ferrule::train {
namespace {

using ir::Builder;

// As in PyTorch, a position with this label counts for nothing.
constexpr int ignored_label = -100;

ir::Value as_real(Builder& b, ir::Value x) { return cast(b, x, ir::real_type_for(x->dtype())); }

ir::Value total(Builder& b, ir::Value x) { return reduce(b, Scalar::add, reshape(b, x, {x->elements()}), {0}); }

Tally of_each(Builder& b, ir::Value terms) { return {total(b, as_real(b, terms)), index(b, {}, terms->elements())}; }

Tally of_labelled(Builder& b, ir::Value terms, ir::Value labels) {
  const ir::Value is_ignored = equal(b, labels, ignored_label);
  return {total(b, where(b, is_ignored, 0, as_real(b, terms))), total(b, sub(b, 1, cast(b, is_ignored, DType::i64)))};
}

/// A last axis of 1 may be on either side alone. Nothing else broadcasts, since that hides mistakes.
ir::Value fitted(Builder& b, ir::Value target, const ir::Shape& shape, DType dtype) {
  const std::string complaint = fmt::format("the target must have the shape {}", shape);
  if (target->rank() == std::ssize(shape) + 1 && target->extent(-1) == 1) target = squeeze(b, target, -1);
  if (target->rank() + 1 == std::ssize(shape) && shape.back() == 1) target = unsqueeze(b, target, -1);
  if (target->rank() != std::ssize(shape)) fail<InputError>("{}, and it has {} axes", complaint, target->rank());
  for (int axis = 0; axis < target->rank(); ++axis) {
    if (target->extent(axis).constant() && shape[axis].constant() && target->extent(axis) != shape[axis])
      fail<InputError>("{}, and its axis {} has the size {}", complaint, axis, target->extent(axis));
    b.unify(target->extent(axis), shape[axis], complaint);
  }
  return cast(b, with_shape(b, target, shape), dtype);
}

ir::Value like(Builder& b, ir::Value target, ir::Value output) {
  return fitted(b, target, output->shape(), output->dtype());
}

bool holds_labels(ir::Value target, ir::Value logits) {
  if (logits->rank() == 0)
    fail<OptionError>("cross-entropy needs an output with an axis of classes. Is the loss \"none\"?");
  if (target->rank() < logits->rank() && is_float(target->dtype()))
    fail<InputError>("labels must be integers, not {}", name_of(target->dtype()));
  return target->rank() < logits->rank() || (is_integer(target->dtype()) && target->extent(-1) == 1);
}

ir::Value labels_for(Builder& b, ir::Value target, ir::Value logits) {
  return fitted(b, target, ir::part(logits->shape(), 0, logits->rank() - 1), DType::i64);
}

Tally cross_entropy_loss(Builder& b, ir::Value logits, ir::Value target) {
  if (!holds_labels(target, logits)) {
    const ir::Value chances = like(b, target, logits);
    const ir::Value terms = where(b, equal(b, chances, 0), 0, mul(b, chances, log_softmax(b, logits, -1)));
    return of_each(b, neg(b, reduce(b, Scalar::add, terms, {-1})));
  }
  const ir::Value labels = labels_for(b, target, logits);
  return of_labelled(b, cross_entropy(b, logits, where(b, equal(b, labels, ignored_label), 0, labels)), labels);
}

Tally accuracy(Builder& b, ir::Value logits, ir::Value target) {
  const ir::Value labels = holds_labels(target, logits) ? labels_for(b, target, logits)
                                                        : arg_extremum(b, Scalar::max, like(b, target, logits), -1);
  return of_labelled(b, equal(b, arg_extremum(b, Scalar::max, logits, -1), labels), labels);
}

/// Each position's label is the next token. Shifting the labels, and not the far larger logits, copies nothing.
template <Tally (*measure)(Builder&, ir::Value, ir::Value)>
Tally of_next_tokens(Builder& b, ir::Value logits, ir::Value target) {
  if (logits->rank() < 2 || !holds_labels(target, logits))
    fail<InputError>("causal_lm takes logits [..., positions, tokens], and an integer label for each position");
  const ir::Value labels = labels_for(b, target, logits);
  Exprs before(labels->rank(), 0);
  Exprs after = before;
  before.back() = -1;
  after.back() = 1;
  return measure(b, logits, pad(b, labels, before, after, ignored_label));
}

Tally binary_cross_entropy(Builder& b, ir::Value logits, ir::Value target) {
  // Both terms take the same side at 0, which keeps the gradient there right.
  const ir::Value is_positive = less(b, 0, logits);
  const ir::Value tail = log(b, add(b, exp(b, where(b, is_positive, neg(b, logits), logits)), 1));
  return of_each(b, add(b, sub(b, where(b, is_positive, logits, 0), mul(b, logits, like(b, target, logits))), tail));
}

Tally binary_accuracy(Builder& b, ir::Value logits, ir::Value target) {
  return of_each(b, equal(b, less(b, 0, logits), less(b, 0.5, like(b, target, logits))));
}

Tally squared_error(Builder& b, ir::Value output, ir::Value target) {
  const ir::Value error = sub(b, output, like(b, target, output));
  return of_each(b, mul(b, error, error));
}

Tally absolute_error(Builder& b, ir::Value output, ir::Value target) {
  return of_each(b, map(b, Scalar::abs, {sub(b, output, like(b, target, output))}));
}

/// A single number weighs as much as the first axis of the output, or else of the first input.
Tally of_users(Builder& b, ir::Value terms, ir::Value output) {
  if (terms->rank() > 0) return of_each(b, terms);
  const ir::Value batched = output->rank() > 0 || b.graph().inputs.empty() ? output : b.graph().inputs.front();
  const ir::Value count = index(b, {}, batched->rank() > 0 ? batched->extent(0) : 1);
  return {mul(b, as_real(b, terms), cast(b, count, ir::real_type_for(terms->dtype()))), count};
}

Tallier from(const Measure& measure) {
  return [measure](Draft& draft, ir::Value output, ir::Value target) {
    const Value result = measure(draft.handle(output), target ? std::optional(draft.handle(target)) : std::nullopt);
    if (Access::state(result) != Access::state(draft.handle(output)))
      fail("a loss or a metric must be computed from its arguments, and not in another graph");
    return of_users(draft.b, Access::node(result), output);
  };
}

using Builtin = Tally (*)(Builder&, ir::Value output, ir::Value target);

Tallier from(Builtin builtin) {
  return [builtin](Draft& draft, ir::Value output, ir::Value target) {
    if (!target) fail<InputError>("this loss needs a target");
    return builtin(draft.b, as_real(draft.b, output), target);
  };
}

}  // namespace

Measures::Measures(const TrainerOptions& options) {
  struct Row {
    Builtin loss;
    const char* metric_name;
    Builtin metric;
  };
  static const std::map<std::string, Row> rows{
      {"cross_entropy", {cross_entropy_loss, "accuracy", accuracy}},
      {"causal_lm", {of_next_tokens<cross_entropy_loss>, "accuracy", of_next_tokens<accuracy>}},
      {"binary_cross_entropy", {binary_cross_entropy, "accuracy", binary_accuracy}},
      {"mse", {squared_error, "mae", absolute_error}},
      {"l1", {absolute_error, "mse", squared_error}}};
  const auto* name = std::get_if<std::string>(&options.loss);
  if (!name) {
    loss = from(std::get<Measure>(options.loss));
  } else if (lower_case(*name) == "none") {
    loss = [](Draft& draft, ir::Value output, ir::Value target) {
      if (target) fail<InputError>("the loss is \"none\", which takes no target");
      return of_users(draft.b, output, output);
    };
  } else if (const auto row = rows.find(lower_case(*name)); row != rows.end()) {
    loss = from(row->second.loss);
    metrics[row->second.metric_name] = from(row->second.metric);
  } else {
    Names known{"none"};
    for (const auto& [each, _] : rows) known.push_back(each);
    fail<OptionError>("there is no loss '{}'. {}", *name, suggestion(*name, known, "losses"));
  }
  for (const auto& [metric, measure] : options.metrics) {
    if (metric == "loss") fail<OptionError>("a metric cannot be named 'loss'");
    metrics[metric] = from(measure);
  }
}

ir::Type target_type(const Tensor& target, const ir::Shape& output, const ir::Sizes& sizes) {
  ir::Type type{target.dtype()};
  for (std::size_t axis = 0; const Int size : target.shape()) {
    const bool agrees = axis < output.size() && sizes.knows(output[axis]) && sizes.of(output[axis]) == size;
    type.shape.push_back(agrees ? output[axis] : size == 1 ? 1 : sym::symbol(fmt::format("target_{}", axis)));
    ++axis;
  }
  return type;
}

}  // namespace ferrule::train
