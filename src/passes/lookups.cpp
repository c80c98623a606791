#include "passes/lookups.hpp"

#include <algorithm>

#include "ops/blocks.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {

using namespace ir;

std::optional<Lookup> as_lookup(Builder& b, Value operand, int outer_axes) {
  const Value gather = viewed(operand);
  const View how = view_of(operand);
  if (!gather->is(op::gather) || gather->is_static() || !how.guards.empty()) return std::nullopt;
  const Exprs position = coordinates_of(how.shape);
  const auto moves_along = [&](const Exprs& index, int axis) {
    return std::ranges::any_of(index, [&](Expr e) { return e.depends_on(position[axis]); });
  };
  Lookup lookup;
  for (const Value indices : std::span(gather->inputs).subspan(1)) {
    const View spread = view_of(lookup.indices.emplace_back(view(b, indices, how)));
    for (int axis = outer_axes; axis < operand->rank(); ++axis) {
      if (moves_along(joined(spread.index, spread.guards), axis)) return std::nullopt;
    }
  }
  const Exprs index = sym::substitute(gather->get<Exprs>("index"), sym::at(how.index));
  Shape shape = gather->get<Exprs>("extents");
  const int variables = static_cast<int>(shape.size());
  for (int axis = 0; axis < operand->rank(); ++axis)
    shape.push_back(axis >= outer_axes || moves_along(index, axis) ? how.shape[axis] : 1);
  const Exprs in_table = coordinates_of(shape);
  const auto renumbered = [&](const sym::Atom& leaf) -> std::optional<Expr> {
    if (leaf.kind == sym::Atom::Kind::variable) return in_table[leaf.number];
    return leaf.kind == sym::Atom::Kind::coordinate ? std::optional(in_table[variables + leaf.number]) : std::nullopt;
  };
  lookup.table = view(b, gather->input(0), {.shape = shape, .index = sym::substitute(index, renumbered)});
  return view_of(lookup.table).guards.empty() ? std::optional(lookup) : std::nullopt;
}

Value indexed_operand(Builder& b, const Lookup& lookup, Value table, int outer_axes) {
  const Int variables = std::ssize(lookup.indices);
  const Exprs extents = part(table->shape(), 0, variables);
  const Shape shape = joined(part(lookup.indices.front()->shape(), 0, outer_axes),
                             part(table->shape(), variables + outer_axes, table->rank()));
  const Exprs position = coordinates_of(shape);
  Exprs outer = part(position, 0, outer_axes);
  outer.resize(position.size(), 0);
  Values inputs{table};
  Exprs index;
  for (int i = 0; i < variables; ++i) {
    inputs.push_back(view(b, lookup.indices[i], {.shape = shape, .index = outer}));
    index.push_back(sym::variable(i, extents[i]));
  }
  for (const Expr& along : position) index.push_back(table->extent(std::ssize(index)) == 1 ? 0 : along);
  return b.add(op::gather, inputs, {{"shape", shape}, {"extents", extents}, {"index", index}, {"is_operand", Int{1}}});
}

Graph narrow_lookups(const Graph& graph) {
  constexpr double least_shrinkage = 16;
  const std::vector<Values> uses = uses_of(graph);
  const auto reads_a_cast = [&](const Node& node) {
    if (!node.is(op::gather)) return false;
    const Value data = node.input(0);
    const Value source = viewed(data);
    return is_map(source, Scalar::cast) && !source->is_static() && view_of(data).guards.empty() &&
           uses[data->id].size() == 1 && uses[source->id].size() == 1 &&
           sym::estimate(node.elements()) * least_shrinkage <= sym::estimate(source->elements());
  };
  if (std::ranges::none_of(graph.nodes(), reads_a_cast)) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, Values inputs) -> Value {
    if (!reads_a_cast(old) || !is_map(viewed(inputs[0]), Scalar::cast)) return nullptr;
    const Value cast = viewed(inputs[0]);
    inputs[0] = view(b, cast->input(0), view_of(inputs[0]));
    return b.add(op::map, {b.add(op::gather, inputs, old.attributes)}, cast->attributes);
  });
}

Value as_scaled_codes(Builder& b, Value operand) {
  const Value product = viewed(operand);
  if (!is_map(product, Scalar::mul) || product->dtype() != DType::f32) return nullptr;
  const int outer_axes = operand->rank() - 1;
  // A factor in the operand's shape, if each `run` of a row has one element, and those lie side by side in a state.
  const auto in_place = [&](Value factor, DType dtype, Int run) -> Value {
    factor = view(b, factor, view_of(operand));
    if (!is_map(viewed(factor), Scalar::cast) || !view_of(factor).guards.empty()) return nullptr;
    factor = view(b, viewed(factor)->input(0), view_of(factor));
    const auto lookup = factor->dtype() == dtype ? as_lookup(b, factor, outer_axes) : std::nullopt;
    if (!lookup || lookup->indices.empty()) return nullptr;
    const Value source = viewed(lookup->table);
    const Expr along = coordinates_of(lookup->table->shape()).back();
    const Expr row_start = flatten(view_of(lookup->table).index, source->shape()) - sym::floor_div(along, run);
    const bool is_state = source->is(op::input) || source->is(op::scatter);
    if (!is_state || row_start.depends_on(along) || row_start.divisor() % (slab_size / run) != 0) return nullptr;
    return indexed_operand(b, *lookup, lookup->table, outer_axes);
  };
  if (sym::mod(operand->extent(-1), slab_size) != 0) return nullptr;
  const Value codes = in_place(product->input(0), DType::i8, 1);
  const Value scales = in_place(product->input(1), DType::f16, slab_size);
  return codes && scales ? b.add(op::scaled_codes, {codes, scales}) : nullptr;
}

}  // namespace ferrule::passes
