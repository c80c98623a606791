#include <algorithm>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

/// Input `i` with its heads on axis 1.
Value heads_of(Call& call, std::size_t i, Text attribute) {
  if (call.input(i)->rank() == 3) return split_heads(call.b, call.input(i), count_attribute(call, attribute));
  const Value x = input_of_rank(call, i, 4);
  if (call.has_attribute(attribute)) call.b.unify(x->extent(1), call.integer(attribute), "the head counts must agree");
  return x;
}

Value attention_mask(Call& call, Expr queries, Expr keys, DType real) {
  Builder& b = call.b;
  Value keep = nullptr;
  Value bias = nullptr;
  if (const Value given = call.optional(3)) {
    // Keys past the end of a short mask are hidden.
    const Expr missing = keys - given->extent(checked_axis(-1, given->rank()));
    if (given->dtype() == DType::boolean) {
      keep = pad_axis(b, given, -1, 0, missing);
    } else {
      bias = pad_axis(b, cast(b, given, real), -1, 0, missing, -infinity);
    }
  }
  const Value key = arange(b, keys);
  Value query =
      add(b, along(b, arange(b, queries), 0, 2), number(b, call.has(4) ? input_of_rank(call, 4, 4)->extent(2) : 0));
  if (call.has(6)) {
    const Value lengths = along(b, call.input(6), 0, 4);
    keep = both(b, keep, less(b, key, lengths));
    if (!call.has(4)) query = add(b, query, sub(b, lengths, number(b, queries)));
  }
  const Int left = call.integer("left_window_size", -1);
  const Int right = call.integer("right_window_size", -1);
  if (call.flag("is_causal")) keep = both(b, keep, less_equal(b, key, query));
  if (left >= 0) keep = both(b, keep, less_equal(b, sub(b, query, key), number(b, left)));
  if (right >= 0) keep = both(b, keep, less_equal(b, sub(b, key, query), number(b, right)));
  return joint_mask(b, keep, bias);
}

Item convert_attention(Call& call) {
  Builder& b = call.b;
  Value q = heads_of(call, 0, "q_num_heads");
  Value k = heads_of(call, 1, "kv_num_heads");
  Value v = heads_of(call, 2, "kv_num_heads");
  if (call.has(4) || call.has(5)) {
    k = concat(b, {call.input(4), k}, 2);
    v = concat(b, {call.input(5), v}, 2);
  }
  call.set(1, k);
  call.set(2, v);
  // Softmax never computes in less than f32.
  const DType dtype = q->dtype();
  const DType real = type_attribute(call, "softmax_precision", dtype) == DType::f64 ? DType::f64 : dtype;
  q = cast(b, q, real);
  k = cast(b, k, real);
  AttentionOptions options{.mask = attention_mask(call, q->extent(2), k->extent(2), real),
                           .soft_cap = call.real("softcap", 0)};
  if (call.has_attribute("scale")) options.scale = call.real("scale");

  const Int stage = call.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage > 3) fail("the attribute 'qk_matmul_output_mode' is {}, and must be from 0 to 3", stage);
  if (call.wants(3)) {
    Value shown = attention_logits(b, q, k,
                                   {.scale = options.scale,
                                    .mask = stage >= 2 ? options.mask : nullptr,
                                    .soft_cap = stage >= 1 ? options.soft_cap : 0});
    if (stage == 3) shown = safe_softmax(b, shown, -1);
    call.set(3, cast(b, shown, dtype));
  }
  const Value y = cast(b, attention(b, q, k, cast(b, v, real), options), dtype);
  return call.input(0)->rank() == 3 ? merge_heads(b, y) : y;
}

Item rotary_embedding(Call& call) {
  Builder& b = call.b;
  const Value x = heads_of(call, 0, "num_heads");
  const Int channels = call.integer("rotary_embedding_dim", 0);
  const auto angles = [&](std::size_t i) {
    const Value table = call.has(3) ? take(b, call.input(i), call.input(3), 0) : call.input(i);
    return slice(b, table, -1, 0, sym::floor_div(channels > 0 ? Expr(channels) : x->extent(3), 2));
  };
  const Value y = rotate(b, x, angles(1), angles(2), call.flag("interleaved"));
  return call.input(0)->rank() == 3 ? merge_heads(b, y) : y;
}

/// Each head of x[batch, heads, ...] as often as it takes to have `heads` of them.
Value repeat_heads(Builder& b, Value x, Expr heads) {
  return reshape(b, repeat(b, x, sym::floor_div(heads, x->extent(1)), 1), with_extent(x->shape(), 1, heads));
}

