// Gathers, scatters and dynamic slices. All move windows whose starts are data.
//
// The graph's own gather fails on a bad index, so a start is clamped first. That is all that a gather or a slice asks.
// A scatter must drop a window that does not fit: as in XLA, the whole of it, which JAX's gradients rely on.
#include <array>

#include "import/stablehlo/computation.hpp"
#include "import/stablehlo/known.hpp"
#include "import/stablehlo/ops/families.hpp"
#include "ops/movement.hpp"
#include "ops/places.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

/// Where a set of windows lies along one axis of the operand.
struct Span {
  Value start = nullptr;  ///< Broadcasts to the shape of the moved elements. Null means 0.
  Expr size = 1;
  Expr offset = 0;  ///< Of an element from the start, over the coordinates of the moved elements.
};

struct Windows {
  Shape shape;  ///< Of the moved elements.
  std::vector<Span> spans;
  /// Whether no two windows can overlap, because there is just one for each entry of the batch.
  bool are_apart = true;
};

Value as_i64(Builder& b, Value start) {
  if (!is_integer(start->dtype())) fail("indices must be integers, not {}", to_string(start->type));
  // The upper half of u64 would turn negative.
  return cast(b, start->dtype() == DType::u64 ? minimum(b, start, 0x1p62) : start, DType::i64);
}

Expr last_start(Builder& b, Value data, const Windows& windows, int axis) {
  const Expr last = data->extent(axis) - windows.spans[axis].size;
  b.require(last,
            fmt::format("axis {} of {} has no window of {}", axis, to_string(data->type), windows.spans[axis].size));
  return last;
}

std::optional<Expr> known_start(Builder& b, const Windows& windows, int axis) {
  const Value start = windows.spans[axis].start;
  return start ? known_element(b, broadcast_to(b, start, windows.shape), coordinates_of(windows.shape)) : Expr(0);
}

/// The start of a window, moved so that the window fits.
Place clamped_start(Builder& b, Value data, const Windows& windows, int axis) {
  const Expr last = last_start(b, data, windows, axis);
  if (last == 0) return last;
  if (const auto known = known_start(b, windows, axis)) return sym::clamp(*known, 0, last);
  return clamp(b, as_i64(b, windows.spans[axis].start), 0, number(b, last));
}

Value read(Builder& b, Value data, const Windows& windows) {
  if (sym::product(windows.shape) == 0) return full(b, windows.shape, 0, data->dtype());
  Values starts;
  Exprs extents;
  Exprs index;
  for (int axis = 0; axis < data->rank(); ++axis) {
    const Place start = clamped_start(b, data, windows, axis);
    if (const auto* known = std::get_if<Expr>(&start)) {
      index.push_back(*known + windows.spans[axis].offset);
      continue;
    }
    extents.push_back(last_start(b, data, windows, axis) + 1);
    index.push_back(sym::variable(static_cast<int>(starts.size()), extents.back()) + windows.spans[axis].offset);
    starts.push_back(std::get<Value>(start));
  }
  if (starts.empty()) return view(b, data, {.shape = windows.shape, .index = index});
  return gather(b, data, starts, extents, windows.shape, index);
}

/// Whether the kernel that computes `x` might read `data` itself.
bool is_fused_with_read_of(Value x, Value data) {
  constexpr std::size_t most_visited = 64;
  Values reached{x};
  for (std::size_t i = 0; i < std::min(reached.size(), most_visited); ++i) {
    const Value next = reached[i];
    if (next == data) return true;
    if (next->is(op::map) || next->is(op::view) || next->is(op::gather) || next->is(op::reduce))
      reached = joined(std::move(reached), next->inputs);
  }
  return false;
}

Value write(Builder& b, Value data, Value updates, const Windows& windows, Combine combine) {
  // Updates that are stored first let a loop write in place, where it would copy all of the data in each step.
  if (is_fused_with_read_of(updates, data)) updates = contiguous(b, updates);
  Places places;
  for (int axis = 0; axis < data->rank(); ++axis) {
    const Expr offset = windows.spans[axis].offset;
    const auto from_known = [&](Expr start) { return Place(start + offset); };
    const auto from_data = [&](Value start) {
      return Place(offset == 0 ? start : add(b, start, index(b, windows.shape, offset)));
    };
    places.push_back(std::visit(Overloaded{from_known, from_data}, clamped_start(b, data, windows, axis)));
  }
  return scatter_at(b, data, updates, places, combine);
}

