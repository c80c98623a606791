#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Value inverse_deviation(Builder& b, Value variance, double epsilon) {
  return div(b, 1, sqrt(b, add(b, variance, epsilon)));
}

/// The norms never compute in less than f32, so only a request for f64 changes anything.
Value stashed(Call& call, Value x) {
  return type_attribute(call, "stash_type", DType::f32) == DType::f64 ? cast(call.b, x, DType::f64) : x;
}

Item layer_normalization(Call& call) {
  Builder& b = call.b;
  const Value x = stashed(call, call.input(0));
  const int axis = checked_axis(call.integer("axis", -1), x->rank());
  const double epsilon = call.real("epsilon", 1e-5);
  if (call.wants(1) || call.wants(2)) {
    const DType stash = type_attribute(call, "stash_type", DType::f32);
    const auto [center, variance] = moments(b, widened(b, x), axes_between(axis, x->rank()), true);
    call.set(1, cast(b, center, stash));
    call.set(2, cast(b, inverse_deviation(b, variance, epsilon), stash));
  }
  const Value normalized = cast(b, layer_norm(b, x, axis, epsilon), call.input(0)->dtype());
  return plus(b, mul(b, normalized, call.input(1)), call.optional(2));
}

Item rms_normalization(Call& call) {
  Builder& b = call.b;
  const Value x = stashed(call, call.input(0));
  const Value normalized = rms_norm(b, x, call.integer("axis", -1), call.real("epsilon", 1e-5));
  return mul(b, cast(b, normalized, call.input(1)->dtype()), call.input(1));
}

/// Adds a residual and a bias first, and also gives that sum.
template <bool is_centered>
Item skip_normalization(Call& call) {
  Builder& b = call.b;
  const Value sum = plus(b, add(b, call.input(0), call.input(1)), call.optional(is_centered ? 4 : 3));
  call.set(3, sum);
  const Value normalized = (is_centered ? layer_norm : rms_norm)(b, sum, -1, call.real("epsilon", 1e-12));
  return plus(b, mul(b, normalized, call.input(2)), is_centered ? call.optional(3) : nullptr);
}

Item embed_normalization(Call& call) {
  Builder& b = call.b;
  const Value ids = input_of_rank(call, 0, 2);
  const Value positions = call.has(8) ? call.input(8) : arange(b, ids->extent(1));
  Value sum = add(b, take(b, call.input(2), ids, 0), take(b, call.input(3), positions, 0));
  if (call.has(1)) sum = add(b, sum, take(b, call.input(4), call.input(1), 0));
  call.ignore("mask_index_type");  // It says only whether output 1 is wanted.
  call.set(1, call.has(7) ? reduce(b, Scalar::add, cast(b, equal(b, call.input(7), 1), DType::i32), {1})
                          : full(b, {ids->extent(0)}, 0, DType::i32));
  call.set(2, sum);
  return add(b, mul(b, layer_norm(b, sum, -1, call.real("epsilon", 1e-12)), call.input(5)), call.input(6));
}

Item batch_normalization(Call& call) {
  Builder& b = call.b;
  const Value given = call.input(0);
  const Value x = widened(b, given->rank() == 1 ? unsqueeze(b, given, 1) : given);
  const bool is_per_channel = call.flag("spatial", true);
  const auto parameter = [&](std::size_t i) {
    return is_per_channel ? per_channel(b, call.input(i), x) : cast(b, call.input(i), x->dtype());
  };
  Moments used{parameter(3), parameter(4)};
  const double momentum = call.real("momentum", 0.9);
  if (call.flag("training_mode")) {
    used = moments(b, x, joined({0}, axes_between(2, x->rank())), true);
    for (const std::size_t i : {3, 4}) {
      const Value current = mul(b, i == 3 ? used.mean : used.variance, 1 - momentum);
      const Value running = add(b, mul(b, parameter(i), momentum), current);
      call.set(i - 2, cast(b, flattened(b, running), call.input(i)->dtype()));
    }
  }
  const double epsilon = call.real("epsilon", 1e-5);
  const auto vector = [&](std::size_t i) { return reshape(b, cast(b, call.input(i), x->dtype()), {x->extent(1)}); };
  const Value y = call.is_for_training() && is_per_channel
                      ? batch_norm(b, x, vector(1), vector(2), vector(3), vector(4), epsilon, 1 - momentum)
                      : frozen_batch_norm(b, x, parameter(1), parameter(2), used.mean, used.variance, epsilon);
  return reshape(b, cast(b, y, given->dtype()), given->shape());
}

