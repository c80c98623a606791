#include "codegen/vulkan/attention_parts.hpp"

#include <cmath>

#include "codegen/vulkan/functions.hpp"

namespace ferrule::vulkan {

using enum lir::Attention::Axis;

AttentionParts::AttentionParts(KernelShader& shader, const lir::Kernel& kernel, const Value& head)
    : attention(kernel.as<lir::Attention>()),
      shader_(shader),
      kernel_(kernel),
      body_(lir::vectorize(kernel, std::nullopt, 1)),
      masks_(lir::masks_of(kernel)),
      head_(head) {
  queries = Body(shader, body_).narrow_index(kernel.extents[query_axis]);
  keys = Body(shader, body_).narrow_index(kernel.extents[key_axis]);
}

Body AttentionParts::at(const Value& query, const Value& key) const {
  return Body(shader_, body_)
      .with(kernel_.coordinate(head_axis), head_)
      .with(kernel_.coordinate(query_axis), query)
      .with(kernel_.coordinate(key_axis), key);
}

int AttentionParts::width_of(const Operand& operand) const {
  return static_cast<int>(*kernel_.extents[operand.width_axis].constant());
}

Values AttentionParts::fetch(const Operand& operand, const Value& row, const Value& column, int count,
                             const Value& exists) const {
  // A row may be looked up in a table, so it must be a real one.
  const Value real_row = min(row, (operand.row_axis == query_axis ? queries : keys) - 1);
  Body start = at(real_row, real_row).with(kernel_.coordinate(operand.width_axis), 0);
  const Value is_there = both(exists, column < width_of(operand));
  const DType type = type_of(operand);
  const Values words =
      shader_.load_or_zeros(start.address(operand.access) + column * bytes_of(type), bytes_of(type, count), is_there);
  if (!operand.scales) return words;
  const Value scale = start.address(*operand.scales) + column / slab_size * bytes_of(DType::f16);
  return joined(words, shader_.load_or_zeros(scale, bytes_of(DType::f16), is_there));
}

Values AttentionParts::widen(const Operand& operand, const Values& words, int count) const {
  Values elements = unpack(words, type_of(operand), count);
  if (!operand.scales) return elements;
  const Value scale = unpack_halves(words.back()).front();
  for (Value& element : elements) element = element * scale;
  return elements;
}

// The most favourable corner of the rectangle decides.
Value AttentionParts::shows_any(const Value& first_query, const Value& last_query, const Value& first_key,
                                const Value& last_key) const {
  Value shows = 1;
  for (const lir::Mask& mask : masks_) {
    const Value test =
        at(mask.favours_late_queries ? last_query : first_query, mask.favours_late_keys ? last_key : first_key)
            .value(mask.test);
    shows = both(shows, mask.shows_if ? test : !test);
  }
  return shows;
}

Value AttentionParts::logit(const Value& query, const Value& key, const Values& scores) const {
  Body body = at(query, min(key, keys - 1));
  for (int id = 0; id < std::ssize(kernel_.body); ++id) {
    if (kernel_.body[id].kind == lir::Instruction::Kind::score) body.set(id, {scores[kernel_.body[id].pair]});
  }
  return select(key < keys, body.value(kernel_.logit()), attention.weighing == ir::Weighing::as_given ? 0 : -HUGE_VAL);
}

Value AttentionParts::normalized(const Value& sum, const Value& total) const {
  Value is_zero = keys == 0;
  if (attention.zeroing != ir::Zeroing::none)
    is_zero = is_zero | (attention.zeroing == ir::Zeroing::masked ? total == 0 : !(total > 0));
  return select(is_zero, 0, attention.weighing == ir::Weighing::softmax ? sum * (1 / total) : sum);
}

void AttentionParts::finish(const Value& query, const Value& column, const Values& results) const {
  const int lanes = static_cast<int>(results.size());
  const lir::Vectorized body = lir::vectorize(kernel_, value_width_axis, lanes);
  Body epilogue = Body(shader_, body, lanes)
                      .with(kernel_.coordinate(head_axis), head_)
                      .with(kernel_.coordinate(query_axis), query)
                      .with(body.group, column.shader ? column / lanes : 0);
  epilogue.set(kernel_.find(lir::Instruction::Kind::product), results);
  epilogue.store_all({0});
}

Value weight_of(const Value& logit, const Value& peak) { return quick_exp(logit - select(peak == -HUGE_VAL, 0, peak)); }

}  // namespace ferrule::vulkan
