// The attention ops that ONNX Runtime's optimizer and model builder emit.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

/// ONNX Runtime takes only 1 for on. The default of `smooth_softmax` is -1.
bool is_on(Call& call, Text name) { return call.integer(name, 0) == 1; }

void refuse_if_on(Call& call, Text name) {
  if (is_on(call, name)) fail("the attribute '{}' is not supported", name);
}

void require_default(Call& call, Text name, Int value) {
  if (call.integer(name, value) != value) fail("the attribute '{}' is supported only as {}", name, value);
}

std::optional<double> scale_of(Call& call) {
  const double scale = call.real("scale", 0);
  return scale == 0 ? std::nullopt : std::optional(scale);
}

/// Lengths [batch], ends and starts [2 * batch], or flags [batch, keys] or [batch, queries, keys].
Value visible_keys(Call& call, Value mask, Expr batch, Expr keys) {
  Builder& b = call.b;
  if (mask->rank() == 2 || mask->rank() == 3) {
    return less(b, 0, unsqueeze(b, mask->rank() == 2 ? unsqueeze(b, mask, 1) : mask, 1));
  }
  if (mask->rank() != 1) fail("a mask {} is not supported", to_string(mask->type));
  const Value key = arange(b, keys, mask->dtype());
  const auto limit = [&](Expr first) { return along(b, slice(b, mask, 0, first, batch), 0, 4); };
  if (mask->extent(0) == 2 * batch) return both(b, less(b, key, limit(0)), less_equal(b, limit(batch), key));
  b.unify(mask->extent(0), batch, "a mask of lengths must have one for each batch row");
  return less(b, key, limit(0));
}

/// `unidirectional`, where the new keys may be more or fewer than the queries: query i sees the past and the new keys
/// up to i, but the last query sees them all.
Value earlier_keys(Builder& b, Expr queries, Expr keys, Expr past) {
  const Value query = unsqueeze(b, arange(b, queries), 1);
  return either(b, less_equal(b, arange(b, keys), add(b, query, number(b, past))),
                equal(b, query, number(b, queries - 1)));
}

/// Padded keys get a finite penalty rather than none of the weight, as ONNX Runtime has it. The first `past` keys are
/// from earlier runs.
Value padded_attention(Call& call, const Values& qkv, Expr past, Value mask, Value bias) {
  Builder& b = call.b;
  const Expr queries = qkv[0]->extent(2);
  const Expr keys = qkv[1]->extent(2);
  const double penalty = call.real("mask_filter_value", -10000);
  if (mask) {
    const Value is_visible = visible_keys(call, mask, qkv[0]->extent(0), keys);
    bias = plus(b, bias, where(b, is_visible, scalar(b, 0, qkv[0]->dtype()), penalty));
  }
  AttentionOptions options{.scale = scale_of(call), .mask = bias};
  if (is_on(call, "unidirectional")) {
    options.causal = keys == past + queries;
    if (!options.causal) options.mask = joint_mask(b, earlier_keys(b, queries, keys, past), bias);
  }
  return merge_heads(b, attention(b, qkv[0], qkv[1], qkv[2], options));
}

Item projected_attention(Call& call) {
  Builder& b = call.b;
  refuse_if_on(call, "do_rotary");
  call.ignore("rotary_embedding_dim");  // It acts only with `do_rotary`.
  require_default(call, "past_present_share_buffer", 0);
  const Value all = plus(b, matmul(b, input_of_rank(call, 0, 3), input_of_rank(call, 1, 2)), call.optional(2));
  const Ints given = call.integers("qkv_hidden_sizes", Ints{});
  if (!given.empty() && given.size() != 3) fail("qkv_hidden_sizes {} must be three sizes", given);
  const Exprs widths = given.empty() ? Exprs(3, sym::floor_div(all->extent(2), 3)) : Exprs(given.begin(), given.end());
  Values parts;
  Expr start = 0;
  for (const Expr& width : widths) {
    parts.push_back(split_heads(b, slice(b, all, 2, start, width), count_attribute(call, "num_heads")));
    start += width;
  }
  for (int i = 0; i < 2 && call.has(4); ++i)
    parts[1 + i] = concat(b, {pick(b, call.input(4), 0, Expr(i)), parts[1 + i]}, 2);
  if (call.wants(1)) call.set(1, stack(b, {parts[1], parts[2]}, 0));
  const Expr past = parts[1]->extent(2) - parts[0]->extent(2);
  return padded_attention(call, parts, past, call.optional(3), call.optional(5));
}

