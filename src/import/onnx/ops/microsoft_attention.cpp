// The attention ops that ONNX Runtime's optimizer and model builder emit.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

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

/// Padded keys get a finite penalty rather than none of the weight, as ONNX Runtime has it.
Value padded_attention(Call& call, Value q, Value k, Value v, Value mask, Value bias) {
  Builder& b = call.b;
  const double penalty = call.real("mask_filter_value", -10000);
  if (mask) {
    const Value is_visible = visible_keys(call, mask, q->extent(0), k->extent(2));
    bias = plus(b, bias, where(b, is_visible, scalar(b, 0, q->dtype()), penalty));
  }
  return merge_heads(
      b, attention(b, q, k, v, {.scale = scale_of(call), .mask = bias, .causal = call.flag("unidirectional")}));
}

void refuse_flag(Call& call, Text name) {
  if (call.flag(name)) fail("the attribute '{}' is not supported", name);
}

Item projected_attention(Call& call) {
  Builder& b = call.b;
  refuse_flag(call, "do_rotary");
  refuse_flag(call, "past_present_share_buffer");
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
  return padded_attention(call, parts[0], parts[1], parts[2], call.optional(3), call.optional(5));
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
  return padded_attention(call, parts[0], parts[1], parts[2], call.optional(4), call.optional(5));
}

/// The caches are as long as the longest row needs, or longer. Each row writes after its own past.
Item group_query_attention(Call& call) {
  Builder& b = call.b;
  refuse_flag(call, "smooth_softmax");
  refuse_flag(call, "qk_output");
  refuse_input(call, 11, "head_sink");
  for (std::size_t i = 12; i < call.input_count(); ++i) refuse_input(call, i, std::to_string(i));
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
  // A first prompt may be padded on the right, so that a row is shorter than the queries.
  const Value positions = add(b, relu(b, sub(b, lengths, number(b, queries))), arange(b, queries));
  const bool is_interleaved = call.flag("rotary_interleaved");
  if (call.flag("do_rotary")) {
    const auto angles = [&](std::size_t i) {
      return take(b, call.input(i), call.has(9) ? call.input(9) : positions, 0);
    };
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
  return merge_heads(
      b, attention(b, q, appended(3, k), appended(4, operand(2, heads + shared, shared)),
                   {.scale = scale_of(call), .mask = joint_mask(b, keep, bias), .soft_cap = call.real("softcap", 0)}));
}

Item rotary_embedding(Call& call) {
  Builder& b = call.b;
  refuse_flag(call, "is_packed_batching");
  if (call.real("scale", 1) != 1) fail("the attribute 'scale' is not supported");
  const Int channels = call.integer("rotary_embedding_dim", 0);
  const Expr pairs = channels > 0 ? Expr(channels / 2) : input_of_rank(call, 2, 2)->extent(1);
  const Int heads = call.integer("num_heads", 0);
  const bool is_merged = call.input(0)->rank() == 3;
  Value x = input_of_rank(call, 0, is_merged ? 3 : 4);
  if (is_merged) x = split_heads(b, x, heads > 0 ? Expr(heads) : sym::floor_div(x->extent(2), 2 * pairs));
  // A single position is that of the first token.
  const Value positions =
      call.input(1)->rank() < 2 ? add(b, scalar_input(call, 1), arange(b, x->extent(2))) : call.input(1);
  const auto angles = [&](std::size_t i) { return slice(b, take(b, call.input(i), positions, 0), -1, 0, pairs); };
  const Value y = rotate(b, x, angles(2), angles(3), call.flag("interleaved"));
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
