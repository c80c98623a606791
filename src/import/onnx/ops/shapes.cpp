// Constants, and ops that change only where elements are.
#include <algorithm>
#include <numeric>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Item convert_constant(Call& call) {
  for (const Text name : {"value", "sparse_value"}) {
    if (call.has_attribute(name)) return call.constant_attribute(name);
  }
  if (call.has_attribute("value_string"))
    return as_strings_if(true, index(call.b, {}, call.code_of(call.text("value_string"))));
  if (call.has_attribute("value_strings")) return string_vector(call, "value_strings");
  if (call.has_attribute("value_float")) return scalar(call.b, call.real("value_float"), DType::f32);
  if (call.has_attribute("value_int")) return index(call.b, {}, call.integer("value_int"));
  if (call.has_attribute("value_ints")) return integer_vector(call.b, call.integers("value_ints"));
  if (!call.has_attribute("value_floats")) fail("it has no value");
  return real_vector(call.b, call.reals("value_floats"));
}

Item constant_of_shape(Call& call) {
  const Value value =
      call.has_attribute("value") ? constant(call.b, call.tensor("value")) : scalar(call.b, 0, DType::f32);
  return broadcast_to(call.b, reshape(call.b, value, {}), call.sizes(call.input(0)));
}

Item shape(Call& call) {
  const Value x = call.input(0);
  const auto place = [&](Int axis) { return std::clamp<Int>(axis < 0 ? axis + x->rank() : axis, 0, x->rank()); };
  const Int start = place(call.integer("start", 0));
  return vector_of(call.b, part(x->shape(), start, std::max(start, place(call.integer("end", x->rank())))));
}

Item range(Call& call) {
  Builder& b = call.b;
  const DType stash = type_attribute(call, "stash_type", DType::f32);
  const DType dtype = call.input(0)->dtype();
  const auto operand = [&](std::size_t i) { return cast(b, scalar_input(call, i), is_half(dtype) ? stash : dtype); };
  const Value start = operand(0);
  const Value limit = operand(1);
  const Value step = operand(2);
  const Value span = sub(b, as_terms(b, limit), as_terms(b, start));
  const Value steps = div(b, cast(b, span, DType::f64), cast(b, step, DType::f64));
  const Expr length = call.sizes(cast(b, relu(b, map(b, Scalar::ceil, {steps})), DType::i64)).front();
  const auto first = call.known_integers(start);
  const auto stride = call.known_integers(step);
  if (first && stride) {
    return cast(b, index(b, {length}, first->front() + stride->front() * sym::coordinate(0, length)), start->dtype());
  }
  return cast(b, add(b, mul(b, arange(b, length, start->dtype()), step), start), dtype);
}

/// The sizes that a Reshape asks for, where they are known only during the run.
Shape read_shape(Call& call, Value x, Value sizes, bool allows_zero) {
  Builder& b = call.b;
  Shape copied = x->shape();
  copied.resize(call.fixed(sizes->elements()), 0);
  if (!allows_zero) sizes = where(b, equal(b, sizes, 0), vector_of(b, copied), sizes);
  const Value is_free = equal(b, sizes, -1);
  const Value others = reduce(b, Scalar::mul, where(b, is_free, 1, sizes), {0});
  return call.sizes(where(b, is_free, div(b, index(b, {}, x->elements()), others), sizes));
}

/// To ONNX, a computed size that turns out to be 0 also copies the input's. Allowing for that would hide from the
/// compiler how the axes of nearly every model line up. So a run fails if it would make a difference.
void refuse_copied_sizes(Builder& b, Value x, const Shape& shape) {
  const auto is_zero = [](const Expr& size) { return size.constant() ? Expr(size == 0) : 1 - sym::min(size, 1); };
  Expr copies = 0;
  Expr stays_empty = static_cast<Int>(std::ranges::count(shape, Expr(-1)));
  for (int axis = 0; axis < std::min<Int>(x->rank(), std::ssize(shape)); ++axis) {
    const Expr given = x->extent(axis);
    if (shape[axis] != given) copies = sym::max(copies, sym::min(is_zero(shape[axis]), given));
    stays_empty = sym::max(stays_empty, sym::min(is_zero(shape[axis]), is_zero(given)));
  }
  // Otherwise ONNX has no result, or the counts of elements differ.
  b.require(-sym::min(copies, stays_empty),
            "a size is computed as 0, which without allowzero=1 stands for the input's size. Set that attribute");
}

Item convert_reshape(Call& call) {
  const Value x = call.input(0);
  const bool allows_zero = call.flag("allowzero");
  auto shape = call.known_integers(call.input(1));
  if (!shape) return reshape(call.b, x, read_shape(call, x, call.input(1), allows_zero));
  if (std::ranges::count(*shape, -1) > 1) fail("the shape {} has more than one -1", *shape);
  for (int axis = 0; axis < std::ssize(*shape) && !allows_zero; ++axis) {
    if ((*shape)[axis] == 0) (*shape)[axis] = x->extent(checked_axis(axis, x->rank()));
  }
  if (!allows_zero) refuse_copied_sizes(call.b, x, *shape);
  if (const auto free = std::ranges::find(*shape, -1); free != shape->end()) {
    *free = 1;
    *free = sym::floor_div(x->elements(), sym::product(*shape));
  }
  for (const Expr& size : *shape) call.b.require(size, fmt::format("{} cannot be a size", size));
  return reshape(call.b, x, *shape);
}

