// Reshape, transpose, broadcast, slice and pad are all one op, and composing them is substitution.
#include <algorithm>
#include <bit>
#include <numeric>

#include "ops/rules.hpp"

namespace ferrule::ir {
namespace {

Type infer_view(const Node& node) {
  expect_operands(node, 1);
  const Shape& shape = node.get<Exprs>("shape");
  const Exprs* inverse = node.find<Exprs>("inverse");
  if (std::ssize(node.get<Exprs>("index")) != node.input(0)->rank() || (inverse && inverse->size() != shape.size())) {
    fail("a view of {} needs one index for each axis", to_string(node.input(0)->type));
  }
  if (!node.get<Exprs>("guards").empty()) node.get<double>("fill");
  return {node.input(0)->dtype(), shape};
}

bool can_compose(const View& outer, const View& inner) {
  return outer.guards.empty() || inner.guards.empty() ||
         std::bit_cast<Int>(outer.fill) == std::bit_cast<Int>(inner.fill);
}

View compose(const View& outer, const View& inner) {
  View both{.shape = outer.shape,
            .index = sym::substitute(inner.index, sym::at(outer.index)),
            .guards = joined(outer.guards, sym::substitute(inner.guards, sym::at(outer.index))),
            .fill = outer.guards.empty() ? inner.fill : outer.fill};
  if (outer.inverse && inner.inverse) both.inverse = sym::substitute(*outer.inverse, sym::at(*inner.inverse));
  return both;
}

/// Where the element at `position` in `from` lies in `to`. Runs of axes with equal products map among themselves.
Exprs reposition(std::span<const Expr> position, std::span<const Expr> from, std::span<const Expr> to) {
  for (std::size_t i = 1; i <= from.size(); ++i) {
    for (std::size_t j = 1; j <= to.size(); ++j) {
      if ((i == from.size() && j == to.size()) || sym::product(from.first(i)) != sym::product(to.first(j))) continue;
      return joined(unflatten(flatten(position.first(i), from.first(i)), to.first(j)),
                    reposition(position.subspan(i), from.subspan(i), to.subspan(j)));
    }
  }
  return unflatten(flatten(position, from), to);
}

/// Whether `size` is `min(other, limit)`, as a table of positions cut to the sequence is. It is 1 only if `other` is.
bool is_capped(Expr size, Expr other) {
  const auto* atom = size.atom();
  return atom && atom->kind == sym::Atom::Kind::min && std::ranges::count(atom->operands, other) == 1 &&
         std::ranges::all_of(atom->operands, [&](Expr limit) { return limit == other || limit.range().low > 1; });
}

/// Whether `size` is `max(other, 0)`, as the length of a slice is. `other` is a size too, so they are equal.
bool is_floored(Expr size, Expr other) { return size == sym::max(other, 0); }

bool is_same_size(Expr size, Expr other) { return is_capped(size, other) || is_floored(size, other); }

bool may_be_one(Expr size) { return size.range().low <= 1 && size.range().high >= 1 && size.divisor() == 1; }

bool must_equal(Expr size, Expr target) { return !may_be_one(size) || is_same_size(size, target); }

/// `position` counted from the back if it is negative. Where the sign is unknown, it is decided at bind.
Expr from_either_end(Expr position, Expr extent) {
  if (position.range().high < -(Int{1} << 48)) return -1;
  if (position.range().low > Int{1} << 48) return extent;
  return position + extent * sym::clamp(-position, 0, 1);
}

}  // namespace

const Op op::view{"view", infer_view};

const Op op::contiguous{"contiguous", [](const Node& node) {
                          expect_operands(node, 1);
                          return node.input(0)->type;
                        }};

View view_of(Value value) {
  if (!value->is(op::view)) {
    const Exprs position = coordinates_of(value->shape());
    return {.shape = value->shape(), .index = position, .inverse = position};
  }
  View how{.shape = value->shape(), .index = value->get<Exprs>("index"), .guards = value->get<Exprs>("guards")};
  if (!how.guards.empty()) how.fill = value->get<double>("fill");
  if (const auto* inverse = value->find<Exprs>("inverse")) how.inverse = *inverse;
  return how;
}

Value view(Builder& b, Value x, View how) {
  std::erase_if(how.guards, sym::known_nonnegative);
  if (how.guards.empty() && how.shape == x->shape() && how.index == coordinates_of(how.shape)) return x;
  if (x->is(op::view) && can_compose(how, view_of(x))) {
    View both = compose(how, view_of(x));
    if (both.inverse && is_too_intricate(*both.inverse)) both.inverse.reset();
    if (!is_too_intricate(joined(both.index, both.guards))) return view(b, x->input(0), both);
    x = contiguous(b, x);
  } else if (how.guards.empty() && x->is(op::index)) {
    const Exprs value = sym::substitute(x->get<Exprs>("value"), sym::at(how.index));
    if (!is_too_intricate(value)) return index(b, how.shape, value.front());
    x = contiguous(b, x);
  }
  Attributes attributes{{"shape", how.shape}, {"index", how.index}, {"guards", how.guards}};
  if (!how.guards.empty()) attributes.emplace_back("fill", how.fill);
  if (how.inverse) attributes.emplace_back("inverse", *how.inverse);
  return b.add(op::view, {x}, std::move(attributes));
}

Value contiguous(Builder& b, Value x) { return x->is(op::contiguous) ? x : b.add(op::contiguous, {x}); }

Shape broadcast_shapes(Builder& b, const Shape& x, const Shape& y) {
  if (x.empty() || x == y) return y;
  Shape shape = x.size() > y.size() ? x : y;
  for (std::size_t back = 1; back <= std::min(x.size(), y.size()); ++back) {
    const Expr left = x[x.size() - back];
    const Expr right = y[y.size() - back];
    Expr& size = shape[shape.size() - back];
    if (left == 1 || right == 1 || left == right) {
      size = left == 1 ? right : left;
    } else if (is_same_size(left, right) || is_same_size(right, left) || (!may_be_one(left) && !may_be_one(right))) {
      size = b.unify(left, right, fmt::format("cannot broadcast {} with {}", x, y));
    } else {
      size = !may_be_one(left) ? left : !may_be_one(right) ? right : sym::broadcast(left, right);
    }
  }
  return shape;
}

Value broadcast_to(Builder& b, Value x, const Shape& shape) {
  if (x->shape() == shape) return x;
  const auto complaint = [&] { return fmt::format("cannot broadcast {} to {}", to_string(x->type), shape); };
  const Int added = std::ssize(shape) - x->rank();
  if (added < 0) fail("{}", complaint());
  Exprs position = part(coordinates_of(shape), added, std::ssize(shape));
  bool repeats = sym::product(part(shape, 0, added)) != 1;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Expr size = x->extent(axis);
    const Expr target = shape[added + axis];
    if (size == target) continue;
    if (must_equal(size, target)) {
      b.unify(size, target, complaint());
      continue;
    }
    repeats = true;
    // Whether this axis repeats is known only at bind: its stride is then 0 or 1.
    const Expr stride = sym::max(sym::min(size - 1, 1), 1 - size);
    if (size != 1) b.require(-stride * sym::max(size - target, target - size), complaint());
    position[axis] *= stride;
  }
  View how{.shape = shape, .index = position};
  if (!repeats) how.inverse = joined(Exprs(added, 0), coordinates_of(x->shape()));
  return view(b, x, how);
}

