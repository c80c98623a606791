// A decoder's attention, over keys and values that lie in pages.
#include <cmath>

#include "llm/layers.hpp"

namespace ferrule::llm {
namespace {

constexpr Int most_folded_heads = 8;

Value constant_of(Graph& graph, const std::vector<double>& numbers) {
  const Tensor tensor(DType::f32, {std::ssize(numbers)});
  std::ranges::transform(numbers, tensor.values<float>().begin(), [](double x) { return static_cast<float>(x); });
  return graph.constant(tensor);
}

/// Each head of `x` [tokens, heads, depth] times its own matrix of `weights` [heads, depth, n].
Value times_each_head(const Value& x, const Value& weights) {
  return transpose(matmul(transpose(x, {1, 0, 2}), weights), {1, 0, 2});
}

}  // namespace

Value Decoder::rotated(const Value& heads, const LayerConfig& layer) {
  if (!layer.rope) return heads;
  const Rope& rope = *layer.rope;
  const auto of_each_token = [&](TokenField field) { return unsqueeze(narrow(tokens_, 1, Int{field}, 1), -1); };
  Value frequencies = constant_of(graph_, rope.frequencies);
  if (!rope.long_frequencies.empty() && capacity_.context > rope.short_context)
    frequencies =
        where(equal(of_each_token(token_is_long), 0), frequencies, constant_of(graph_, rope.long_frequencies));
  const Value angles = cast(of_each_token(token_position), DType::f32) * frequencies;
  return rotate_pairs(heads, cos(angles) * rope.magnitude, sin(angles) * rope.magnitude, rope.is_interleaved);
}

/// `fresh` is [tokens, heads, width].
void Decoder::write_pages(const std::string& name, const Value& fresh) {
  const CacheTensor& tensor = caches_.at(name).tensor;
  const Value slots = narrow(tokens_, 1, Int{tensor.pool == window_pool ? token_window_slot : token_slot}, 1);
  const Value rows = slots / page_size * static_cast<double>(tensor.rows) + fmod(slots, page_size) +
                     graph_.arange(tensor.rows / page_size) * page_size;
  const auto write = [&](Cache& cache, const Value& values) {
    cache.latest = scatter(cache.state, rows, cast(values, cache.tensor.dtype));
  };
  if (tensor.dtype != DType::i8) return write(caches_.at(name), fresh);

  constexpr double largest_code = 127;
  Cache& of_scales = caches_.at(name + ".scales");
  const Value slabs = split_last(fresh, of_scales.tensor.row.front());
  const Value scales = max(abs(slabs), {-1}, true) * (1 / largest_code);
  write(of_scales, squeeze(scales, -1));
  write(caches_.at(name), reshape(round(slabs / maximum(scales, 1e-30)), fresh.shape()));
}

/// From `pages` [sequences, count] to [sequences, heads, count * page_size, width].
Value Decoder::read_pages(const std::string& name, const Value& pages) {
  const auto read = [&](const Cache& cache) {
    const Int heads = cache.tensor.rows / page_size;
    const Int width = cache.tensor.row.front();
    // Where this is a copy, each head's keys then lie at equal distances.
    const Value listed =
        gather(transpose(reshape(cache.latest, {-1, heads, page_size, width}), {1, 0, 2, 3}), pages, 1);
    return reshape(transpose(listed, {1, 0, 2, 3, 4}), {extent(pages, 0), heads, extent(pages, 1) * page_size, width});
  };
  const Cache& cache = caches_.at(name);
  if (cache.tensor.dtype != DType::i8) return read(cache);
  const Cache& scales = caches_.at(name + ".scales");
  return cast(read(cache), DType::f32) *
         repeat(cast(read(scales), DType::f32), cache.tensor.row.front() / scales.tensor.row.front(), -1);
}

/// `positions` broadcast to [sequences, heads, queries, 1], and `heads` is the shape that puts each head in its place.
Value Decoder::mask_for(const Value& positions, Dim span, const LayerConfig& layer, const std::string& prefix,
                        const std::vector<Dim>& heads) {
  const bool has_sinks = config_.attention.has_sinks;
  const Value keys = has_sinks ? graph_.arange(span) - page_size : graph_.arange(span);
  Value is_seen = less_equal(keys, positions);
  if (pool_of(layer, capacity_) == window_pool)
    is_seen = is_seen & greater(keys, positions - static_cast<double>(layer.window));
  if (!has_sinks) return is_seen;
  const Value sinks = reshape(weights_.get(prefix + "attn_sinks.weight", {config_.attention.heads}), heads);
  return where(equal(keys, -page_size), sinks, where(is_seen & greater_equal(keys, 0), 0, -INFINITY));
}

/// `wide_q` is [tokens, heads, width], and has been scaled. So is the result.
Value Decoder::attend(const Value& wide_q, const std::string& prefix, const LayerConfig& layer) {
  const std::string owner = layer.shares_with ? fmt::format("blk.{}.", *layer.shares_with) : prefix;
  const DType cached = caches_.at(owner + "keys").tensor.dtype;
  const Value q = cached == DType::i8 ? wide_q : cast(wide_q, cached);
  const Pool pool = pool_of(layer, capacity_);
  const Int heads = config_.attention.heads;
  const Int width = nn::fixed_extent(q, 2, "the width");
  const Value positions = column(tokens_, pool == window_pool ? token_window_position : token_position);
  const auto over_pages = [&](const Value& queries, const Value& pages, const Value& at,
                              const std::vector<Dim>& head_shape) {
    const Value keys = read_pages(owner + "keys", pages);
    const Value values = config_.attention.latent ? keys : read_pages(owner + "values", pages);
    const AttentionOptions options{.mask = mask_for(at, extent(keys, 2), layer, prefix, head_shape),
                                   .scale = 1,
                                   .soft_cap = config_.attention.soft_cap};
    return cast(nn::attention(queries, keys, values, options), DType::f32);
  };

  // For a row, heads that share their keys become the queries of one head, so that the keys are read once.
  const Int group = heads / (caches_.at(owner + "keys").tensor.rows / page_size);
  Int folded = std::min(group, most_folded_heads);
  while (folded > 1 && (group % folded != 0 || !numerics_.folds_heads(folded, width))) --folded;
  const Value rows = over_pages(reshape(of_rows(q), {sizes_.rows, heads / folded, folded, width}), row_pages_[pool],
                                reshape(of_rows(positions), {sizes_.rows, 1, 1, 1}), {heads / folded, folded, 1});
  return in_token_order(reshape(rows, {sizes_.rows, heads, width}), [&] {
    // Counted from the segment's first, so that the kernel sees a causal mask, and skips the keys that it hides.
    const Value firsts = gather(positions, narrow(segments_, 1, Int{segment_first_token}, 1));
    const Value at = reshape(firsts, {sizes_.segments, 1, 1, 1}) + unsqueeze(graph_.arange(segment_length()), -1);
    return transpose(over_pages(transpose(in_segments(q), {0, 2, 1, 3}), segment_pages_[pool], at, {heads, 1, 1}),
                     {0, 2, 1, 3});
  });
}

Value Decoder::self_attention(const Value& x, const std::string& prefix, const LayerConfig& layer) {
  const AttentionConfig& attention = config_.attention;
  const Int width = layer.head_width;
  const Int queries = attention.heads * width * (attention.is_gated ? 2 : 1);
  const Int keys = layer.kv_heads * width;
  std::vector<Weights::Layer> parts{{prefix + "attn_q", queries}, {prefix + "attn_k", keys}, {prefix + "attn_v", keys}};
  parts.resize(layer.shares_with ? 1 : layer.lacks_values ? 2 : 3);
  const std::vector<Value> projected =
      weights_.has_layer(prefix + "attn_qkv") && parts.size() == 3
          ? cut_into(weights_.project(x, prefix + "attn_qkv", queries + 2 * keys), {queries, keys, keys})
          : weights_.project(x, parts);
  const auto clipped = [&](const Value& y) {
    return attention.clip > 0 ? minimum(maximum(y, -attention.clip), attention.clip) : y;
  };
  const auto as_heads = [&](const Value& all, Int heads, const char* norm) {
    const Value each = narrow(
        split_last(clipped(attention.norms == HeadNorms::all ? normed(all, prefix + norm) : all), heads), -1, 0, width);
    return rotated(attention.norms == HeadNorms::each ? normed(each, prefix + norm) : each, layer);
  };

  if (layer.shares_with) {
    for (const char* unused : {"attn_k.", "attn_v.", "attn_k_norm."}) weights_.skip(prefix + unused);
  } else {
    write_pages(prefix + "keys", as_heads(projected[1], layer.kv_heads, "attn_k_norm"));
    const Value values = split_last(clipped(projected.back()), layer.kv_heads);
    write_pages(prefix + "values", attention.normalizes_values ? rms_norm(values, config_.epsilon) : values);
  }
  Value q = as_heads(projected[0], attention.heads, "attn_q_norm") * attention.scale.value_or(1 / std::sqrt(width));
  if (layer.rope && layer.rope->query_growth > 0) {
    const Value periods = floor(cast(column(tokens_, token_position), DType::f32) / layer.rope->growth_period);
    q = q * unsqueeze(unsqueeze(1 + log1p(periods) * layer.rope->query_growth, -1), -1);
  }
  Value mixed = attend(q, prefix, layer);
  if (attention.is_gated) mixed = mixed * sigmoid(narrow(split_last(projected[0], attention.heads), -1, width, width));
  return weights_.project(join_heads(mixed), prefix + "attn_output", config_.width);
}

// The matrices that would make keys and values of the latent vector are applied to the queries and the results instead.
Value Decoder::latent_attention(const Value& x, const std::string& prefix, const LayerConfig& layer) {
  const auto& [latent_width, plain_width, rotated_width, value_width, epsilon] = *config_.attention.latent;
  const Int heads = config_.attention.heads;
  const Int queries = heads * (plain_width + rotated_width);
  const bool has_latent_queries = weights_.has_layer(prefix + "attn_q_a");
  const auto projected = weights_.project(
      x, {has_latent_queries ? Weights::Layer{prefix + "attn_q_a", weights_.outputs_of(prefix + "attn_q_a")}
                             : Weights::Layer{prefix + "attn_q", queries},
          {prefix + "attn_kv_a_mqa", latent_width + rotated_width}});
  const auto kv = cut_into(unsqueeze(projected[1], 1), {latent_width, rotated_width});
  write_pages(prefix + "keys", concat({normed(kv[0], prefix + "attn_kv_a_norm", epsilon), rotated(kv[1], layer)}, -1));

  // [heads, plain or value width, latent width]
  const auto matrices = [&]() -> std::pair<Value, Value> {
    if (weights_.has_layer(prefix + "attn_k_b")) {
      return {transpose(weights_.get(prefix + "attn_k_b.weight", {heads, latent_width, plain_width}), {0, 2, 1}),
              weights_.get(prefix + "attn_v_b.weight", {heads, value_width, latent_width})};
    }
    const Value both = reshape(weights_.matrix(prefix + "attn_kv_b", heads * (plain_width + value_width), latent_width),
                               {heads, -1, latent_width});
    return {narrow(both, 1, 0, plain_width), narrow(both, 1, plain_width, value_width)};
  };
  const auto [to_keys, to_values] = matrices();
  const Value all = has_latent_queries ? weights_.project(normed(projected[0], prefix + "attn_q_a_norm", epsilon),
                                                          prefix + "attn_q_b", queries)
                                       : projected[0];
  const auto q = cut_into(split_last(all, heads), {plain_width, rotated_width});
  const double scale = (layer.rope ? layer.rope->latent_sharpening : 1) / std::sqrt(plain_width + rotated_width);
  const Value mixed = attend(concat({times_each_head(q[0], to_keys), rotated(q[1], layer)}, -1) * scale, prefix, layer);
  const Value values = times_each_head(narrow(mixed, -1, 0, latent_width), transpose(to_values, {0, 2, 1}));
  return weights_.project(join_heads(values), prefix + "attn_output", config_.width);
}

}  // namespace ferrule::llm
