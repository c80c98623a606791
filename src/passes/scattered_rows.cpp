// A scatter that adds rows, as a graph network or an embedding's gradient has, becomes a sort and sums of segments.
//
// Atomic additions of floats differ in their last bits from run to run. So the updates are sorted by their row, as
// in the CSR form of a sparse matrix, and a row sums its own segment. That sum is written over as many terms as there
// are updates, with zeros after the segment's end, where a GPU's schedule stops. See `lir::bound_of`.
#include <algorithm>
#include <map>

#include "ops/bounds.hpp"
#include "ops/movement.hpp"
#include "ops/primitives.hpp"
#include "ops/shorthand.hpp"
#include "passes/sorted_keys.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// With narrower rows, the sort would be nearly all of the work.
constexpr double least_width = 8;
// With fewer updates for each row, only the rows that have any are visited.
constexpr double least_terms_for_every_row = 0.5;
constexpr Int most_rows = INT32_MAX - 1;

/// How many of the last axes are the same in the updates and in the data, whatever the indices are.
int row_axes_of(const Node& scatter) {
  const Value updates = scatter.input(1);
  const Exprs position = coordinates_of(updates->shape());
  Exprs others = scatter.get<Exprs>("index");
  Exprs read;
  for (const Value indices : std::span(scatter.inputs).subspan(2)) {
    const View how = view_of(indices);
    read = joined(read, indices->is(op::index) ? indices->get<Exprs>("value") : joined(how.index, how.guards));
  }
  int axes = 0;
  for (; axes < std::min(updates->rank(), scatter.rank()); ++axes, others.pop_back()) {
    const Expr along = position.end()[-1 - axes];
    const auto moves = [&](Expr e) { return along != 0 && e.depends_on(along); };
    if (others.back() != along || updates->extent(-1 - axes) != scatter.extent(-1 - axes) ||
        std::ranges::count_if(others, moves) > 1 || std::ranges::any_of(read, moves))
      break;
  }
  return axes;
}

bool adds_rows(const Node& node) {
  if (!node.is(op::scatter) || node.is_static() || !node.find<Scalar>("op") || node.get<Scalar>("op") != Scalar::add ||
      (node.dtype() != DType::f32 && node.dtype() != DType::f64) || node.input(1)->elements() == 0)
    return false;
  const int table_axes = node.rank() - row_axes_of(node);
  const Expr rows = sym::product(part(node.shape(), 0, table_axes));
  return sym::estimate(sym::product(axes_from(&node, table_axes))) >= least_width && rows.range().low <= most_rows;
}

bool is_zero(Value x) {
  // An exporter may have folded `zeros_like` into a weight.
  if (x->is(op::constant)) {
    const Tensor& stored = x->get<Tensor>("value");
    const std::span bytes(static_cast<const char*>(stored.data()), stored.bytes());
    return std::ranges::all_of(bytes, [](char byte) { return byte == 0; });
  }
  const std::optional<Number> same = uniform_value(x);
  return same && to_double(*same, x->dtype()) == 0;
}

class RowScatters {
 public:
  RowScatters(const Graph& graph, const RowLimits& limits) : limits_(limits), uses_(uses_of(graph)) {}

