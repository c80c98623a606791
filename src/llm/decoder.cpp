#include "llm/decoder.hpp"

#include <cmath>

#include "llm/sampler.hpp"
#include "llm/weights.hpp"
#include "nn/decoder.hpp"

namespace ferrule::llm {
namespace {

using nn::extent;

/// The sizes in which the special cases differ.
struct Step {
  Dim batch;
  Dim length;
  Dim first;
  Dim copies = 1;
  Dim wanted = length;
  Dim shown = 0;
};

class DecoderBuilder {
 public:
  DecoderBuilder(const Checkpoint& checkpoint, const Capacity& capacity, const Numerics& numerics, const Step& step)
      : config_(checkpoint.config),
        capacity_(capacity),
        numerics_(numerics),
        step_(step),
        graph_(config_.architecture),
        weights_(checkpoint, graph_, numerics.rounds_activations),
        tokens_(graph_.input("tokens", {step.batch, step.length}, DType::i64)),
        starts_(graph_.input("starts", {step.batch}, DType::i64)),
        positions_(unsqueeze(starts_, 1) + graph_.arange(step.length)),
        slots_(graph_.size(step.first) + graph_.arange(step.batch)),
        written_slots_(unsqueeze(graph_.arange(step.copies), 1) + slots_) {}

  Graph build() {
    graph_.size_input("sizes", {step_.first, step_.copies, span_, step_.wanted, step_.shown});
    const Value sampling = graph_.input("sampling", {"sampled", step_.batch, sampling_fields});
    if (std::ranges::any_of(config_.layers, &LayerConfig::is_recurrent))
      banks_ = graph_.input("banks", {step_.batch}, DType::i64);

    Value x = weights_.look_up("token_embd.weight", tokens_, config_.width);
    for (std::size_t i = 0; i < config_.layers.size(); ++i) x = layer(x, i, config_.layers[i]);
    const Value logits = logits_of(normed(last(x, step_.wanted), "output_norm"), "output");
    const Value scores = config_.repetition.is_on() ? penalized(logits) : logits;
    const Value likeliest = likeliest_tokens(scores);
    graph_.output("likeliest", likeliest);
    graph_.output(
        "drawn", draw_tokens(transpose(last(scores, extent(sampling, 0)), {1, 0, 2}), sampling, numerics_.search_bits));
    graph_.output("logits", last(logits, step_.shown));
    if (capacity_.speculates) graph_.output("drafts", drafts(normed(x, "output_norm"), likeliest));
    weights_.refuse_unused(std::ssize(config_.layers));
    return graph_;
  }

 private:
  static Value last(const Value& x, Dim count) { return narrow(x, 1, extent(x, 1) - count, count); }

  Value normed(const Value& x, const std::string& name) {
    const Value gain = weights_.get(name + ".weight", {nn::fixed_extent(x, -1, "the width")});
    return nn::scaled_rms_norm(x, config_.centers_gains ? gain + 1 : gain, config_.epsilon);
  }
  nn::Layer norm_named(const std::string& name) {
    return [this, name](const Value& x) { return normed(x, name); };
  }

  Value logits_of(const Value& x, const std::string& head) {
    const std::string shared_head = weights_.has("output.weight") ? "output" : "token_embd";
    const std::string name = weights_.has(head + ".weight") ? head : shared_head;
    return graph_.block("output", "vocabulary",
                        [&] { return weights_.project(x, name, weights_.rows_of("token_embd.weight")); });
  }

  Value penalized(const Value& logits) {
    const Value seen = graph_.input("seen", {step_.batch, step_.wanted, span_}, DType::i64);
    return penalize_repeats(logits, seen, config_.repetition.penalty);
  }

  Value layer(const Value& x, std::size_t number, const LayerConfig& kind) {
    const std::string label = fmt::format("blk.{}", number);
    const std::string prefix = label + ".";
    const char* mlp_norm = weights_.has(prefix + "post_attention_norm.weight") ? "post_attention_norm" : "ffn_norm";
    const auto mixer = [&](const Value& normed) {
      return kind.is_recurrent ? delta_net(normed, prefix) : self_attention(normed, prefix, kind.window);
    };
    const nn::DecoderLayer parts{.mixer_norm = norm_named(prefix + "attn_norm"),
                                 .mixer = mixer,
                                 .mlp_norm = norm_named(prefix + mlp_norm),
                                 .mlp = [&](const Value& normed) { return feed_forward(normed, prefix); }};
    return graph_.block(label, "decoder_layer", [&] { return nn::decoder_layer(x, parts); });
  }