Item flatten_at(Call& call) {
  const Value x = call.input(0);
  const Int given = call.integer("axis", 1);
  const Int axis = given == x->rank() ? given : checked_axis(given, x->rank());
  return reshape(call.b, x, {sym::product(part(x->shape(), 0, axis)), sym::product(part(x->shape(), axis, x->rank()))});
}

Ints sorted_axes(Ints axes, Int rank) {
  axes = distinct_axes(axes, rank);
  std::ranges::sort(axes);
  return axes;
}

Item convert_squeeze(Call& call) {
  Value x = call.input(0);
  Ints axes = sorted_axes(axes_of(call, 13).value_or(Ints{}), x->rank());
  if (axes.empty()) {
    for (int axis = 0; axis < x->rank(); ++axis) {
      if (x->extent(axis).range().low <= 1 && call.fixed(x->extent(axis)) == 1) axes.push_back(axis);
    }
  }
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) x = squeeze(call.b, x, *axis);
  return x;
}

Item convert_unsqueeze(Call& call) {
  Shape shape = call.input(0)->shape();
  const auto axes = axes_of(call, 13);
  if (!axes) fail("the axes are missing");
  for (const Int axis : sorted_axes(*axes, std::ssize(shape) + std::ssize(*axes)))
    shape.insert(shape.begin() + axis, 1);
  return reshape(call.b, call.input(0), shape);
}

Item convert_transpose(Call& call) {
  Ints reversed(call.input(0)->rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return transpose(call.b, call.input(0), call.integers("perm", reversed));
}

Item expand(Call& call) {
  const Value x = call.input(0);
  return broadcast_to(call.b, x, broadcast_shapes(call.b, x->shape(), call.sizes(call.input(1))));
}

Item convert_slice(Call& call) {
  const auto ends_of = [&](Text name, std::size_t position) {
    if (call.opset >= 10) return call.signed_sizes(call.input(position));
    const Ints list = call.integers(name);
    return Exprs(list.begin(), list.end());
  };
  const Exprs starts = ends_of("starts", 1);
  const Exprs ends = ends_of("ends", 2);
  Ints axes = axes_between(0, std::ssize(starts));
  axes = call.has(3) ? call.fixed_integers(call.input(3)) : call.opset < 10 ? call.integers("axes", axes) : axes;
  const Ints steps = call.has(4) ? call.fixed_integers(call.input(4)) : Ints(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
    fail("starts, ends, axes and steps must have one length");
  }
  Value x = call.input(0);
  distinct_axes(axes, x->rank());
  for (std::size_t i = 0; i < axes.size(); ++i) x = slice_range(call.b, x, axes[i], starts[i], ends[i], steps[i]);
  return x;
}

Item split(Call& call) {
  const Value x = call.input(0);
  const int axis = checked_axis(call.integer("axis", 0), x->rank());
  const auto count = static_cast<Int>(call.output_count());
  if (call.integer("num_outputs", count) != count) fail("num_outputs is not the number of outputs");
  Exprs lengths;
  if (call.has(1)) {
    lengths = call.sizes(call.input(1));
  } else if (call.has_attribute("split")) {
    for (const Int length : call.integers("split")) lengths.emplace_back(length);
  } else {
    const Expr each = sym::ceil_div(x->extent(axis), count);
    for (Int i = 0; i < count; ++i) lengths.push_back(sym::clamp(x->extent(axis) - each * i, 0, each));
  }
  if (std::ssize(lengths) != count) fail("{} lengths are given for {} outputs", lengths.size(), count);
  Items pieces;
  const Exprs starts = sym::running_sums(lengths);
  for (Int i = 0; i < count; ++i) pieces.emplace_back(slice(call.b, x, axis, starts[i], lengths[i]));
  call.b.unify(starts.back(), x->extent(axis), "the lengths must add up to the axis");
  return call.set_all(pieces);
}

}  // namespace

OpRows shape_ops() {
  return {
      {"Concat", [](Call& call) -> Item { return concat(call.b, call.inputs(), call.integer("axis")); }},
      {"Constant", convert_constant},
      {"ConstantOfShape", constant_of_shape},
      {"Expand", expand},
      {"Flatten", flatten_at},
      {"Range", range},
      {"Reshape", convert_reshape},
      {"Shape", shape},
      {"Size", [](Call& call) -> Item { return index(call.b, {}, call.input(0)->elements()); }},
      {"Slice", convert_slice},
      {"Split", split},
      {"Squeeze", convert_squeeze},
      {"Transpose", convert_transpose},
      {"Unsqueeze", convert_unsqueeze},
  };
}

}  // namespace ferrule::onnx
