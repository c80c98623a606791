// ONNX Runtime's mixtures of experts.
#include "ops/experts.hpp"

#include "import/onnx/ops/codes.hpp"
#include "import/onnx/ops/families.hpp"
#include "ops/selection.hpp"

namespace ferrule::onnx {
namespace {

/// The weights [experts, outputs, depth] of layer 0, 1 or 2, which is null if it is absent, and its bias.
using LayerAt = std::function<std::pair<Value, Value>(int number, Expr depth)>;

Value times_number(Builder& b, Value x, double factor) { return mul(b, x, scalar(b, factor, x->dtype())); }

/// `third` is the result of the third layer, or null.
Value activated(Call& call, Value first, Value third) {
  Builder& b = call.b;
  const Text kind = call.choice("activation_type", {"relu", "gelu", "silu", "identity", "relu2", "swiglu", "geglu"});
  const Int fusion = call.integer("swiglu_fusion", 0);
  const double alpha = call.real("activation_alpha", 1);
  const double beta = call.real("activation_beta", 0);
  const double limit = call.real("swiglu_limit", infinity);
  const bool limits_result = call.flag("swiglu_limit_after_activation");
  if (kind != "swiglu" && kind != "geglu") {
    const Value y = kind == "gelu"       ? gelu(b, first, true)
                    : kind == "silu"     ? silu(b, first)
                    : kind == "identity" ? first
                                         : relu(b, first);
    const Value result = kind == "relu2" ? mul(b, y, y) : y;
    return third ? mul(b, result, third) : result;
  }
  if (fusion < 0 || fusion > 2 || (fusion == 0) != (third != nullptr))
    fail("{} needs a third layer, or else the attribute 'swiglu_fusion' as 1 or 2", kind);
  const Expr half = sym::floor_div(first->extent(-1), 2);
  const Value gate = fusion == 0 ? first : slice(b, first, -1, 0, half, fusion == 1 ? 2 : 1);
  const Value up = fusion == 0   ? third
                   : fusion == 1 ? slice(b, first, -1, 1, half, 2)
                                 : slice(b, first, -1, half, half);
  if (kind == "geglu") return mul(b, gelu(b, gate, true), up);
  const auto at_most = [&](Value x) { return minimum(b, x, scalar(b, limit, x->dtype())); };
  const auto swish = [&](Value x) { return mul(b, x, sigmoid(b, times_number(b, x, alpha))); };
  const Value linear = add(b, maximum(b, at_most(up), scalar(b, -limit, up->dtype())), scalar(b, beta, up->dtype()));
  return mul(b, limits_result ? at_most(swish(gate)) : swish(at_most(gate)), linear);
}

/// `own_shares` may give the weights of the experts, in place of the softmax of their logits.
Item mixture(Call& call, const LayerAt& layer_at, Value own_shares) {
  Builder& b = call.b;
  if (call.flag("use_sparse_mixer")) fail("the attribute 'use_sparse_mixer' is not supported");
  const Value input = call.input(0);
  if (input->rank() != 2 && input->rank() != 3) fail("its input has {} axes, and must have 2 or 3", input->rank());
  const Value logits = widened(b, input_of_rank(call, 1, 2));
  const Expr rows = sym::product(part(input->shape(), 0, input->rank() - 1));
  b.unify(rows, logits->extent(0), "each token must have a row of logits");
  const Value choices = top_k(b, logits, count_attribute(call, "k", 1), 1, true).indices;
  Value shares = take_along(b, own_shares ? widened(b, own_shares) : softmax(b, logits, 1), choices, 1);
  if (call.flag("normalize_routing_weights"))
    shares = div(b, shares, unsqueeze(b, reduce(b, Scalar::add, shares, {1}), 1));

  const auto project = [&](Value x, int number) -> Value {
    const auto [weights, bias] = layer_at(number, x->extent(-1));
    if (!weights) return nullptr;
    b.unify(weights->extent(0), logits->extent(1), "each expert must have a logit");
    const Value y = widened(b, expert_matmul(b, cast(b, x, weights->dtype()), move_axis(b, weights, 1, 2), choices));
    return bias ? add(b, y, widened(b, take(b, bias, choices, 0))) : y;
  };
  const Value x = reshape(b, input, {rows, 1, input->extent(-1)});
  const Value first = project(x, 0);
  const Value outputs = project(activated(call, first, project(x, 2)), 1);
  return cast(b, reshape(b, reduce(b, Scalar::add, mul(b, outputs, unsqueeze(b, shares, 2)), {1}), input->shape()),
              input->dtype());
}

Item float_mixture(Call& call) {
  const auto layer_at = [&](int number, Expr) {
    const std::size_t first = 2 + 2 * number;
    return std::pair(number < 2 || call.has(first) ? input_of_rank(call, first, 3) : nullptr, call.optional(first + 1));
  };
  return mixture(call, layer_at, nullptr);
}

/// From integer codes [experts, outputs, bytes].
Value integer_weights(Call& call, Quantized stored, Int bits, Int depth, bool rounds) {
  Builder& b = call.b;
  if (bits != 2 && bits != 4 && bits != 8) fail("its weights have {} bits, and must have 2, 4 or 8", bits);
  const Int experts = call.fixed(stored.codes->extent(0));
  const Int outputs = call.fixed(stored.codes->extent(1));
  const Int groups = stored.scale->rank() == 3 ? call.fixed(stored.scale->extent(2)) : 1;
  if (groups == 0 || depth == 0 || depth % groups != 0 || stored.codes->extent(2) * 8 != depth * bits)
    fail("weights {} and scales {} do not suit {} inputs", to_string(stored.codes->type), to_string(stored.scale->type),
         depth);
  Value zeros = nullptr;
  if (stored.zero_point) {
    zeros = cast(b,
                 reshape(b, bit_fields(b, stored.zero_point, bits, stored.zero_point->rank() == 3 ? groups : outputs),
                         {experts, outputs, groups}),
                 DType::f32);
    const auto known = call.known(zeros);
    stored.zero_point = known ? constant(b, *known) : zeros;
  }
  if (const Value blocks = in_blocks(b, stored, {experts * outputs, depth, bits, depth / groups}, rounds))
    return reshape(b, blocks, {experts, outputs, depth});
  const Value codes = bit_fields(b, stored.codes, bits, depth);
  const auto per_weight = [&](Value table) {
    return spread(b, reshape(b, table, {experts, outputs, groups}), codes, 2, depth / groups);
  };
  return mul(b, centered(b, codes, zeros ? per_weight(zeros) : scalar(b, 1 << (bits - 1), DType::f32), DType::f32),
             per_weight(cast(b, stored.scale, DType::f32)));
}

Item quantized_mixture(Call& call) {
  constexpr std::size_t first_zero_point = 11;
  constexpr std::size_t router_weights = 14;
  call.choice("quant_type", {"int"});
  if (call.integer("weights_prepacked", 0) > 0)
    fail("weights that are prepacked for one of ONNX Runtime's kernels are not supported");
  call.ignore("block_size");  // The scales show it.
  const bool rounds = call.integer("accuracy_level", 0) == 4;
  const Int usual_bits = call.integer("expert_weight_bits", 4);
  const std::array bits{call.integer("fc1_expert_weight_bits", usual_bits),
                        call.integer("fc2_expert_weight_bits", usual_bits),
                        call.integer("fc3_expert_weight_bits", usual_bits)};
  const auto layer_at = [&](int number, Expr depth) -> std::pair<Value, Value> {
    const std::size_t first = 2 + 3 * number;
    if (number == 2 && !call.has(first)) return {};
    const Quantized stored{input_of_rank(call, first, 3), call.input(first + 1),
                           call.optional(first_zero_point + number)};
    return {integer_weights(call, stored, bits.at(number), call.fixed(depth), rounds), call.optional(first + 2)};
  };
  return mixture(call, layer_at, call.optional(router_weights));
}

}  // namespace

OpRows expert_ops() { return {{"com.microsoft::MoE", float_mixture}, {"com.microsoft::QMoE", quantized_mixture}}; }

}  // namespace ferrule::onnx