/// Attention whose scores and probabilities each pass through a subgraph.
Item flexible_attention(Call& call) {
  Builder& b = call.b;
  const Value q = input_of_rank(call, 0, 4);
  const DType real = type_attribute(call, "softmax_precision", widened(b, q)->dtype());
  const auto modified = [&](Text name, Value x) {
    if (!call.has_attribute(name)) return x;
    const Items results = call.call_graph(b, call.graph(name), {x});
    if (results.size() != 1 || !results[0].value) fail("'{}' must give one tensor", name);
    return broadcast_to(b, results[0].value, x->shape());
  };
  AttentionOptions options;
  if (call.has_attribute("scale")) options.scale = call.real("scale");
  const Value scores = attention_logits(b, cast(b, q, real), cast(b, input_of_rank(call, 1, 4), real), options);
  const Value weights = modified("prob_mod", softmax(b, modified("score_mod", scores), -1));
  const Value v = repeat_heads(b, cast(b, input_of_rank(call, 2, 4), real), q->extent(1));
  return cast(b, matmul(b, weights, v), q->dtype());
}

/// The recurrent form: the state [batch, heads, key width, value width] decays, and takes one outer product a step.
Item linear_attention(Call& call) {
  Builder& outer = call.b;
  const Text rule = call.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  if (rule.starts_with("gated") != call.has(4) || rule.ends_with("delta") != call.has(5)) {
    fail("the inputs 'decay' and 'beta' do not fit the rule '{}'", rule);
  }
  call.ignore("chunk_size");  // A hint for tuning.
  const Int query_heads = count_attribute(call, "q_num_heads");
  const Int key_heads = count_attribute(call, "kv_num_heads");
  const Int heads = std::max(call.integer("v_num_heads", 0), key_heads);
  const auto operand = [&](std::size_t i, Expr count) {
    return split_heads(outer, widened(outer, call.input(i)), count);
  };
  const Value q = repeat_heads(outer, operand(0, query_heads), std::max(heads, query_heads));
  const Value k = repeat_heads(outer, operand(1, key_heads), heads);
  const Value v = operand(2, heads);
  const Value decay = call.has(4) ? exp(outer, operand(4, heads)) : nullptr;
  const Value rate = call.has(5) ? operand(5, input_of_rank(call, 5, 3)->extent(2)) : nullptr;
  const Shape shape{q->extent(0), heads, k->extent(3), v->extent(3)};
  const Value start = call.has(3) ? cast(outer, call.input(3), q->dtype()) : scalar(outer, 0, q->dtype());

  const auto step = [&](Builder& b, Value time, const Values& carried) -> LoopStep {
    const auto column = [&](Value x) { return unsqueeze(b, pick(b, x, 2, time), 3); };
    const auto read = [&](Value state, Value by) { return reduce(b, Scalar::add, mul(b, state, column(by)), {2}); };
    Value state = decay ? mul(b, carried[0], column(decay)) : carried[0];
    Value written = pick(b, v, 2, time);
    if (rate) written = mul(b, pick(b, rate, 2, time), sub(b, written, read(state, k)));
    state = add(b, state, mul(b, column(k), unsqueeze(b, written, 2)));
    LoopStep result{.carried = {state}, .collected = {read(repeat_heads(b, state, q->extent(1)), q)}};
    if (call.wants(2)) result.collected.push_back(state);
    return result;
  };
  const Values results = repeat(call, outer, q->extent(2), {broadcast_to(outer, start, shape)}, step);
  const DType state_type = call.input(call.has(3) ? 3 : 0)->dtype();
  call.set(1, cast(outer, results[0], state_type));
  if (call.wants(2)) call.set(2, cast(outer, move_axis(outer, results[2], 0, 1), state_type));
  const double scale = call.real("scale", 0);
  const Value y = merge_heads(outer, move_axis(outer, results[1], 0, 2));
  const Value scaled =
      scale != 0 ? mul(outer, y, scale) : div(outer, y, sqrt(outer, number(outer, shape[2], y->dtype())));
  return cast(outer, scaled, call.input(0)->dtype());
}

}  // namespace

Value joint_mask(Builder& b, Value keep, Value bias) {
  if (keep && bias) return where(b, keep, bias, -infinity);
  return keep ? keep : bias;
}

Value rotate(Builder& b, Value x, Value cosines, Value sines, bool is_interleaved) {
  const Shape angles{x->extent(0), x->extent(2), cosines->extent(checked_axis(-1, cosines->rank()))};
  const auto for_every_head = [&](Value table) { return unsqueeze(b, broadcast_to(b, table, angles), 1); };
  return rotate_pairs(b, x, for_every_head(cosines), for_every_head(sines), is_interleaved);
}

OpRows attention_ops() {
  return {
      {"Attention", convert_attention},
      {"LinearAttention", linear_attention},
      {"RotaryEmbedding", rotary_embedding},
      {"ai.onnx.preview::FlexAttention", flexible_attention},
  };
}

}  // namespace ferrule::onnx
