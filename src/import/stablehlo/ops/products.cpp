// dot_general, as a `contract` between two views.
#include "import/mlir/literals.hpp"
#include "import/stablehlo/ops/families.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

/// An operand, and the role of each of its axes.
struct Factor {
  Value x;
  Ints batch;
  Ints depth;

  Ints free() const { return other_axes(joined(batch, depth), x->rank()); }
  Shape extents(const Ints& axes) const { return extents_of(x, axes); }
  /// With its axes in this order, under the other operand's spelling of the sizes that they share.
  Value arranged(Builder& b, const Ints& order, const Shape& shape) const {
    return conformed(b, transpose(b, x, order), shape);
  }
};

bool is_softmax(Value x) {
  while (x->is(op::view) || is_map(x, Scalar::cast)) x = x->input(0);
  return x->is(op::softmax);
}

Value contracted(Builder& b, Value lhs, Value rhs, Int batch_axes, DType result) {
  const auto is_code = [](Value x) { return is_integer(x->dtype()) && bits_of(x->dtype()) == 8; };
  if (result == DType::i32 && is_code(lhs) && is_code(rhs)) return contract(b, lhs, rhs, batch_axes, 1, result);
  // Sums are in the result's type, unless an operand's is wider.
  DType common = result;
  for (const Value x : {lhs, rhs}) {
    if (is_float(x->dtype()) && (!is_float(common) || bits_of(x->dtype()) > bits_of(common))) common = x->dtype();
  }
  if (is_storage_only(common) || common == DType::boolean) common = is_float(common) ? DType::f32 : DType::i32;
  return converted(b, contract(b, cast(b, lhs, common), cast(b, rhs, common), batch_axes, 1), result);
}

/// Gives [batch..., the left operand's free axes..., the right one's...].
Value multiplied(Builder& b, const Factor& lhs, const Factor& rhs, DType result) {
  const Shape batch = lhs.extents(lhs.batch);
  const Shape rows = lhs.extents(lhs.free());
  const Shape depth = lhs.extents(lhs.depth);
  const Shape columns = rhs.extents(rhs.free());
  Value left = transpose(b, lhs.x, joined(joined(lhs.batch, lhs.free()), lhs.depth));
  Value right =
      rhs.arranged(b, joined(joined(rhs.batch, rhs.depth), rhs.free()), joined(joined(batch, depth), columns));
  left = reshape(b, left, joined(joined(batch, rows.empty() ? Shape{1} : rows), {sym::product(depth)}));
  const Shape matrix{sym::product(depth), sym::product(columns)};
  const Shape shape = joined(joined(batch, rows), columns);
  if (batch.empty() || rows.size() < 2)
    return reshape(b, contracted(b, left, reshape(b, right, joined(batch, matrix)), std::ssize(batch), result), shape);

  // Attention is found among products with one axis of rows. The longest stays so, and the others join the batch, as
  // the heads do that share their keys.
  const Int longest = std::ssize(batch) + (std::ranges::max_element(rows, {}, sym::estimate) - rows.begin());
  left = move_axis(b, left, longest, -2);
  right = reshape(b, right, joined(joined(batch, Shape(rows.size() - 1, 1)), matrix));
  right = broadcast_to(b, right, joined(part(left->shape(), 0, left->rank() - 2), matrix));
  return reshape(b, move_axis(b, contracted(b, left, right, left->rank() - 2, result), -2, longest), shape);
}

/// The same, computed as the transpose of the product the other way round.
Value multiplied_in_reverse(Builder& b, const Factor& lhs, const Factor& rhs, DType result) {
  const Value product = multiplied(b, rhs, lhs, result);
  const Int batch_end = std::ssize(lhs.batch);
  const Int rows_end = batch_end + std::ssize(rhs.free());
  const Ints free = joined(axes_between(rows_end, product->rank()), axes_between(batch_end, rows_end));
  return transpose(b, product, joined(axes_between(0, batch_end), free));
}

/// Whether the result is at once transposed so that it runs along an axis of the left operand. JAX's gradients of
/// weights are, and would be written down their columns.
bool is_turned_afterwards(const Call& call, const Factor& lhs) {
  const Operation* next = call.following;
  if (!next || next->name != "stablehlo.transpose" || next->operands != call.op.results) return false;
  const Attribute* order = find_attribute(next->attributes, "permutation");
  if (!order || order->items.empty()) return false;
  const Int innermost = mlir::parsed<Int>(order->items.back().text).value_or(-1);
  return innermost >= std::ssize(lhs.batch) && innermost < lhs.x->rank() - std::ssize(lhs.depth);
}

Item product_of(Call& call, Factor lhs, Factor rhs) {
  const auto is_usable = [](const Factor& factor) {
    return factor.batch.size() + factor.depth.size() + factor.free().size() == factor.x->shape().size();
  };
  if (lhs.batch.size() != rhs.batch.size() || lhs.depth.size() != rhs.depth.size() || !is_usable(lhs) ||
      !is_usable(rhs))
    fail("its dimension numbers do not fit {} and {}", to_string(lhs.x->type), to_string(rhs.x->type));
  const std::string complaint = fmt::format("cannot multiply {} by {}", to_string(lhs.x->type), to_string(rhs.x->type));
  const Shape shared = rhs.extents(joined(rhs.batch, rhs.depth));
  for (std::size_t i = 0; const Expr& size : lhs.extents(joined(lhs.batch, lhs.depth)))
    call.b.unify(size, shared[i++], complaint);

  return bilinear(call.b, call.item(0), call.item(1), [&](Value x, Value y) {
    lhs.x = x;
    rhs.x = y;
    // An einsum may put attention's weights on either side.
    const bool is_reversed = is_softmax(y) || (!is_softmax(x) && !y->is_static() && is_turned_afterwards(call, lhs));
    const auto multiply = is_reversed ? multiplied_in_reverse : multiplied;
    return multiply(call.b, lhs, rhs, call.result_type().dtype);
  });
}

/// An algorithm that rounds its operands, or splits them, would give other numbers than ours.
void check_algorithm(const Call& call) {
  if (!call.find("algorithm")) return;
  const std::string_view sums = call.word("accumulation_type");
  if (call.word("lhs_precision_type") != name_of(call[0]->dtype()) ||
      call.word("rhs_precision_type") != name_of(call[1]->dtype()) ||
      sums != (call[0]->dtype() == DType::f64 ? "f64" : "f32")) {
    fail("an algorithm with {} operands and {} sums is not supported for {}", call.word("lhs_precision_type"), sums,
         to_string(call[0]->type));
  }
}

Item dot_general(Call& call) {
  check_algorithm(call);
  const auto factor = [&](Int position, std::string_view side) {
    const Value x = call[position];
    return Factor{x, call.axes(fmt::format("{}_batching_dimensions", side), x->rank()),
                  call.axes(fmt::format("{}_contracting_dimensions", side), x->rank())};
  };
  return product_of(call, factor(0, "lhs"), factor(1, "rhs"));
}

Item dot(Call& call) {
  return product_of(call, {call[0], {}, {checked_axis(-1, call[0]->rank())}},
                    {call[1], {}, {checked_axis(0, call[1]->rank())}});
}

}  // namespace

Converters product_ops() {
  return {{"stablehlo.dot", {dot, Converter::handled}}, {"stablehlo.dot_general", {dot_general, Converter::handled}}};
}

}  // namespace ferrule::stablehlo