Value reshape(Builder& b, Value x, const Shape& shape) {
  if (x->shape() == shape) return x;
  if (x->elements() != sym::product(shape)) {
    b.unify(x->elements(), sym::product(shape), fmt::format("cannot reshape {} to {}", to_string(x->type), shape));
  }
  return view(b, x,
              {.shape = shape,
               .index = reposition(coordinates_of(shape), shape, x->shape()),
               .inverse = reposition(coordinates_of(x->shape()), x->shape(), shape)});
}

Value transpose(Builder& b, Value x, const Ints& order) {
  Ints sorted;
  for (const Int axis : order) sorted.push_back(checked_axis(axis, x->rank()));
  View how{.index = Exprs(x->rank()), .inverse = Exprs{}};
  for (const Int axis : sorted) {
    how.index[axis] = sym::coordinate(static_cast<int>(how.shape.size()), x->extent(axis));
    how.shape.push_back(x->extent(axis));
    how.inverse->push_back(sym::coordinate(static_cast<int>(axis), x->extent(axis)));
  }
  std::ranges::sort(sorted);
  if (std::ssize(sorted) != x->rank() || std::ranges::adjacent_find(sorted) != sorted.end()) {
    fail("{} is not an order of the axes of {}", order, to_string(x->type));
  }
  return view(b, x, how);
}

