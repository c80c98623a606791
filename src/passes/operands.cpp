#include <algorithm>
#include <map>

#include "passes/layouts.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// With fewer channels than this, a window's rows are padded in memory, so that a whole row of taps is one run.
constexpr Int few_channels = 16;

Value pad_axis(Builder& b, Value x, int axis, Expr extent) {
  Exprs after(x->rank(), 0);
  after[axis] = extent - x->extent(axis);
  return after[axis] == 0 ? x : pad(b, x, Exprs(x->rank(), 0), after);
}

/// A copy of `x` in which `axis` is innermost.
Value copied(Builder& b, Value x, int axis) {
  return move_axis(b, b.add(op::contiguous, {move_axis(b, x, axis, -1)}), -1, axis);
}

/// The same windows over a padded copy of their operand, with no guards. Null if the guards are not just its edges.
Value without_guards(Builder& b, Value operand, int innermost) {
  const Value source = viewed(operand);
  View how = view_of(operand);
  Exprs last;
  for (const Expr extent : how.shape) last.push_back(extent - 1);
  const Exprs first(last.size(), 0);
  Exprs before(source->rank(), 0);
  Exprs after(source->rank(), 0);
  for (int axis = 0; axis < source->rank(); ++axis) {
    const Expr read = how.index[axis];
    const Expr room = source->extent(axis) - 1 - read;
    if (std::erase(how.guards, read) > 0) before[axis] = sym::max(-sym::substitute(read, sym::at(first)), 0);
    if (std::erase(how.guards, room) > 0) after[axis] = sym::max(-sym::substitute(room, sym::at(last)), 0);
    if (before[axis] == 0 && after[axis] == 0) continue;
    for (const Expr along : coordinates_of(how.shape)) {
      const auto stride = sym::stride_along(read, along);
      if (!stride || !sym::known_nonnegative(*stride)) return nullptr;
    }
    how.index[axis] += before[axis];
  }
  return how.guards.empty() ? view(b, copied(b, pad(b, source, before, after), innermost), how) : nullptr;
}

// [batch..., depth..., n] is stored as [batch..., n / width, depth..., width]
Value packed_in_panels(Builder& b, Value rhs, Int batch_axes, Int width) {
  const int last = rhs->rank() - 1;
  // Axes along which the matrix repeats are stored once.
  Shape distinct = rhs->shape();
  const View how = view_of(rhs);
  const Exprs position = coordinates_of(distinct);
  for (int axis = 0; axis < batch_axes; ++axis) {
    const auto moves = [&](Expr e) { return e.depends_on(position[axis]); };
    if (std::ranges::none_of(joined(how.index, how.guards), moves)) distinct[axis] = 1;
  }
  const Expr panels = sym::ceil_div(distinct[last], width);
  const Value padded =
      pad_axis(b, view(b, rhs, {.shape = distinct, .index = coordinates_of(distinct)}), last, panels * width);
  const Value split = reshape(b, padded, joined(part(distinct, 0, last), {panels, width}));
  const Value stored = b.add(op::contiguous, {move_axis(b, split, last, batch_axes)});
  Exprs index = joined(part(coordinates_of(distinct), 0, last), {sym::mod(position[last], width)});
  index.insert(index.begin() + batch_axes, sym::floor_div(position[last], width));
  return b.add(op::view, {stored}, {{"shape", rhs->shape()}, {"index", index}, {"guards", Exprs{}}});
}

Value as_reduction(Builder& b, const Node& product, Value lhs, Value rhs) {
  const Int batch = product.get<Int>("batch_axes");
  const Int depth = product.get<Int>("depth");
  const int rank = product.rank();
  const Shape shape = joined(product.shape(), part(rhs->shape(), batch, batch + depth));
  const Exprs position = coordinates_of(shape);
  const Exprs summed = part(position, rank, rank + depth);
  const Value left = view(b, lhs, {.shape = shape, .index = joined(part(position, 0, rank - 1), summed)});
  const Value right =
      view(b, rhs, {.shape = shape, .index = joined(joined(part(position, 0, batch), summed), {position[rank - 1]})});
  return b.add(op::reduce, {mul(b, left, right)}, {{"op", Scalar::add}, {"depth", depth}});
}