  Value visit(Builder& b, const Node& old, const Values& inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) copies_[old.input(i)] = inputs[i];
    return adds_rows(old) ? lowered(b, old, inputs) : nullptr;
  }

 private:
  /// The row of the table that each update goes to. A bad index fails the run, and gives one past the last.
  static Value rows_of(Builder& b, const Node& scatter, const Values& inputs, const Shape& table, const Shape& listed) {
    Exprs position = coordinates_of(listed);
    position.resize(scatter.input(1)->rank(), 0);
    const auto& extents = scatter.get<Exprs>("extents");
    Values indices;
    Value is_good = nullptr;
    for (const Expr& extent : extents) {
      const Value given = indices.emplace_back(view(b, inputs[2 + indices.size()], {listed, position}));
      if (!is_within(given, extent))
        is_good = both(b, is_good, between(b, given, number(b, -extent), number(b, extent - 1)));
    }
    const Value numbers = cast(b, index(b, table, flatten(coordinates_of(table), table)), DType::i32);
    const Exprs place = sym::substitute(part(scatter.get<Exprs>("index"), 0, std::ssize(table)), sym::at(position));
    const Value rows = gather(b, numbers, indices, extents, listed, place);
    return flattened(b, is_good ? where(b, is_good, rows, number(b, sym::product(table), DType::i32)) : rows);
  }

  /// The layers of a graph network share one sort.
  const SortedKeys& sorted(Builder& b, Value rows) {
    if (!sorts_.contains(rows)) sorts_[rows] = sort_keys(b, rows, limits_);
    return sorts_.at(rows);
  }

  bool is_private(Value old) const {
    const Values& users = uses_[old->id];
    return !old->is_static() && std::ranges::count(users, users.front()) == std::ssize(users) && users.front() != old;
  }

  /// Whether an operand of the updates is rows of another table, which had better not be copied first.
  bool looks_up(Value old) const {
    if (!is_private(old)) return false;
    const bool passes_on = old->is(op::map) || (old->is(op::view) && view_of(old).guards.empty());
    return old->is(op::gather) || (passes_on && std::ranges::any_of(old->inputs, [&](Value x) { return looks_up(x); }));
  }

  /// The elements of `old` at `position`, in which variable 0 is the number of an update, as `chosen` gives it.
  Value elements_of(Builder& b, Value old, const Exprs& position, Value chosen, Expr count) const {
    const Shape& shape = chosen->shape();
    if (const auto same = uniform_value(old))
      return broadcast_to(b, constant(b, scalar_tensor(old->dtype(), *same)), shape);
    if (!looks_up(old)) return gather(b, copies_.at(old), {chosen}, {count}, shape, position);
    if (old->is(op::view))
      return elements_of(b, old->input(0), sym::substitute(view_of(old).index, sym::at(position)), chosen, count);
    Values operands;
    for (const Value input : std::span(old->inputs).subspan(old->is(op::gather) ? 1 : 0))
      operands.push_back(elements_of(b, input, position, chosen, count));
    const std::string source = b.source();
    b.set_source(old->source);
    const Value result = old->is(op::map) ? b.add(op::map, operands, old->attributes)
                                          : looked_up(b, *old, operands, position, chosen, count);
    b.set_source(source);
    return result;
  }

  Value looked_up(Builder& b, const Node& old, const Values& indices, const Exprs& position, Value chosen,
                  Expr count) const {
    const Exprs index = sym::substitute(old.get<Exprs>("index"), [&](const sym::Atom& leaf) -> std::optional<Expr> {
      if (leaf.kind == sym::Atom::Kind::variable) return sym::variable(leaf.number + 1, leaf.extent());
      return sym::at(position)(leaf);
    });
    return gather(b, copies_.at(old.input(0)), joined({chosen}, indices), joined({count}, old.get<Exprs>("extents")),
                  chosen->shape(), index);
  }

  /// Gives [segments, row...].
  Value segment_sums(Builder& b, const Node& scatter, const SortedKeys& updates, Value starts, Value ends,
                     const Shape& row, double usual_terms) const {
    const Expr count = updates.order->extent(0);
    const Shape shape = joined(joined(starts->shape(), row), {count});
    const Exprs position = coordinates_of(shape);
    const auto spread = [&](Value x) { return view(b, x, {shape, {position.front()}}); };
    const Value term =
        b.add(op::index, {}, {{"shape", shape}, {"value", Exprs{position.back()}}, {"counts_terms", Int{1}}});
    const Value last = number(b, count - 1);
    const Value chosen = clamp(b, take(b, updates.order, clamp(b, add(b, spread(starts), term), 0, last), 0), 0, last);
    const Value all = scatter.input(1);
    const Shape listed = part(all->shape(), 0, all->rank() - std::ssize(row));
    const Exprs place = joined(unflatten(sym::variable(0, count), listed), part(position, 1, std::ssize(row) + 1));
    const Value terms =
        where(b, less(b, term, spread(sub(b, ends, starts))), elements_of(b, all, place, chosen, count), 0);
    return b.add(
        op::reduce, {terms},
        {{"op", Scalar::add}, {"depth", Int{1}}, {"usual_terms", std::max<Int>(static_cast<Int>(usual_terms), 1)}});
  }

  Value lowered(Builder& b, const Node& scatter, const Values& inputs) {
    const int row_axes = row_axes_of(scatter);
    const Shape table = part(scatter.shape(), 0, scatter.rank() - row_axes);
    const Shape row = axes_from(&scatter, scatter.rank() - row_axes);
    const Shape listed = part(inputs[1]->shape(), 0, inputs[1]->rank() - row_axes);
    const Expr rows = sym::product(table);
    const Expr count = sym::product(listed);
    b.require(most_rows - rows, fmt::format("a scatter adds into at most {} rows on a GPU", most_rows));
    const SortedKeys& updates = sorted(b, rows_of(b, scatter, inputs, table, listed));

    const double usual_terms = sym::estimate(count) / sym::estimate(rows);
    if (usual_terms >= least_terms_for_every_row) {
      const Value starts = count_less(b, updates, arange(b, rows + 1, DType::i32));
      const Value sums = segment_sums(b, scatter, updates, slice(b, starts, 0, 0, rows), slice(b, starts, 0, 1, rows),
                                      row, usual_terms);
      const Value shaped = reshape(b, sums, scatter.shape());
      return is_zero(inputs[0]) ? shaped : add(b, inputs[0], shaped);
    }
    // The first update of each row makes its new value, and then all of them write that.
    const Value own = slice(b, updates.keys, 0, 0, count);
    const Value targets = clamp(b, cast(b, own, DType::i64), 0, number(b, rows - 1));
    const Value firsts = count_less(b, updates, cast(b, targets, DType::i32));
    const Value starts = arange(b, count);
    const Value ends =
        where(b, equal(b, firsts, starts), count_less(b, updates, cast(b, add(b, targets, 1), DType::i32)), starts);
    const Value sums = segment_sums(b, scatter, updates, starts, ends, row, usual_terms);
    const Exprs position = coordinates_of(sums->shape());
    const Exprs along_row = part(position, 1, row_axes + 1);
    const auto spread = [&](Value x) { return view(b, x, {sums->shape(), {position.front()}}); };
    const Exprs place = joined(unflatten(sym::variable(0, rows), table), along_row);
    const Value totals = add(b, gather(b, inputs[0], {spread(targets)}, {rows}, sums->shape(), place), sums);
    const Value written = take(b, totals, clamp(b, firsts, 0, number(b, count - 1)), 0);
    return ir::scatter(b, inputs[0], written, {spread(targets)}, {rows}, place, std::nullopt);
  }

  const RowLimits& limits_;
  const std::vector<Values> uses_;
  /// What the operands of the nodes so far have become.
  std::map<Value, Value> copies_;
  std::map<Value, SortedKeys> sorts_;
};

}  // namespace

Graph sum_scattered_rows(const Graph& graph, const RowLimits& limits) {
  if (std::ranges::none_of(graph.nodes(), adds_rows)) return graph;
  RowScatters scatters(graph, limits);
  return rewrite(graph,
                 [&](Builder& b, const Node& old, const Values& inputs) { return scatters.visit(b, old, inputs); });
}

}  // namespace ferrule::passes
