// The layers of a decoder that keep a state of fixed size for each sequence: short convolutions and Gated DeltaNet.
#include "llm/layers.hpp"

namespace ferrule::llm {

Value Decoder::recur(const std::string& name, const std::vector<Value>& operands, const Recurrence& advance) {
  Cache& cache = caches_.at(name);
  const auto each_operand = [&](const std::function<Value(const Value&)>& arrange) {
    std::vector<Value> arranged;
    std::ranges::transform(operands, std::back_inserter(arranged), arrange);
    return arranged;
  };
  const auto advance_rows = [&](Dim first, Dim count, const std::optional<Value>& known) {
    const Value fields = narrow(tokens_, 0, first, count);
    const Advance next = advance(each_operand([&](const Value& x) { return unsqueeze(narrow(x, 0, first, count), 1); }),
                                 known ? *known : gather(cache.latest, column(fields, token_state_from)), std::nullopt);
    cache.latest = scatter(cache.latest, column(fields, token_state_to), next.state);
    return Advance{squeeze(next.output, 1), next.state};
  };
  if (sizes_.drafted == 2) {
    const Advance certain = advance_rows(0, 1, std::nullopt);
    return concat({certain.output, advance_rows(1, 1, certain.state).output}, 0);
  }
  return in_token_order(advance_rows(0, sizes_.rows, std::nullopt).output, [&] {
    const Advance next =
        advance(each_operand([&](const Value& x) { return in_segments(x); }),
                gather(cache.latest, column(segments_, segment_state_from)), column(segments_, segment_tokens));
    cache.latest = scatter(cache.latest, column(segments_, segment_state_to), next.state);
    return next.output;
  });
}

Value Decoder::causal_convolution(const Value& x, const std::string& prefix, const std::string& layer) {
  const Int channels = nn::fixed_extent(x, -1, "the width");
  const Int history = config_.convolution_taps - 1;
  const Value kernel = transpose(weights_.get(prefix + layer + ".weight", {channels, history + 1}), {1, 0});
  const Value result =
      recur(prefix + "recent", {x},
            [&](const std::vector<Value>& operands, const Value& before, const std::optional<Value>& lengths) {
              const Value all = concat({before, operands[0]}, 1);
              const Dim length = extent(operands[0], 1);
              Value total = narrow(all, 1, 0, length) * narrow(kernel, 0, 0, 1);
              for (Int i = 1; i <= history; ++i) total = total + narrow(all, 1, i, length) * narrow(kernel, 0, i, 1);
              if (!lengths) return Advance{total, narrow(all, 1, length, history)};
              return Advance{total, gather_at(all, {unsqueeze(graph_.arange(extent(all, 0)), 1),
                                                    unsqueeze(*lengths, 1) + graph_.arange(history)})};
            });
  return weights_.has(prefix + layer + ".bias") ? result + weights_.get(prefix + layer + ".bias", {channels}) : result;
}

Value Decoder::short_convolution(const Value& x, const std::string& prefix) {
  const Int width = config_.width;
  const auto parts = cut_into(weights_.project(x, prefix + "shortconv.in_proj", 3 * width), {width, width, width});
  return weights_.project(parts[1] * causal_convolution(parts[0] * parts[2], prefix, "shortconv.conv"),
                          prefix + "shortconv.out_proj", width);
}

/// The queries, keys and values together, the gate, beta and alpha. Files join them in several ways.
std::vector<Value> Decoder::delta_net_inputs(const Value& x, const std::string& prefix) {
  const DeltaNetConfig& net = config_.delta_net;
  const Int values = net.value_heads * net.value_width;
  const Int mixed = 2 * net.key_heads * net.key_width + values;
  const Int group = net.value_heads / net.key_heads;
  const auto by_key_head = [&](const char* layer, Int outputs, const Ints& sizes) {
    std::vector<Value> parts = cut_into(split_last(weights_.project(x, prefix + layer, outputs), net.key_heads), sizes);
    std::ranges::transform(parts, parts.begin(), join_heads);
    return parts;
  };
  const auto pair = [&](const char* both, const Weights::Layer& first, const Weights::Layer& second) {
    if (!weights_.has_layer(prefix + both)) return weights_.project(x, {first, second});
    return cut_into(weights_.project(x, prefix + both, first.outputs + second.outputs),
                    {first.outputs, second.outputs});
  };
  std::vector<Value> wide;
  if (weights_.has_layer(prefix + "ssm_in")) {
    const auto parts = by_key_head("ssm_in", mixed + values,
                                   {net.key_width, net.key_width, group * net.value_width, group * net.value_width});
    wide = {concat({parts[0], parts[1], parts[2]}, -1), parts[3]};
  } else {
    wide = pair("attn_qkv_gate", {prefix + "attn_qkv", mixed}, {prefix + "attn_gate", values});
  }
  const auto rates =
      weights_.has_layer(prefix + "ssm_ba")
          ? by_key_head("ssm_ba", 2 * net.value_heads, {group, group})
          : pair("ssm_beta_alpha", {prefix + "ssm_beta", net.value_heads}, {prefix + "ssm_alpha", net.value_heads});
  return {wide[0], wide[1], rates[0], rates[1]};
}

Value Decoder::delta_net(const Value& x, const std::string& prefix) {
  const DeltaNetConfig& net = config_.delta_net;
  const Int keys = net.key_heads * net.key_width;
  const std::vector<Value> inputs = delta_net_inputs(x, prefix);
  const auto qkv = cut_into(silu(causal_convolution(inputs[0], prefix, "ssm_conv1d")),
                            {keys, keys, net.value_heads * net.value_width});
  const auto unit_heads = [&](const Value& all) {
    const Value heads = split_last(all, net.key_heads);
    const Value units = heads * (1 / sqrt(sum(heads * heads, {-1}, true) + 1e-6));
    const Int copies = net.value_heads / net.key_heads;
    return net.tiles_heads ? tile(units, {1, copies, 1}) : repeat(units, copies, 1);
  };
  const Value rates = weights_.get(prefix + "ssm_a", {net.value_heads});
  const Value decay = (net.has_log_rates ? -exp(rates) : rates) *
                      softplus(inputs[3] + weights_.get(prefix + "ssm_dt.bias", {net.value_heads}));

  const auto delta_rule = [&](const std::vector<Value>& operands, const Value& state,
                              const std::optional<Value>& lengths) {
    const auto heads_first = [](const Value& y) { return transpose(y, {0, 2, 1, 3}); };
    // A token with no decay and no beta leaves the state as it is.
    const auto rate = [&](const Value& y) {
      const Value each = transpose(y, {0, 2, 1});
      return lengths ? where(less(graph_.arange(extent(y, 1)), unsqueeze(unsqueeze(*lengths, 1), 1)), each, 0) : each;
    };
    const auto [output, next] =
        nn::gated_delta_net(heads_first(operands[0]), heads_first(operands[1]), heads_first(operands[2]),
                            rate(operands[3]), rate(operands[4]), state);
    return Advance{heads_first(output), next};
  };
  const Value output =
      recur(prefix + "memory",
            {unit_heads(qkv[0]), unit_heads(qkv[1]), split_last(qkv[2], net.value_heads), decay, sigmoid(inputs[2])},
            delta_rule);
  const Value gain = weights_.get(prefix + "ssm_norm.weight", {net.value_width});
  const Value gated = rms_norm(output, config_.epsilon) * gain * silu(split_last(inputs[1], net.value_heads));
  return weights_.project(join_heads(gated), prefix + "ssm_out", config_.width);
}

}  // namespace ferrule::llm