Item instance_normalization(Call& call) {
  Builder& b = call.b;
  const Value y = layer_norm(b, call.input(0), 2, call.real("epsilon", 1e-5));
  return add(b, mul(b, y, per_channel(b, call.input(1), y)), per_channel(b, call.input(2), y));
}

Item group_normalization(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const Expr groups = count_attribute(call, "num_groups");
  const Value y = cast(b, group_norm(b, stashed(call, x), groups, call.real("epsilon", 1e-5)), x->dtype());
  const auto parameter = [&](std::size_t i) {
    if (call.opset >= 21) return per_channel(b, call.input(i), y);
    // Before opset 21, the scale and the bias have one entry for each group.
    const Value for_groups = reshape(b, call.input(i), {groups});
    return per_channel(b, repeat(b, for_groups, sym::floor_div(x->extent(1), groups), 0), y);
  };
  return add(b, mul(b, y, parameter(1)), parameter(2));
}

Item mean_variance_normalization(Call& call) {
  Builder& b = call.b;
  const Value x = widened(b, call.input(0));
  // Before opset 9 it is an op of ONNX Runtime's, with two flags in the place of `axes`.
  const Ints usual_axes = call.flag("across_channels") ? Ints{0, 1, 2, 3} : Ints{0, 2, 3};
  const auto [center, variance] = moments(b, x, call.integers("axes", usual_axes), true);
  const Value deviation = add(b, sqrt(b, variance), call.real("epsilon", 1e-9));
  const Value y = call.flag("normalize_variance", true) ? div(b, sub(b, x, center), deviation) : sub(b, x, center);
  return cast(b, y, call.input(0)->dtype());
}

Item lp_normalization(Call& call) {
  Builder& b = call.b;
  const Value x = widened(b, call.input(0));
  const Int order = call.integer("p", 2);
  if (order != 1 && order != 2) fail("the attribute 'p' is {}, and must be 1 or 2", order);
  const Value sum = reduce(b, Scalar::add, order == 1 ? abs(b, x) : square(b, x), {call.integer("axis", -1)}, true);
  return cast(b, where(b, equal(b, sum, 0), 0, div(b, x, order == 1 ? sum : sqrt(b, sum))), call.input(0)->dtype());
}

Item local_response_normalization(Call& call) {
  return local_response_norm(call.b, call.input(0), count_attribute(call, "size"), call.real("alpha", 1e-4),
                             call.real("beta", 0.75), call.real("bias", 1));
}

}  // namespace

OpRows normalization_ops() {
  return {
      {"BatchNormalization", batch_normalization},
      {"GroupNormalization", group_normalization},
      {"InstanceNormalization", instance_normalization},
      {"LRN", local_response_normalization},
      {"LayerNormalization", layer_normalization},
      {"LpNormalization", lp_normalization},
      {"MeanVarianceNormalization", mean_variance_normalization},
      {"RMSNormalization", rms_normalization},
      {"SimplifiedLayerNormalization", rms_normalization},
      {"com.microsoft::EmbedLayerNormalization", embed_normalization},
      {"com.microsoft::SkipLayerNormalization", skip_normalization<true>},
      {"com.microsoft::SkipSimplifiedLayerNormalization", skip_normalization<false>},
  };
}

}  // namespace ferrule::onnx
