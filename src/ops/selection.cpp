#include "ops/selection.hpp"

#include "ops/algorithms.hpp"
#include "ops/host.hpp"
#include "ops/movement.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

Type infer_argsort(const Node& node) {
  expect_operands(node, 1);
  axis_count(node, "descending", 1);
  const auto& count = node.get<Exprs>("count");
  if (count.size() != 1) fail("'count' of argsort must be one size");
  return {DType::i64, with_extent(node.input(0)->shape(), -1, count.front())};
}

}  // namespace

const Op op::argsort{"argsort", infer_argsort};

Value position_of_extremum(Builder& b, Scalar op, Value x, Int axis, bool keep_axis, bool last) {
  const int searched = checked_axis(axis, x->rank());
  b.require(x->extent(searched) - 1, fmt::format("an empty axis has no {}", op == Scalar::max ? "maximum" : "minimum"));
  return arg_extremum(b, op, x, searched, keep_axis, last);
}

Value argsort(Builder& b, Value x, bool descending, std::optional<Expr> count) {
  const Expr length = x->extent(checked_axis(-1, x->rank()));
  return b.add(op::argsort, {x}, {{"descending", Int{descending}}, {"count", Exprs{count.value_or(length)}}});
}

Value argsort_along(Builder& b, Value x, Int axis, bool descending) {
  return move_axis(b, argsort(b, move_axis(b, x, axis, -1), descending), -1, axis);
}

Chosen top_k(Builder& b, Value x, Expr count, Int axis, bool largest) {
  const Value rows = move_axis(b, x, axis, -1);
  const std::string complaint =
      fmt::format("cannot take {} elements along axis {} of {}", count, axis, to_string(x->type));
  b.require(count, complaint);
  b.require(rows->extent(-1) - count, complaint);
  const Value order = move_axis(b, argsort(b, rows, largest, count), -1, axis);
  return {take_along(b, x, order, axis), order};
}

// Stream compaction: count each block's flags, scan the counts, and let each block write from its own start.
Value true_offsets(Builder& b, Value mask) {
  const Value packed = b.add(op::pack_flags, {flattened(b, cast(b, mask, DType::boolean))});
  const Value counts = cast(b, slice(b, packed, 1, flag_words, 1), DType::i64);
  const Value ends = cumulative(b, Scalar::add, counts, 0);
  const Expr total = read_sizes(b, pick(b, ends, 0, ends->extent(0) - 1)).front();
  const Value bits = slice(b, packed, 1, 0, flag_words);
  const Value starts = broadcast_to(b, pad_axis(b, ends, 0, 1, -1), bits->shape());
  return b.add(op::flag_offsets, {bits, starts}, {{"length", Exprs{total}}});
}

Value suppress_boxes(Builder& b, Value boxes, Value scores, Value limit, Value overlap_threshold,
                     Value score_threshold) {
  const std::string complaint =
      fmt::format("the boxes {} and scores {} do not fit", to_string(boxes->type), to_string(scores->type));
  if (boxes->rank() != 3 || scores->rank() != 3) fail("{}", complaint);
  const Shape shape{b.unify(boxes->extent(0), scores->extent(0), complaint), scores->extent(1),
                    b.unify(boxes->extent(1), scores->extent(2), complaint)};
  b.unify(boxes->extent(2), 4, complaint);
  boxes = with_shape(b, cast(b, boxes, DType::f32), {shape[0], shape[2], 4});
  scores = with_shape(b, cast(b, scores, DType::f32), shape);
  const auto single = [&](Value x, DType dtype) { return reshape(b, cast(b, x, dtype), {}); };

  // Few scores pass the threshold in practice, so knowing how many is worth a wait: only those are sorted. The two
  // comparisons differ in form so that each is fused, and no mask is stored.
  const Value least = single(score_threshold, DType::f32);
  const Value counts = reduce(b, Scalar::add, cast(b, less(b, least, scores), DType::i64), {2}, true);
  const Expr most = sym::min(read_sizes(b, relu(b, reduce(b, Scalar::max, counts, {0, 1, 2}))).front(), shape[2]);
  const Value passing = where(b, less(b, neg(b, scores), neg(b, least)), scores, -infinity);
  const Value order = argsort(b, passing, /*descending=*/true, most);

  Values operands;
  for (const int coordinate : {0, 1, 2, 3}) {
    const Value of_all = broadcast_to(b, unsqueeze(b, pick(b, boxes, 2, coordinate), 1), shape);
    operands.push_back(take_along(b, of_all, order, 2));
  }
  for (const Value each : {counts, single(limit, DType::i64), single(overlap_threshold, DType::f32)})
    operands.push_back(broadcast_to(b, each, order->shape()));
  const Value kept = flattened(b, b.add(op::suppress, operands));

  const Value offsets = true_offsets(b, less_equal(b, 0, kept));
  const Value row = div(b, offsets, number(b, most));
  const Value box = take(b, flattened(b, order), add(b, mul(b, row, number(b, most)), take(b, kept, offsets, 0)), 0);
  const Value classes = number(b, shape[1]);
  return stack(b, {div(b, row, classes), map(b, Scalar::rem, {row, classes}), box}, 1);
}

}  // namespace ferrule::ir