Windows single_window(Builder& b, Value data, const Values& starts, const Shape& shape) {
  if (std::ssize(shape) != data->rank() || std::ssize(starts) != data->rank())
    fail("it needs a start and a size for each axis of {}", to_string(data->type));
  Windows windows{shape};
  for (int axis = 0; axis < data->rank(); ++axis)
    windows.spans.push_back({conformed(b, starts[axis], {}), shape[axis], coordinates_of(shape)[axis]});
  return windows;
}

Values operands_from(const Call& call, Int first) {
  Values operands;
  for (Int i = first; i < call.size(); ++i) operands.push_back(call[i]);
  return operands;
}

Value dynamic_slice(Call& call) {
  return window_at(call.b, call[0], operands_from(call, 1), as_exprs(call.integers("slice_sizes")));
}

Value dynamic_update_slice(Call& call) {
  const Windows window = single_window(call.b, call[0], operands_from(call, 2), call[1]->shape());
  if (call[1]->type == call[0]->type) return call[1];
  return call[1]->elements() == 0 ? call[0] : write(call.b, call[0], call[1], window, Combine::replace);
}

/// A gather and a scatter have the same dimension numbers under different names.
struct Numbering {
  Numbering(const Call& call, Value data, Value given, const std::array<std::string_view, 5>& names) : indices(given) {
    const Int vector_axis = call.integer("index_vector_dim", 0);
    if (vector_axis < 0 || vector_axis > given->rank()) fail("'index_vector_dim' is out of range");
    indices = move_axis(call.b, vector_axis == given->rank() ? unsqueeze(call.b, given, -1) : given, vector_axis, -1);
    const Int moved_rank = indices->rank() - 1 + std::ssize(call.integers(names[0]));
    window_axes = call.axes(names[0], moved_rank);
    batch_axes = other_axes(window_axes, moved_rank);
    data_batching = call.axes(names[2], data->rank());
    sliced_axes = other_axes(joined(call.axes(names[1], data->rank()), data_batching), data->rank());
    indexed_axes = call.axes(names[4], data->rank());
    for (const Int axis : call.axes(names[3], given->rank())) {
      if (axis == vector_axis) fail("the axis of the index vector cannot be a batching one");
      index_batching.push_back(axis > vector_axis ? axis - 1 : axis);
    }
    const auto is_batching = [&](Int axis) { return std::ranges::count(data_batching, axis) > 0; };
    if (sliced_axes.size() != window_axes.size() || index_batching.size() != data_batching.size() ||
        indices->extent(-1) != std::ssize(indexed_axes) || std::ranges::any_of(indexed_axes, is_batching)) {
      fail("its dimension numbers do not fit {} and {}", to_string(data->type), to_string(given->type));
    }
  }

  /// `sizes` are those of a window along `sliced_axes`.
  Windows windows(Builder& b, Value data, const Shape& sizes) const {
    Windows all{Shape(window_axes.size() + batch_axes.size()), std::vector<Span>(data->rank())};
    for (std::size_t i = 0; i < window_axes.size(); ++i) all.shape[window_axes[i]] = sizes[i];
    Shape start_shape(all.shape.size(), 1);
    for (Int i = 0; i < std::ssize(batch_axes); ++i) {
      all.shape[batch_axes[i]] = start_shape[batch_axes[i]] = indices->extent(i);
      all.are_apart &= indices->extent(i) == 1 || std::ranges::count(index_batching, i) > 0;
    }
    const Exprs at = coordinates_of(all.shape);
    for (std::size_t i = 0; i < window_axes.size(); ++i)
      all.spans[sliced_axes[i]] = {.size = sizes[i], .offset = at[window_axes[i]]};
    for (std::size_t i = 0; i < data_batching.size(); ++i) {
      const Expr extent = data->extent(data_batching[i]);
      b.unify(extent, indices->extent(index_batching[i]), "its batching axes differ");
      all.spans[data_batching[i]] = {.size = extent, .offset = at[batch_axes[index_batching[i]]]};
    }
    for (Int i = 0; i < std::ssize(indexed_axes); ++i)
      all.spans[indexed_axes[i]].start = reshape(b, pick(b, indices, -1, i), start_shape);
    return all;
  }