class Arranger {
 public:
  Arranger(const Graph& graph, const Traits& traits) : traits_(traits), was_fixed_(fixed_in_memory(graph)) {}

  Value visit(Builder& b, const Node& old, Values inputs) {
    const Value value = arranged(b, old, std::move(inputs));
    if (was_fixed_[old.id]) fixed_.insert(value);
    return value;
  }

 private:
  Value arranged(Builder& b, const Node& old, Values inputs) {
    if (old.is_static()) return b.add(*old.op, inputs, old.attributes);
    if (old.is(op::contract) && (!is_float(old.dtype()) || old.dtype() == DType::f64)) {
      return as_reduction(b, old, inputs[0], inputs[1]);
    }
    for (const auto& [position, axis, storage] : streamed_operands(old, traits_)) {
      Value& operand = inputs[position];
      if (is_product(old) && position == 1 && traits_.panel_width) {
        const Int width = traits_.panel_width(static_cast<Int>(sym::estimate(old.extent(-1))));
        operand = packed_in_panels(b, operand, old.is(op::contract) ? old.get<Int>("batch_axes") : 0, width);
      } else {
        if (!is_product(old) && !view_of(operand).guards.empty()) operand = contiguous(b, operand);
        operand = streamable(b, operand, axis, storage);
      }
    }
    return b.add(*old.op, inputs, old.attributes);
  }

  /// Records what `source` must look like in memory, unless that is settled otherwise.
  bool claim(Value source, int innermost, DType storage) {
    const bool is_fixed = fixed_.contains(source) || source->is(op::contiguous);
    if (source->is_static() || source->is(op::view)) return false;
    if (is_fixed && !is_row_major(source->shape(), innermost)) return false;
    if (is_fixed && storage != source->dtype()) return false;
    const std::pair wanted(innermost, storage);
    return claims_.emplace(source, wanted).first->second == wanted;
  }

  /// Pads `axis` with zeros to a whole number of aligned pieces.
  Value streamable(Builder& b, Value operand, int axis, DType storage) {
    const Int piece = std::max<Int>(traits_.operand_alignment / static_cast<Int>(size_of(storage)), 1);
    const Expr extent = operand->extent(axis);
    const Expr padded = sym::round_up(extent, piece);
    const auto plain_copy = [&] { return copied(b, pad_axis(b, operand, axis, padded), axis); };
    const auto innermost = layout_for_streaming(operand, axis);
    if (!innermost || viewed(operand)->is_static()) return plain_copy();

    const Value source = viewed(operand);
    View how = view_of(operand);
    const Expr along = sym::coordinate(axis, extent);
    if (piece == 1 && !how.guards.empty() && extent.range().high < few_channels) {
      if (const Value unguarded = without_guards(b, operand, *innermost)) return unguarded;
    }
    const Expr row_start = offset_in(source->shape(), *innermost, how.index) - along;
    if (padded == extent && row_start.divisor() % piece == 0) {
      return claim(source, *innermost, storage) ? operand : view(b, copied(b, source, *innermost), how);
    }
    // Padding the source is cheaper than padding a view of overlapping windows.
    for (int whole = 0; whole < source->rank() && operand->is(op::view); ++whole) {
      const auto moves = [&](Expr e) { return e.depends_on(along); };
      if (how.index[whole] != along || source->extent(whole) != extent || std::ranges::count_if(how.index, moves) > 1)
        continue;
      how.shape[axis] = padded;
      how.index[whole] = sym::coordinate(axis, padded);
      how.inverse.reset();
      return view(b, copied(b, pad_axis(b, source, whole, padded), whole), how);
    }
    return plain_copy();
  }

  const Traits& traits_;
  std::vector<bool> was_fixed_;
  std::set<Value> fixed_;
  std::map<Value, std::pair<int, DType>> claims_;
};

}  // namespace

Graph arrange_operands(const Graph& graph, const Traits& traits) {
  Arranger arranger(graph, traits);
  return rewrite(graph,
                 [&](Builder& b, const Node& old, const Values& inputs) { return arranger.visit(b, old, inputs); });
}

}  // namespace ferrule::passes
