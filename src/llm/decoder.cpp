// The frame of a decoder: its inputs, embeddings, residual stream and outputs.
#include <cmath>

#include "llm/layers.hpp"
#include "llm/sampler.hpp"

namespace ferrule::llm {

Decoder::Decoder(const Checkpoint& checkpoint, const Capacity& capacity, const Numerics& numerics,
                 const StepSizes<Dim>& sizes)
    : config_(checkpoint.config),
      capacity_(capacity),
      numerics_(numerics),
      sizes_(sizes),
      layers_(layers_of(config_, capacity)),
      graph_(config_.architecture),
      weights_(checkpoint, graph_, numerics),
      tokens_(graph_.input("tokens", {sizes.rows + sizes.others, Int{token_fields}}, DType::i64)),
      segments_(graph_.input("segments", {sizes.segments, Int{segment_fields}}, DType::i64)) {
  graph_.size_input("sizes", sizes.all());
  for (const std::string kind : {"pages", "window_pages"}) {
    row_pages_.push_back(graph_.input("row_" + kind, {sizes.rows, "row_" + kind}, DType::i64));
    segment_pages_.push_back(graph_.input("segment_" + kind, {sizes.segments, "segment_" + kind}, DType::i64));
    if (capacity.window == 0) break;
  }
  for (const CacheTensor& tensor : cache_tensors(config_, capacity, numerics.cache_type)) {
    std::vector<Dim> shape{capacity.slots[tensor.pool] * tensor.rows};
    shape.insert(shape.end(), tensor.row.begin(), tensor.row.end());
    const Value state = graph_.state(tensor.name, shape, tensor.dtype);
    caches_.emplace(tensor.name, Cache{tensor, state, state});
  }
}

Graph Decoder::build() {
  const Value copies = graph_.input("copies", {"copies", std::ssize(page_pools), 2}, DType::i64);
  const Value wanted = graph_.input("wanted", {sizes_.wanted}, DType::i64);
  const Int vocabulary = weights_.outputs_of("token_embd");
  const SamplerInputs sampling = sampler_inputs(graph_, sizes_, vocabulary);
  const auto give = [&](const Choices& choices, const Value& logits, const Value& guesses) {
    graph_.output("chosen", choices.tokens);
    graph_.output("logprobs", choices.logprobs);
    graph_.output("logits", narrow(logits, 0, 0, sizes_.shown));
    graph_.output("drafts", guesses);
    for (const auto& [name, cache] : caches_) graph_.update(cache.state, cache.latest);
    return graph_;
  };
  if (sizes_.rows + sizes_.others == 0) {
    copy_pages(copies);
    return give({wanted, cast(wanted, DType::f32)}, broadcast_to(graph_.scalar(0), {0, vocabulary}), wanted);
  }

  // A step of one row is that of a sequence that does not speculate, so it leaves a gap in the head's cache.
  const bool runs_head = capacity_.speculates && sizes_.drafted != 0;
  const Narrowing only_wanted = [&](const Value& x) { return sizes_.wanted == sizes_.rows ? x : gather(x, wanted); };
  const Value hidden = hidden_states(runs_head ? std::identity() : only_wanted);
  const Value logits = logits_of(normed(runs_head ? only_wanted(hidden) : hidden, "output_norm"), "output");
  const Choices choices = choose_tokens(logits, sampling, numerics_.search_bits);
  const Value guesses =
      runs_head ? drafts(normed(hidden, "output_norm"), wanted, choices.tokens) : narrow(wanted, 0, 0, sizes_.drafted);
  if (config_.has_prediction_head && !runs_head) weights_.skip(fmt::format("blk.{}.", config_.layers.size()));
  weights_.refuse_unused();
  return give(choices, logits, guesses);
}

// A fixed length unrolls the delta rule's scan over chunks, which keeps the caches in place.
Dim Decoder::segment_length() const {
  return capacity_.slots[state_pool] > 0 ? Dim(page_size) : (sizes_.segment_units + 1) * segment_unit;
}

Value Decoder::in_segments(const Value& x) {
  const Value last = narrow(segments_, 1, Int{segment_tokens}, 1) - 1;
  return gather(x, narrow(segments_, 1, Int{segment_first_token}, 1) + minimum(graph_.arange(segment_length()), last));
}

Value Decoder::in_token_order(const Value& rows, const std::function<Value()>& segments) const {
  if (!has_segments()) return rows;
  std::vector<Dim> flat = rows.shape();
  flat.front() = sizes_.segments * segment_length();
  const Value places = narrow(column(tokens_, token_place), 0, sizes_.rows, sizes_.others);
  return concat({rows, gather(reshape(segments(), flat), places)}, 0);
}

Value Decoder::normed(const Value& x, const std::string& name, std::optional<double> epsilon) {
  const Int width = nn::fixed_extent(x, -1, "the width");
  const Value stored = weights_.get(name + ".weight", {width});
  const Value gain = config_.centers_gains ? stored + 1 : stored;
  if (config_.uses_layer_norm) return layer_norm(x, config_.epsilon) * gain + weights_.get(name + ".bias", {width});
  const Value result = rms_norm(x, epsilon.value_or(config_.epsilon)) * gain;
  weights_.note_bound(result, max(abs(gain)) * std::sqrt(width));
  return result;
}

namespace {

Value scaled(const Value& x, double factor) { return factor == 1 ? x : x * factor; }

}  // namespace

Value Decoder::hidden_states(const Narrowing& at_end) {
  const Value ids = column(tokens_, token_id);
  Value x = scaled(weights_.look_up("token_embd", ids, config_.width), config_.embedding_scale);
  if (config_.learns_positions)
    x = x + weights_.look_up("position_embd", column(tokens_, token_position), config_.width);
  const auto embeddings = config_.layer_embedding_width > 0 ? std::optional(layer_embeddings(ids, x)) : std::nullopt;
  for (Int i = 0; i < std::ssize(config_.layers); ++i) {
    x = layer(x, i, i + 1 == std::ssize(config_.layers) ? at_end : std::identity(),
              embeddings ? std::optional(squeeze(narrow(*embeddings, 1, i, 1), 1)) : std::nullopt);
  }
  return x;
}

/// [tokens, layers, their width]
Value Decoder::layer_embeddings(const Value& ids, const Value& embedded) {
  const Int layers = std::ssize(config_.layers);
  const Int all = layers * config_.layer_embedding_width;
  const Value projected = weights_.project(embedded, "per_layer_model_proj", all) * (1 / std::sqrt(config_.width));
  const Value own = weights_.look_up("per_layer_token_embd", ids, all) * std::sqrt(config_.layer_embedding_width);
  return (normed(split_last(projected, layers), "per_layer_proj_norm") + split_last(own, layers)) * std::sqrt(0.5);
}

Value Decoder::layer(Value x, std::size_t number, const Narrowing& after_mixing,
                     const std::optional<Value>& own_embedding) {
  const LayerConfig& kind = layers_[number];
  const std::string label = fmt::format("blk.{}", number);
  const std::string prefix = label + ".";
  const auto add_branch = [&](const char* norm_before, const char* norm_after,
                              const std::function<Value(const Value&)>& branch) {
    const Value result = branch(config_.norms == Norms::after ? x : normed(x, prefix + norm_before));
    x = x +
        scaled(config_.norms == Norms::before ? result : normed(result, prefix + norm_after), config_.residual_scale);
  };
  return graph_.block(label, "decoder_layer", [&] {
    add_branch("attn_norm", "post_attention_norm", [&](const Value& input) {
      if (kind.mixer == Mixer::delta_net) return delta_net(input, prefix);
      if (kind.mixer == Mixer::convolution) return short_convolution(input, prefix);
      return config_.attention.latent ? latent_attention(input, prefix, kind) : self_attention(input, prefix, kind);
    });
    x = after_mixing(x);
    add_branch("ffn_norm", "post_ffw_norm", [&](const Value& input) { return feed_forward(input, x, prefix); });
    if (own_embedding) {
      const Value gate = activated(weights_.project(x, prefix + "inp_gate", config_.layer_embedding_width));
      x = x + normed(weights_.project(gate * after_mixing(*own_embedding), prefix + "proj", config_.width),
                     prefix + "post_norm");
    }
    const std::string scale = prefix + "layer_output_scale.weight";
    return config_.attention.normalizes_values && weights_.has(scale) ? x * weights_.get(scale, {}) : x;
  });
}

Value Decoder::logits_of(const Value& x, const std::string& head) {
  const std::string shared_head = weights_.has_layer("output") ? "output" : "token_embd";
  return graph_.block("output", "vocabulary", [&] {
    const Value raw =
        weights_.project(x, weights_.has_layer(head) ? head : shared_head, weights_.outputs_of("token_embd"));
    const Value logits = scaled(raw, 1 / config_.logit_divisor);
    return config_.logit_cap > 0 ? tanh(logits * (1 / config_.logit_cap)) * config_.logit_cap : logits;
  });
}

/// The prediction head is one more layer, which sees each position's result together with the token after it.
Value Decoder::drafts(const Value& hidden, const Value& wanted, const Value& chosen) {
  const std::string own = fmt::format("blk.{}.nextn.", config_.layers.size());
  const Value given = column(tokens_, token_following);
  const Value following = where(less(given, 0), gather(pad(chosen, 0, 0, 1), maximum(-1 - given, 0)), given);
  const Value embedded = weights_.look_up(
      weights_.has_layer(own + "embed_tokens") ? own + "embed_tokens" : "token_embd", following, config_.width);
  const Value both = concat({normed(embedded, own + "enorm"), normed(hidden, own + "hnorm")}, -1);
  const Narrowing only_drafted = [&](const Value& all) { return gather(all, narrow(wanted, 0, 0, sizes_.drafted)); };
  const Value x =
      layer(weights_.project(both, own + "eh_proj", config_.width), config_.layers.size(), only_drafted, std::nullopt);
  const Value logits =
      logits_of(normed(x, weights_.has_layer(own + "shared_head_norm") ? own + "shared_head_norm" : "output_norm"),
                own + "shared_head_head");
  return likeliest_tokens(logits);
}

void Decoder::copy_pages(const Value& copies) {
  for (auto& [name, cache] : caches_) {
    if (cache.tensor.pool == state_pool) continue;
    const Value pages = squeeze(narrow(copies, 1, Int{cache.tensor.pool}, 1), 1);
    const auto rows = [&](int end) {
      return narrow(pages, 1, end, 1) * static_cast<double>(cache.tensor.rows) + graph_.arange(cache.tensor.rows);
    };
    cache.latest = scatter(cache.state, rows(1), gather(cache.state, rows(0)));
  }
}

Graph build_decoder(const Checkpoint& checkpoint, const Capacity& capacity, const Numerics& numerics) {
  const auto build = [&](const StepSizes<Dim>& sizes) {
    return Decoder(checkpoint, capacity, numerics, sizes).build();
  };
  const auto only_rows = [&](Int rows, Int drafted) {
    return build({rows, 0, 0, 0, rows, rows == 0 ? Dim(0) : "shown", drafted, "steers", "cuts_top_k", "cuts_top_p"});
  };
  Graph graph = build({"rows", "others", "segments", "segment_units", "wanted", "shown", "drafted", "steers",
                       "cuts_top_k", "cuts_top_p"});
  graph.add_special_case(only_rows(0, 0));
  graph.add_special_case(only_rows(1, 0));
  if (capacity.speculates) graph.add_special_case(only_rows(2, 2));
  return graph;
}

}  // namespace ferrule::llm