Item multi_head_attention(Call& call) {
  Builder& b = call.b;
  refuse_input(call, 8, "past_sequence_length");
  refuse_input(call, 9, "cache_indirection");
  const Expr heads = count_attribute(call, "num_heads");
  Values parts;
  Expr start = 0;
  for (int i = 0; i < 3; ++i) {
    // Five axes hold queries, keys and values together, or else keys and values.
    const int holder = call.input(0)->rank() == 5 ? 0 : i > 0 && call.input(1)->rank() == 5 ? 1 : i;
    Value x = call.input(holder);
    const bool is_cached = x->rank() == 4;
    if (x->rank() == 5) x = move_axis(b, pick(b, x, 3, Expr(i - holder)), 2, 1);
    if (x->rank() != 4) x = split_heads(b, x, heads);
    const Expr width = heads * x->extent(3);
    if (call.has(3) && !is_cached)
      x = add(b, x, reshape(b, slice(b, call.input(3), 0, start, width), {heads, 1, x->extent(3)}));
    start += width;
    if (i > 0 && call.has(5 + i)) x = concat(b, {call.input(5 + i), x}, 2);
    if (i > 0) call.set(i, x);
    parts.push_back(x);
  }
  const Expr past = call.has(6) ? call.input(6)->extent(2) : Expr(0);
  return padded_attention(call, parts, past, call.optional(4), call.optional(5));
}

