// The second half of a decoder's layer: a dense network, a mixture of experts, or both.
#include <cmath>

#include "llm/layers.hpp"

namespace ferrule::llm {
namespace {

/// Each row of [tokens, any] over its sum. A reduction would add a short row in an order that depends on how many rows
/// there are, and a token's bits must not.
Value normalized(const Value& x) {
  constexpr Int longest_unrolled = 16;
  const Int count = nn::fixed_extent(x, 1, "the number of experts");
  Value total = count > longest_unrolled ? sum(x, {1}, true) : narrow(x, 1, 0, 1);
  for (Int i = 1; i < count && count <= longest_unrolled; ++i) total = total + narrow(x, 1, i, 1);
  return x / (total + 1e-20);
}

}  // namespace

Value Decoder::activated(const Value& x) const {
  switch (config_.activation) {
    case Activation::silu: return silu(x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return gelu(x, true);
    case Activation::relu: return relu(x);
    case Activation::squared_relu: return relu(x) * relu(x);
  }
  return x;
}

Value Decoder::mlp(const Value& x, const std::string& prefix, const char* kind, const std::optional<Value>& choices) {
  const auto named = [&](const char* layer) { return prefix + layer + kind; };
  const auto project = [&](const Value& y, const std::vector<Weights::Layer>& layers) {
    return choices ? weights_.project(y, *choices, layers) : weights_.project(y, layers);
  };
  const auto gate_and_up = [&]() -> std::vector<Value> {
    if (weights_.has_layer(named("ffn_gate_up"))) {
      const Int hidden = weights_.outputs_of(named("ffn_gate_up")) / 2;
      const Value both = project(x, {{named("ffn_gate_up"), 2 * hidden}}).front();
      if (choices && config_.experts.alternate_rows)
        return {slice(both, -1, 0, std::nullopt, 2), slice(both, -1, 1, std::nullopt, 2)};
      return cut_into(both, {hidden, hidden});
    }
    const Weights::Layer up{named("ffn_up"), weights_.outputs_of(named("ffn_up"))};
    const Weights::Layer gate{named("ffn_gate"), up.outputs};
    if (numerics_.merges_gate_and_up) return project(x, {gate, up});
    const Value way_up = project(x, {up}).front();
    return {project(x, {gate}).front(), way_up};
  };
  const auto hidden = [&] {
    if (!config_.gates_activation)
      return activated(project(x, {{named("ffn_up"), weights_.outputs_of(named("ffn_up"))}}).front());
    const std::vector<Value> parts = gate_and_up();
    if (!config_.clamping) return activated(parts[0]) * parts[1];
    const auto [limit, sharpness] = *config_.clamping;
    const Value gate = minimum(parts[0], limit);
    return gate * sigmoid(gate * sharpness) * (minimum(maximum(parts[1], -limit), limit) + 1);
  };
  return project(hidden(), {{named("ffn_down"), config_.width}}).front();
}

Value Decoder::within_best_groups(const Value& scores) {
  const ExpertConfig& experts = config_.experts;
  const Value groups = split_last(scores, experts.groups);
  const Value best = top_k(sum(top_k(groups, experts.group_leaders).values, {-1}), experts.chosen_groups).indices;
  const Value is_best = max(cast(one_hot(best, experts.groups), DType::i32), {1});
  return join_heads(where(equal(unsqueeze(is_best, -1), 0), -INFINITY, groups));
}

/// The experts of each token, and their weights.
Chosen Decoder::route(const Value& logits, const std::string& prefix) {
  const ExpertConfig& experts = config_.experts;
  if (!experts.uses_sigmoid && experts.normalizes && experts.groups == 1) {
    const Chosen best = top_k(logits, experts.chosen);
    return {normalized(exp(best.values - narrow(best.values, 1, 0, 1))) * experts.scale, best.indices};
  }
  const Value scores = experts.uses_sigmoid ? sigmoid(logits) : normalized(exp(logits - max(logits, {1}, true)));
  Value ranked = scores;
  if (const std::string name = prefix + "exp_probs_b.bias"; experts.uses_sigmoid && weights_.has(name)) {
    // Trained biases have a large part in common, which would only cost precision.
    const Value bias = weights_.get(name, {experts.count});
    ranked = ranked + (bias - mean(bias));
  }
  const Value choices = top_k(experts.groups > 1 ? within_best_groups(ranked) : ranked, experts.chosen).indices;
  const Value shares = gather_along(scores, choices, -1);
  return {(experts.normalizes ? normalized(shares) : shares) * experts.scale, choices};
}

Value Decoder::experts(const Value& x, const Value& logits, const std::string& prefix) {
  return graph_.block("experts", "experts", [&] {
    const auto [shares, choices] = route(logits, prefix);
    return sum(mlp(unsqueeze(x, 1), prefix, "_exps", choices) * unsqueeze(shares, -1), {1});
  });
}

// Which layers are dense, and which have shared experts, is what their tensors say.
Value Decoder::feed_forward(const Value& x, const Value& residual, const std::string& prefix) {
  if (config_.experts.count == 0 || !weights_.has_layer(prefix + "ffn_gate_inp")) return mlp(x, prefix, "");
  std::vector<Weights::Layer> gates{{prefix + "ffn_gate_inp", config_.experts.count}};
  if (config_.experts.are_beside_dense) {
    const Value gain = weights_.get(prefix + "ffn_gate_inp.gain", {config_.width}) * (1 / std::sqrt(config_.width));
    const Value routed = experts(normed(residual, prefix + "pre_ffw_norm_2"),
                                 weights_.project(rms_norm(residual, config_.epsilon) * gain, gates).front(), prefix);
    return normed(mlp(x, prefix, ""), prefix + "post_ffw_norm_1") + normed(routed, prefix + "post_ffw_norm_2");
  }
  const bool has_shared = weights_.has_layer(prefix + "ffn_down_shexp");
  if (has_shared && weights_.has_layer(prefix + "ffn_gate_inp_shexp"))
    gates.push_back({prefix + "ffn_gate_inp_shexp", 1});
  const std::vector<Value> logits = weights_.project(x, gates);
  const Value routed = experts(x, logits.front(), prefix);
  if (!has_shared) return routed;
  const Value shared = mlp(x, prefix, "_shexp");
  return routed + (gates.size() > 1 ? shared * sigmoid(logits.back()) : shared);
}

}  // namespace ferrule::llm