  Value indices;  ///< With the index vector last.
  // Axes of the moved elements.
  Ints window_axes;
  Ints batch_axes;
  // Axes of the data.
  Ints sliced_axes;
  Ints indexed_axes;
  Ints data_batching;
  /// The axes of `indices` that go with `data_batching`.
  Ints index_batching;
};

Value gather_windows(Call& call, const Shape& slice_sizes) {
  const Numbering numbering(call, call[0], call[1],
                            {"offset_dims", "collapsed_slice_dims", "operand_batching_dims",
                             "start_indices_batching_dims", "start_index_map"});
  Shape sizes;
  for (const Int axis : numbering.sliced_axes) sizes.push_back(slice_sizes[axis]);
  return read(call.b, call[0], numbering.windows(call.b, call[0], sizes));
}

/// Null if every window is known to fit.
Value fits(Builder& b, Value data, const Windows& windows) {
  Value all = nullptr;
  for (int axis = 0; axis < data->rank(); ++axis) {
    const Expr last = last_start(b, data, windows, axis);
    const auto known = known_start(b, windows, axis);
    if (known && sym::known_nonnegative(*known) && sym::known_at_most(*known, last)) continue;
    all = both(b, all, between(b, as_i64(b, windows.spans[axis].start), 0, number(b, last)));
  }
  return all;
}

/// Windows that may overlap cannot write back what was there. So those that do not fit go to room added for them.
Value replace_or_drop(Builder& b, Value data, Value updates, Windows windows, Value is_inside) {
  const auto span = std::ranges::find_if(windows.spans, &Span::start);
  const Int axis = span - windows.spans.begin();
  const Expr length = data->extent(axis);
  span->start = where(b, is_inside, as_i64(b, span->start), number(b, length));
  const Value longer = write(b, pad_axis(b, data, axis, 0, span->size), updates, windows, Combine::replace);
  return slice(b, longer, axis, 0, length);
}

/// Null unless result `i` of the region is an op that the graph's scatter has.
Value scatter_by_op(Builder& b, Value data, Value updates, const Windows& windows, const Computation& region,
                    std::size_t i) {
  static const std::map<Scalar, Combine> combinations{{Scalar::add, Combine::add},
                                                      {Scalar::mul, Combine::multiply},
                                                      {Scalar::min, Combine::minimum},
                                                      {Scalar::max, Combine::maximum}};
  const Value is_inside = fits(b, data, windows);
  if (region.results[i] == region.parameters[region.results.size() + i]) {
    if (is_inside && !windows.are_apart) return replace_or_drop(b, data, updates, windows, is_inside);
    if (is_inside) updates = where(b, is_inside, updates, read(b, data, windows));
    return write(b, data, updates, windows, Combine::replace);
  }
  std::optional<Scalar> scalar = region.op_of(i);
  if (scalar == Scalar::sub) {
    scalar = Scalar::add;
    updates = neg(b, updates);
  }
  if (!scalar || !combinations.contains(*scalar)) return nullptr;
  Number neutral = identity_of(*scalar, data->dtype());
  // Adding 0 would change a -0.
  if (scalar == Scalar::add) neutral.real = -0.0;
  if (is_inside) updates = where(b, is_inside, updates, constant(b, scalar_tensor(data->dtype(), neutral)));
  return write(b, data, updates, windows, combinations.at(*scalar));
}

/// Any region, for windows that do not overlap: reads them, combines, and writes them back.
Values scatter_by_region(Builder& b, const Values& data, const Values& updates, const Windows& windows,
                         const Computation& region) {
  Values before;
  for (const Value x : data) before.push_back(read(b, x, windows));
  Values results = region(b, joined(before, updates));
  const Value is_inside = fits(b, data.front(), windows);
  for (std::size_t i = 0; i < data.size(); ++i) {
    results[i] = is_inside ? replace_or_drop(b, data[i], results[i], windows, is_inside)
                           : write(b, data[i], results[i], windows, Combine::replace);
  }
  return results;
}