Value move_axis(Builder& b, Value x, Int from, Int to) {
  Ints order(x->rank());
  std::iota(order.begin(), order.end(), 0);
  const int source = checked_axis(from, x->rank());
  order.erase(order.begin() + source);
  order.insert(order.begin() + checked_axis(to, x->rank()), source);
  return transpose(b, x, order);
}

Value unsqueeze(Builder& b, Value x, Int axis) {
  Shape shape = x->shape();
  shape.insert(shape.begin() + checked_axis(axis, x->rank() + 1), 1);
  return reshape(b, x, shape);
}

Value squeeze(Builder& b, Value x, Int axis) {
  const int removed = checked_axis(axis, x->rank());
  b.unify(x->extent(removed), 1, fmt::format("cannot remove axis {} of {}", axis, to_string(x->type)));
  Shape shape = x->shape();
  shape.erase(shape.begin() + removed);
  View how{.shape = shape, .index = coordinates_of(shape), .inverse = coordinates_of(x->shape())};
  how.index.insert(how.index.begin() + removed, 0);
  how.inverse->erase(how.inverse->begin() + removed);
  return view(b, x, how);
}

namespace {
Value strided(Builder& b, Value x, int axis, Expr start, Expr length, Int step) {
  View how{.shape = x->shape()};
  how.shape[axis] = length;
  how.index = coordinates_of(how.shape);
  how.index[axis] = start + how.index[axis] * step;
  return view(b, x, how);
}
}  // namespace

Value slice(Builder& b, Value x, Int axis, Expr start, Expr length, Int step) {
  const int along = checked_axis(axis, x->rank());
  const std::string complaint =
      fmt::format("cannot take {} elements from {} along axis {} of {}", length, start, axis, to_string(x->type));
  b.require(length, complaint);
  for (const Expr& end : {start, start + (length - 1) * step}) {
    const Expr margin = sym::min(end, x->extent(along) - 1 - end);
    if (!sym::known_nonnegative(margin)) b.require(sym::max(margin, -length), complaint);
  }
  return strided(b, x, along, start, length, step);
}

Value slice_range(Builder& b, Value x, Int axis, Expr start, Expr stop, Int step) {
  if (step == 0) fail("a slice's step cannot be 0");
  step = std::clamp(step, -(Int{1} << 32), Int{1} << 32);
  const int along = checked_axis(axis, x->rank());
  const Expr extent = x->extent(along);
  start = from_either_end(start, extent);
  stop = from_either_end(stop, extent);
  if (step > 0) {
    // A start past the end, or a stop before the front, leaves nothing whether it is clamped or not.
    start = sym::max(start, 0);
    stop = sym::min(stop, extent);
  } else {
    // Going backwards, a start before the front still takes the first element, as ONNX has it.
    start = sym::clamp(start, 0, extent - 1);
    stop = sym::clamp(stop, -1, extent - 1);
  }
  const Expr distance = sym::max(step > 0 ? stop - start : start - stop, 0);
  return strided(b, x, along, start, sym::ceil_div(distance, std::abs(step)), step);
}

Value pad(Builder& b, Value x, const Exprs& before, const Exprs& after, double fill) {
  if (std::ssize(before) != x->rank() || std::ssize(after) != x->rank()) {
    fail("padding {} needs {} amounts on each side", to_string(x->type), x->rank());
  }
  View how{.fill = fill};
  for (int axis = 0; axis < x->rank(); ++axis) {
    how.shape.push_back(before[axis] + x->extent(axis) + after[axis]);
    b.require(how.shape.back(), fmt::format("the padding crops more than axis {} of {} has", axis, to_string(x->type)));
    how.index.push_back(sym::coordinate(axis, how.shape.back()) - before[axis]);
    how.guards.insert(how.guards.end(), {how.index.back(), x->extent(axis) - 1 - how.index.back()});
  }
  return view(b, x, how);
}

}  // namespace ferrule::ir