  Value feed_forward(const Value& x, const std::string& prefix) {
    const Int hidden = weights_.rows_of(prefix + "ffn_up.weight");
    const Weights::Layer up{prefix + "ffn_up", hidden};
    const Weights::Layer gate{prefix + "ffn_gate", hidden};
    const auto up_and_gate = numerics_.merges_gate_and_up ? weights_.project(x, {up, gate})
                                                          : std::vector{weights_.project(x, up.name, hidden),
                                                                        weights_.project(x, gate.name, hidden)};
    return weights_.project(nn::silu_gated(up_and_gate[1], up_and_gate[0]), prefix + "ffn_down", config_.width);
  }

  /// Its rows are [sequences, heads, context].
  Value cache_named(const std::string& name) {
    return graph_.state(name, {Dim(capacity_.sequences) * config_.kv_heads * capacity_.context, config_.head_width},
                        numerics_.cache_type);
  }

  /// Writes `fresh` [batch, length, heads, width] to a cache, and gives all of it as [batch, heads, span, width].
  Value cached(const std::string& name, const Value& fresh) {
    const Value cache = cache_named(name);
    const Value heads = unsqueeze(unsqueeze(written_slots_, -1), -1) * static_cast<double>(config_.kv_heads) +
                        graph_.arange(config_.kv_heads);
    const Value written = scatter(cache, heads * static_cast<double>(capacity_.context) + unsqueeze(positions_, -1),
                                  cast(fresh, cache.dtype()));
    graph_.update(cache, written);
    const Value by_sequence =
        reshape(written, {capacity_.sequences, config_.kv_heads, capacity_.context, config_.head_width});
    return narrow(narrow(by_sequence, 0, step_.first, step_.batch), 2, 0, span_);
  }

  /// `q` and the result are [batch, length, heads, width].
  Value attend(const Value& q, const Value& keys, const Value& values, Int window) {
    // In decoding, the heads that share their keys become the queries of one head, so that the keys are read once.
    const Int group = step_.length.size() ? config_.heads / config_.kv_heads : 1;
    const Dim heads = config_.heads / group;
    const Value grouped =
        transpose(reshape(q, {step_.batch, step_.length, heads, group, config_.head_width}), {0, 2, 1, 3, 4});
    const Value queries = reshape(grouped, {step_.batch, heads, step_.length * group, config_.head_width});
    const Value at = unsqueeze(unsqueeze(repeat(positions_, group, 1), 1), -1);
    Value is_seen = less_equal(graph_.arange(span_), at);
    if (window > 0 && window < capacity_.context)
      is_seen = is_seen & greater(graph_.arange(span_), at - static_cast<double>(window));
    const Value mixed = nn::attention(cast(queries, keys.dtype()), keys, values, {.mask = is_seen});
    return reshape(transpose(reshape(cast(mixed, q.dtype()), grouped.shape()), {0, 2, 1, 3, 4}), q.shape());
  }

  Value self_attention(const Value& x, const std::string& prefix, Int window) {
    const Int width = config_.head_width;
    if (config_.heads % config_.kv_heads != 0)
      fail("its {} heads are not a multiple of its {} key heads", config_.heads, config_.kv_heads);
    const auto projected =
        weights_.project(x, {{prefix + "attn_q", config_.heads * width * (config_.gates_attention ? 2 : 1)},
                             {prefix + "attn_k", config_.kv_heads * width},
                             {prefix + "attn_v", config_.kv_heads * width}});
    const auto attend_to_caches = [&](const nn::Qkv& heads) {
      const Value keys = cached(prefix + "keys", heads.k);
      return attend(heads.q, keys, cached(prefix + "values", heads.v), window);
    };
    const nn::SelfAttention attention{
        .heads = config_.heads,
        .kv_heads = config_.kv_heads,
        .is_gated = config_.gates_attention,
        .query_norm = config_.normalizes_heads ? norm_named(prefix + "attn_q_norm") : nullptr,
        .key_norm = config_.normalizes_heads ? norm_named(prefix + "attn_k_norm") : nullptr,
        .positions = positions_,
        .rope = config_.rope,
        .attend = attend_to_caches};
    const Value mixed = nn::self_attention({projected[0], projected[1], projected[2]}, attention);
    return weights_.project(mixed, prefix + "attn_output", config_.width);
  }