/// For a scatter of one element into each row of a constant, as the gradient of `take_along_axis` is: a comparison of
/// positions, which fuses with its readers. Nothing for any other.
std::optional<Values> scatter_as_one_hot(Builder& b, const Values& data, const Values& updates, const Windows& windows,
                                         const Computation& region) {
  const Shape& shape = data.front()->shape();
  if (!windows.are_apart || !std::ranges::all_of(data, [](Value x) { return uniform_value(x).has_value(); }))
    return std::nullopt;
  const Exprs moved = coordinates_of(windows.shape);
  View spread{.shape = shape, .index = Exprs(moved.size(), 0)};
  for (int axis = 0; const Span& span : windows.spans) {
    if (span.size != (span.start ? Expr(1) : shape[axis])) return std::nullopt;
    if (span.offset != 0)
      spread.index[std::ranges::find(moved, span.offset) - moved.begin()] = coordinates_of(shape)[axis];
    ++axis;
  }
  Value is_hit = nullptr;
  for (int axis = 0; const Span& span : windows.spans) {
    if (span.start) {
      const Value start = view(b, broadcast_to(b, as_i64(b, span.start), windows.shape), spread);
      is_hit = both(b, is_hit, equal(b, start, iota(b, shape, axis)));
    }
    ++axis;
  }
  Values operands = data;
  for (const Value x : updates) operands.push_back(view(b, x, spread));
  Values results = region(b, operands);
  for (std::size_t i = 0; i < data.size() && is_hit; ++i) results[i] = where(b, is_hit, results[i], data[i]);
  return results;
}

// (data..., indices, updates...)
Items scatter_windows(Call& call) {
  Builder& b = call.b;
  const Int count = call.size() / 2;
  if (count == 0 || call.size() % 2 == 0) fail("it needs indices, and an update for each operand");
  const Items targets = part(call.operands, 0, count);
  Values data = parts_of(targets);
  Values updates = parts_of(part(call.operands, count + 1, call.size()));
  const Numbering numbering(call, data.front(), call[count],
                            {"update_window_dims", "inserted_window_dims", "input_batching_dims",
                             "scatter_indices_batching_dims", "scatter_dims_to_operand_dims"});
  if (updates.size() != data.size() ||
      updates.front()->shape().size() != numbering.window_axes.size() + numbering.batch_axes.size()) {
    fail("its dimension numbers do not fit the updates {}", to_string(updates.front()->type));
  }
  const Windows windows = numbering.windows(b, data.front(), extents_of(updates.front(), numbering.window_axes));
  for (Value& x : data) x = conformed(b, x, data.front()->shape());
  for (Value& x : updates) x = conformed(b, x, windows.shape);
  const Computation region(call, joined(targets, targets));
  region.expect_combination();
  if (data.front()->elements() == 0 || updates.front()->elements() == 0) return targets;
  if (const auto hot = scatter_as_one_hot(b, data, updates, windows, region)) return grouped_like(targets, *hot);

  Values results;
  for (std::size_t i = 0; i < data.size(); ++i)
    results.push_back(scatter_by_op(b, data[i], updates[i], windows, region, i));
  if (std::ranges::count(results, nullptr) == 0) return grouped_like(targets, results);
  if (!windows.are_apart && !call.flag("unique_indices"))
    fail("where indices may repeat, its region must replace, add, subtract, multiply, or take an extremum");
  return grouped_like(targets, scatter_by_region(b, data, updates, windows, region));
}

}  // namespace

Value window_at(Builder& b, Value x, const Values& starts, const Shape& shape) {
  return read(b, x, single_window(b, x, starts, shape));
}

Converters indexing_ops() {
  using enum Converter::OnComplex;
  const auto static_gather = [](Call& c) {
    return gather_windows(c, as_exprs(c.integers("slice_sizes", c[0]->rank())));
  };
  return {
      {"stablehlo.dynamic_gather", {[](Call& c) { return gather_windows(c, c.sizes(2, c[0]->rank())); }, each_part}},
      {"stablehlo.dynamic_slice", {dynamic_slice, each_part}},
      {"stablehlo.dynamic_update_slice", {dynamic_update_slice, each_part}},
      {"stablehlo.gather", {static_gather, each_part}},
      {"stablehlo.scatter", {scatter_windows, handled}},
  };
}

}  // namespace ferrule::stablehlo