void refuse_group_query_variants(Call& call) {
  refuse_if_on(call, "smooth_softmax");
  require_default(call, "causal", 1);
  for (const Text name : {"qk_output", "sliding_window_cache", "kv_cache_bit_width"}) require_default(call, name, 0);
  for (const Text name : {"k_quant_type", "v_quant_type"}) call.choice(name, {"NONE"});
  for (std::size_t i = 11;
       const Text name : {"head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"})
    refuse_input(call, i++, name);
  // They act only with the norms' weights.
  for (const Text name : {"qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}) call.ignore(name);
}

/// The positions [batch, queries] that `ids` stand for. A first prompt counts up from the first of them, in every row.
Value given_positions(Builder& b, Value ids, Value is_first_prompt, Expr batch, Expr queries) {
  const Value all = flattened(b, ids);
  return where(b, is_first_prompt, add(b, pick(b, all, 0, Expr(0)), arange(b, queries)),
               reshape(b, slice(b, all, 0, 0, batch * queries), {batch, queries}));
}

/// The caches are as long as the longest row needs, or longer. Each row writes after its own past.
Item group_query_attention(Call& call) {
  Builder& b = call.b;
  refuse_group_query_variants(call);
  const Expr heads = count_attribute(call, "num_heads");
  const Expr shared = count_attribute(call, "kv_num_heads");
  const Value packed = call.has(1) ? nullptr : split_heads(b, call.input(0), heads + 2 * shared);
  const auto operand = [&](std::size_t i, Expr first, Expr count) {
    return packed ? slice(b, packed, 1, first, count) : split_heads(b, call.input(i), count);
  };
  Value q = operand(0, 0, heads);
  Value k = operand(1, heads, shared);
  const Expr queries = q->extent(2);
  const Expr total = call.sizes(scalar_input(call, 6)).front();
  const Value lengths = add(b, along(b, cast(b, call.input(5), DType::i64), 0, 2), 1);
  // A first prompt has no past. It may be padded on the right, so that a row is shorter than the queries.
  const Value is_first_prompt = equal(b, number(b, total), number(b, queries));
  const Value past_lengths = where(b, is_first_prompt, 0, relu(b, sub(b, lengths, number(b, queries))));
  const Value positions = add(b, past_lengths, arange(b, queries));
  const bool is_interleaved = is_on(call, "rotary_interleaved");
  if (is_on(call, "do_rotary")) {
    const Value turns =
        call.has(9) ? given_positions(b, call.input(9), is_first_prompt, q->extent(0), queries) : positions;
    const auto angles = [&](std::size_t i) { return take(b, call.input(i), turns, 0); };
    q = rotate(b, q, angles(7), angles(8), is_interleaved);
    k = rotate(b, k, angles(7), angles(8), is_interleaved);
  }
  const auto appended = [&](std::size_t i, Value fresh) {
    const Value past = call.has(i) ? input_of_rank(call, i, 4) : slice(b, fresh, 2, 0, 0);
    const Exprs at = coordinates_of(fresh->shape());
    const Value roomy = pad_axis(b, past, 2, 0, sym::max(total - past->extent(2), 0));
    const Shape fitting = with_extent(fresh->shape(), 2, roomy->extent(2));
    const Value present = scatter_at(b, broadcast_to(b, roomy, fitting), fresh,
                                     {at[0], at[1], unsqueeze(b, unsqueeze(b, positions, 1), 3), at[3]});
    call.set(i - 2, present);
    return slice(b, present, 2, 0, total);
  };
  const Value key = arange(b, total);
  const Value query = unsqueeze(b, unsqueeze(b, positions, 1), 3);
  Value keep = both(b, less_equal(b, key, query), less(b, key, along(b, lengths, 0, 4)));
  if (const Int window = call.integer("local_window_size", -1); window >= 0) {
    keep = both(b, keep, less(b, sub(b, query, key), number(b, window)));
  }
  const Value bias = call.has(10) ? slice(b, call.input(10), -1, 0, total) : nullptr;
  const double soft_cap = std::max(call.real("softcap", 0), 0.0);
  return merge_heads(b, attention(b, q, appended(3, k), appended(4, operand(2, heads + shared, shared)),
                                  {.scale = scale_of(call), .mask = joint_mask(b, keep, bias), .soft_cap = soft_cap}));
}

Item rotary_embedding(Call& call) {
  Builder& b = call.b;
  refuse_if_on(call, "is_packed_batching");
  if (call.real("scale", 1) != 1) fail("the attribute 'scale' is not supported");
  const Int channels = call.integer("rotary_embedding_dim", 0);
  const Expr pairs = input_of_rank(call, 2, 2)->extent(1);
  // ONNX Runtime would read a wider cache as if its rows were this wide.
  if (channels > 0) b.unify(pairs, channels / 2, "the caches must be half as wide as rotary_embedding_dim");
  const Int heads = call.integer("num_heads", 0);
  const bool is_merged = call.input(0)->rank() == 3;
  Value x = input_of_rank(call, 0, is_merged ? 3 : 4);
  if (is_merged) x = split_heads(b, x, heads > 0 ? Expr(heads) : sym::floor_div(x->extent(2), 2 * pairs));
  // A single position is that of the first token.
  const Value positions =
      call.input(1)->rank() < 2 ? add(b, scalar_input(call, 1), arange(b, x->extent(2))) : call.input(1);
  const auto angles = [&](std::size_t i) { return take(b, call.input(i), positions, 0); };
  const Value y = rotate(b, x, angles(2), angles(3), is_on(call, "interleaved"));
  return is_merged ? merge_heads(b, y) : y;
}

}  // namespace

OpRows microsoft_attention_ops() {
  return {
      {"com.microsoft::Attention", projected_attention},
      {"com.microsoft::GroupQueryAttention", group_query_attention},
      {"com.microsoft::MultiHeadAttention", multi_head_attention},
      {"com.microsoft::RotaryEmbedding", rotary_embedding},
  };
}

}  // namespace ferrule::onnx