  /// A state that each token overwrites. Its second bank holds what it was before a draft, which may be rejected.
  struct Memory {
    Value state;
    Value before;  ///< For each row.
  };

  Memory memory_named(const std::string& name, std::vector<Dim> shape) {
    Value is_fresh = equal(starts_, 0);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) is_fresh = unsqueeze(is_fresh, -1);
    shape.insert(shape.begin(), capacity_.sequences * (capacity_.speculates ? 2 : 1));
    const Value state = graph_.state(name, shape);
    return {state, where(is_fresh, 0, gather(state, *banks_ * static_cast<double>(capacity_.sequences) + slots_))};
  }

  bool checks_draft() const { return step_.length == 2; }

  void remember(const Memory& memory, const Value& after, const std::optional<Value>& before_draft) {
    const Value written = scatter(memory.state, written_slots_, after);
    graph_.update(memory.state, before_draft
                                    ? scatter(written, slots_ + static_cast<double>(capacity_.sequences), *before_draft)
                                    : written);
  }

  Value causal_convolution(const Value& x, const std::string& prefix) {
    const Int channels = nn::fixed_extent(x, -1, "the width");
    const Int history = config_.delta_net.kernel - 1;
    const Memory memory = memory_named(prefix + "recent", {history, channels});
    const Value all = concat({memory.before, x}, 1);
    remember(memory, last(all, history), checks_draft() ? std::optional(narrow(all, 1, 1, history)) : std::nullopt);
    const Value kernel = transpose(weights_.get(prefix + "ssm_conv1d.weight", {channels, history + 1}), {1, 0});
    const auto tap = [&](Int i) { return narrow(all, 1, i, step_.length) * narrow(kernel, 0, i, 1); };
    Value total = tap(0);
    for (Int i = 1; i <= history; ++i) total = total + tap(i);
    return silu(total);
  }

  /// The operands of `gated_delta_net` and its result have their length as their second axis here.
  Value apply_delta_rule(const std::array<Value, 5>& operands, const Memory& memory) {
    const auto run = [&](const Value& state, Dim start, Dim count, Dim padded) {
      std::vector<Value> parts;
      for (const Value& operand : operands) {
        const Value part = pad(narrow(operand, 1, start, count), 1, 0, padded - count);
        parts.push_back(transpose(part, operand.shape().size() == 4 ? Axes{0, 2, 1, 3} : Axes{0, 2, 1}));
      }
      const auto [output, next] = nn::gated_delta_net(parts[0], parts[1], parts[2], parts[3], parts[4], state);
      return nn::DeltaNetResult{narrow(transpose(output, {0, 2, 1, 3}), 1, 0, count), next};
    };
    if (!checks_draft()) {
      // Zeros change nothing, and a fixed length unrolls the scan over chunks, which keeps the caches in place.
      const auto [output, state] = run(memory.before, 0, step_.length, step_.length == 1 ? 1 : capacity_.chunk);
      remember(memory, state, std::nullopt);
      return output;
    }
    const nn::DeltaNetResult certain = run(memory.before, 0, 1, 1);
    const nn::DeltaNetResult draft = run(certain.state, 1, 1, 1);
    remember(memory, draft.state, certain.state);
    return concat({certain.output, draft.output}, 1);
  }

  /// Newer files hold two layers as one.
  std::vector<Value> project_pair(const Value& x, const std::string& both, const Weights::Layer& first,
                                  const Weights::Layer& second) {
    if (!weights_.has(both + ".weight")) return weights_.project(x, {first, second});
    const Value all = weights_.project(x, both, first.outputs + second.outputs);
    return {narrow(all, -1, 0, first.outputs), narrow(all, -1, first.outputs, second.outputs)};
  }

