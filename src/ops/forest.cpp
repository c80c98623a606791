#include "ops/forest.hpp"

#include <bit>
#include <cmath>

#include "ops/host.hpp"
#include "ops/places.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

// Deeper trees are walked by a loop, so that the code stays short.
constexpr Int max_unrolled_levels = 64;

Forest tables_of(const Node& node) {
  const auto table = [&](Forest::Operand operand) {
    if (!node.input(operand)->is(op::constant)) fail("operand {} of forest must be a constant", int{operand});
    return node.input(operand)->get<Tensor>("value");
  };
  return {table(Forest::nodes_operand), table(Forest::trees_operand), table(Forest::values_operand),
          node.get<Int>("targets")};
}

/// The most branches on a way to a leaf. Throws unless every walk ends, and stays inside the tables and the row.
template <class Key>
Int checked_depth(const Forest& forest, Int columns) {
  const std::span nodes = forest.nodes.values<const Key>();
  const Int leaves = forest.values.shape()[0];
  std::vector<std::int32_t> depths;
  depths.reserve(nodes.size() / Forest::node_fields);
  const auto depth_of = [&](Int name) {
    const Int number = name / Forest::node_fields + leaves;
    if (name % Forest::node_fields != 0 || number < 0 || number >= std::ssize(depths))
      fail("a forest names the node {}, which does not come earlier", name);
    return depths[number];
  };
  for (Int at = 0; at < std::ssize(nodes); at += Forest::node_fields) {
    const Key* node = &nodes[at];
    const Int name = at - leaves * Forest::node_fields;
    if (node[Forest::column] < 0 || node[Forest::column] >= columns)
      fail("a forest reads column {} of {}", node[Forest::column], columns);
    if (name < 0 && (node[Forest::below] != name || node[Forest::above] != name)) fail("a forest's leaf has a child");
    depths.push_back(name < 0 ? 0 : 1 + std::max(depth_of(node[Forest::below]), depth_of(node[Forest::above])));
  }
  std::int32_t deepest = 0;
  const std::span trees = forest.trees.values<const std::int32_t>();
  for (std::size_t at = 0; at < trees.size(); at += Forest::tree_fields) {
    const Int first = trees[at + Forest::first_target];
    if (first < 0 || first + forest.values.shape()[1] > forest.targets) fail("a tree's targets are out of range");
    deepest = std::max(deepest, depth_of(trees[at + Forest::root]));
  }
  return deepest;
}

Int checked_depth(const Forest& forest, Value keys) {
  const auto columns = keys->rank() == 3 ? (keys->extent(1) * keys->extent(2)).constant() : std::nullopt;
  if (!columns || (keys->dtype() != DType::i32 && keys->dtype() != DType::i64))
    fail("a forest takes i32 or i64 keys [rows, copies, features] of a fixed width, not {}", to_string(keys->type));
  const Ints& trees = forest.trees.shape();
  const Ints& values = forest.values.shape();
  const bool has_values = (forest.values.dtype() == DType::f32 || forest.values.dtype() == DType::f64) &&
                          values.size() == 2 && values[0] >= 2 && values[1] >= 1;
  const bool has_trees =
      forest.trees.dtype() == DType::i32 && trees.size() == 2 && trees[0] >= 1 && trees[1] == Forest::tree_fields;
  if (!has_values || !has_trees || forest.nodes.dtype() != keys->dtype() || forest.nodes.shape().size() != 1 ||
      forest.nodes.size() % Forest::node_fields != 0 || forest.nodes.size() < values[0] * Forest::node_fields) {
    fail("the tables of a forest have the wrong types or shapes");
  }
  return keys->dtype() == DType::i32 ? checked_depth<std::int32_t>(forest, *columns)
                                     : checked_depth<Int>(forest, *columns);
}

Type infer_forest(const Node& node) {
  expect_operands(node, Forest::values_operand + 1);
  const Forest forest = tables_of(node);
  checked_depth(forest, node.input(0));
  return {forest.values.dtype(), {node.input(0)->extent(0), forest.targets}};
}

