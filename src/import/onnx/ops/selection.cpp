// Ops that sort, or whose result has a size that depends on data.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Item convert_top_k(Call& call) {
  const Expr count = call.opset < 10 ? Expr(call.integer("k")) : call.sizes(scalar_input(call, 1)).front();
  call.ignore("sorted");  // Any order will do where it is off.
  const Chosen top = top_k(call.b, call.input(0), count, call.integer("axis", -1), call.flag("largest", true));
  return call.set_all({top.values, top.indices});
}

Item non_zero(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  // Vectors of 64-bit integers cannot be divided.
  const DType narrow = x->elements().range().high <= INT32_MAX && x->rank() > 1 ? DType::u32 : DType::i64;
  const Value offsets = cast(b, true_offsets(b, x), narrow);
  const auto size = [&](Expr e) { return number(b, e, narrow); };
  if (x->rank() == 0) return full(b, {0, offsets->extent(0)}, 0, DType::i64);
  Values rows;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Value outer = div(b, offsets, size(sym::product(axes_from(x, axis + 1))));
    const Value place = axis == 0 ? outer : map(b, Scalar::rem, {outer, size(x->extent(axis))});
    rows.push_back(unsqueeze(b, cast(b, place, DType::i64), 0));
  }
  return concat(b, rows, 0);
}

Item compress(Call& call) {
  const Value x = call.has_attribute("axis") ? call.input(0) : flattened(call.b, call.input(0));
  return take(call.b, x, true_offsets(call.b, input_of_rank(call, 1, 1)), call.integer("axis", 0));
}

/// Stable sorts by each column in turn, from the last, put rows in dictionary order.
Value row_order(Call& call, Value rows) {
  const Value columns = flip(call.b, transpose(call.b, rows, {1, 0}), 0);
  const auto sort_by = [&](Builder& b, Value column, const Values& carried) -> LoopStep {
    const Value keys = take(b, pick(b, columns, 0, column), carried[0], 0);
    return {.carried = {take(b, carried[0], argsort(b, keys, false), 0)}};
  };
  return repeat(call, call.b, rows->extent(1), {arange(call.b, rows->extent(0))}, sort_by).front();
}

Item unique(Call& call) {
  Builder& b = call.b;
  const Value x = call.has_attribute("axis") ? call.input(0) : flattened(b, call.input(0));
  const int axis = checked_axis(call.integer("axis", 0), x->rank());
  const Expr count = x->extent(axis);
  const Value rows = reshape(b, move_axis(b, x, axis, 0), {count, sym::product(with_extent(x->shape(), axis, 1))});
  const Value order = row_order(call, rows);
  const Value sorted = take(b, rows, order, 0);
  const Value changes = reduce(b, Scalar::max, differ(b, sorted, pad_axis(b, sorted, 0, 1, -1)), {1});
  const Value is_first = either(b, changes, equal(b, arange(b, count), 0));
  const Value starts = true_offsets(b, is_first);
  const Value ends = pad_axis(b, concat(b, {starts, index(b, {1}, count)}, 0), 0, -1, 0);
  Value firsts = take(b, order, starts, 0);
  Value counts = sub(b, ends, starts);
  Value groups = sub(b, cumulative(b, Scalar::add, cast(b, is_first, DType::i64), 0), 1);
  if (!call.flag("sorted", true)) {
    const Value by_appearance = argsort(b, firsts, false);
    firsts = take(b, firsts, by_appearance, 0);
    counts = take(b, counts, by_appearance, 0);
    groups = take(b, scatter_at(b, starts, arange(b, starts->extent(0)), {by_appearance}), groups, 0);
  }
  return call.set_all({take(b, x, firsts, axis), firsts, scatter_at(b, order, groups, {order}), counts});
}

Item non_max_suppression(Call& call) {
  Builder& b = call.b;
  Value boxes = input_of_rank(call, 0, 3);
  if (call.flag("center_point_box")) {
    const Value center = slice(b, boxes, -1, 0, 2);
    const Value reach = mul(b, slice(b, boxes, -1, 2, 2), 0.5);
    boxes = concat(b, {sub(b, center, reach), add(b, center, reach)}, -1);
  }
  const auto limit = [&](std::size_t i, double otherwise) {
    return call.has(i) ? call.input(i) : scalar(b, otherwise, DType::f32);
  };
  return suppress_boxes(b, boxes, call.input(1), limit(2, 0), limit(3, 0), limit(4, -infinity));
}

}  // namespace

OpRows selection_ops() {
  return {
      {"Compress", compress}, {"NonMaxSuppression", non_max_suppression},
      {"NonZero", non_zero},  {"TopK", convert_top_k},
      {"Unique", unique},
  };
}

}  // namespace ferrule::onnx