  Value delta_net(const Value& x, const std::string& prefix) {
    const DeltaNetConfig& net = config_.delta_net;
    if (net.value_heads % net.key_heads != 0)
      fail("its {} value heads are not a multiple of its {} key heads", net.value_heads, net.key_heads);
    const Int keys = net.key_heads * net.key_width;
    const Int values = net.value_heads * net.value_width;
    const auto wide = project_pair(x, prefix + "attn_qkv_gate", {prefix + "attn_qkv", 2 * keys + values},
                                   {prefix + "attn_gate", values});
    const auto per_head = project_pair(x, prefix + "ssm_beta_alpha", {prefix + "ssm_beta", net.value_heads},
                                       {prefix + "ssm_alpha", net.value_heads});
    const Value mixed = causal_convolution(wide[0], prefix);

    const auto unit_heads = [&](Int start) {
      const Value heads = nn::as_heads(narrow(mixed, -1, start, keys), net.key_heads);
      const Value units = heads * (1 / sqrt(sum(heads * heads, {-1}, true) + 1e-6));
      const Int copies = net.value_heads / net.key_heads;
      return net.tiles_heads ? tile(units, {1, 1, copies, 1}) : repeat(units, copies, 2);
    };
    const Value rates = weights_.get(prefix + "ssm_a", {net.value_heads});
    const Value time = per_head[1] + weights_.get(prefix + "ssm_dt.bias", {net.value_heads});
    const Value decay = (net.has_log_rates ? -exp(rates) : rates) * softplus(time);
    const Value output = apply_delta_rule(
        {unit_heads(0), unit_heads(keys), nn::as_heads(narrow(mixed, -1, 2 * keys, values), net.value_heads), decay,
         sigmoid(per_head[0])},
        memory_named(prefix + "memory", {net.value_heads, net.key_width, net.value_width}));
    const Value gain = weights_.get(prefix + "ssm_norm.weight", {net.value_width});
    const Value gated =
        nn::scaled_rms_norm(output, gain, config_.epsilon) * silu(nn::as_heads(wide[1], net.value_heads));
    return weights_.project(nn::as_channels(gated), prefix + "ssm_out", config_.width);
  }

  /// The prediction head is one more layer, which sees each position's result together with the token after it.
  Value drafts(const Value& hidden, const Value& likeliest) {
    const Value given = graph_.input("following", {step_.batch, step_.length}, DType::i64);
    const std::string prefix = fmt::format("blk.{}.", config_.layers.size());
    // Steps of one token are those that do not speculate.
    if (step_.length == 1) {
      for (const char* name : {"keys", "values"}) cache_named(prefix + name);
      return likeliest;
    }
    const std::string own = prefix + "nextn.";
    const Value following = where(less(given, 0), pad(likeliest, 1, step_.length - step_.wanted, 0), given);
    const Value embedded =
        weights_.look_up(weights_.has(own + "embed_tokens.weight") ? own + "embed_tokens.weight" : "token_embd.weight",
                         following, config_.width);
    const Value both = concat({normed(embedded, own + "enorm"), normed(hidden, own + "hnorm")}, -1);
    const Value x =
        last(layer(weights_.project(both, own + "eh_proj", config_.width), config_.layers.size(), {}), step_.wanted);
    return likeliest_tokens(
        logits_of(normed(x, weights_.has(own + "shared_head_norm.weight") ? own + "shared_head_norm" : "output_norm"),
                  own + "shared_head_head"));
  }

  const Config& config_;
  const Capacity& capacity_;
  const Numerics& numerics_;
  const Step step_;
  const Dim span_ = "span";
  Graph graph_;
  Weights weights_;
  const Value tokens_;
  const Value starts_;
  const Value positions_;
  const Value slots_;
  const Value written_slots_;  ///< [copies, batch]
  std::optional<Value> banks_;
};

}  // namespace

Graph build_decoder(const Checkpoint& checkpoint, const Capacity& capacity, const Numerics& numerics) {
  const auto build = [&](const Step& step) { return DecoderBuilder(checkpoint, capacity, numerics, step).build(); };
  const bool has_one_cache = capacity.sequences == 1;
  const Dim first = has_one_cache ? Dim(0) : "first";
  Graph graph =
      build({has_one_cache ? Dim(1) : "batch", "length", first, has_one_cache ? Dim(1) : "copies", "wanted", "shown"});
  graph.add_special_case(build({1, 1, first}));
  if (!has_one_cache) graph.add_special_case(build({capacity.sequences, 1, 0}));
  if (capacity.speculates) graph.add_special_case(build({1, 2, first}));
  return graph;
}

}  // namespace ferrule::llm