/// The leaf that each row reaches in each tree. All trees descend one level at a time.
Value leaves_reached(Builder& outer, Value keys, const Forest& forest) {
  const Int leaves = forest.values.shape()[0];
  const Shape shape{keys->extent(0), forest.trees.shape()[0]};
  const Value rows = reshape(outer, keys, {shape[0], keys->extent(1) * keys->extent(2)});
  const auto descend = [&](Builder& b, Value node) {
    const Value start = add(b, node, static_cast<double>(leaves * Forest::node_fields));
    const auto field = [&](Operand which) { return take(b, constant(b, forest.nodes), add(b, start, which), 0); };
    const Value key = gather_at(b, b.local(rows), shape, {coordinates_of(shape)[0], field(int{Forest::column})});
    const Value is_above = cast(b, less(b, field(int{Forest::threshold}), key), keys->dtype());
    return field(add(b, is_above, int{Forest::below}));
  };
  const Value roots = cast(outer, pick(outer, constant(outer, forest.trees), 1, int{Forest::root}), keys->dtype());
  Value node = broadcast_to(outer, roots, shape);
  const Int depth = checked_depth(forest, keys);
  if (depth > max_unrolled_levels) {
    const auto step = [&](Builder& b, Value, const Values& at) { return LoopStep{.carried = {descend(b, at[0])}}; };
    node = loop(outer, number(outer, depth), nullptr, {node}, step).front();
  } else {
    for (Int level = 0; level < depth; ++level) node = descend(outer, node);
  }
  return add(outer, div(outer, node, int{Forest::node_fields}), static_cast<double>(leaves));
}

Value gathered_forest(Builder& b, Value keys, const Forest& forest, Scalar combine) {
  const Int width = forest.values.shape()[1];
  const Value leaf = unsqueeze(b, leaves_reached(b, keys, forest), 1);
  const Shape shape{keys->extent(0), forest.targets, leaf->extent(2)};
  const Value table = constant(b, forest.values);
  if (width == forest.targets)
    return reduce(b, combine, gather_at(b, table, shape, {leaf, coordinates_of(shape)[1]}), {2});
  const Value first = cast(b, pick(b, constant(b, forest.trees), 1, int{Forest::first_target}), DType::i64);
  const Value place = sub(b, iota(b, {forest.targets, 1}, 0), first);
  const Value nearest = clamp(b, place, 0, static_cast<double>(width - 1));
  const Value values = gather_at(b, table, shape, {leaf, nearest});
  return reduce(b, combine, where(b, equal(b, place, nearest), values, identity_of(combine, table->dtype()).real), {2});
}

}  // namespace

const Op op::forest{"forest", infer_forest, [](Builder& b, const Node& node) {
                      return gathered_forest(b, node.input(0), tables_of(node), Scalar::add);
                    }};

Int ordered_key(double x, DType dtype) {
  const double size = std::abs(x);
  const Int bits =
      dtype == DType::f64 ? std::bit_cast<Int>(size) : std::bit_cast<std::int32_t>(static_cast<float>(size));
  return x < 0 ? -bits : bits;
}

// The key of the usual quiet NaN. It has few bits set, so it passes through a double unchanged.
Int nan_key(DType dtype) { return ordered_key(std::numeric_limits<double>::quiet_NaN(), dtype); }

Value ordered_keys(Builder& b, Value x, bool is_nan_least) {
  // In integers, since a device may take a subnormal number for zero.
  const Value bits = bitcast(b, x, x->dtype() == DType::f64 ? DType::i64 : DType::i32);
  const Value negated_size = sub(b, to_double(lowest_of(bits->dtype()), bits->dtype()), bits);
  const auto nan = static_cast<double>(nan_key(x->dtype()));
  return where(b, is_nan(b, x), is_nan_least ? -nan : nan, where(b, less(b, bits, 0), negated_size, bits));
}

Value apply_forest(Builder& b, Value keys, const Forest& forest, Scalar combine) {
  if (combine != Scalar::add) return gathered_forest(b, keys, forest, combine);
  return b.add(op::forest, {keys, constant(b, forest.nodes), constant(b, forest.trees), constant(b, forest.values)},
               {{"targets", forest.targets}});
}

Exprs sizes_of_forest(const Node& node) {
  const Value values = node.input(Forest::values_operand);
  return {node.input(Forest::trees_operand)->extent(0), values->extent(0), values->extent(1), node.extent(1)};
}

}  // namespace ferrule::ir
