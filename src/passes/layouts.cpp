#include "passes/layouts.hpp"

#include <algorithm>

#include "ops/algorithms.hpp"
#include "ops/blocks.hpp"
#include "ops/experts.hpp"
#include "ops/winograd.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

/// The axis of a view or a gather along which it walks its operand's innermost axis most finely.
std::optional<int> follow_index(const Node& node, int operand_innermost) {
  if (node.input(0)->rank() == 0) return std::nullopt;
  const Expr offset = offset_in(node.input(0)->shape(), operand_innermost, node.get<Exprs>("index"));
  const Exprs position = coordinates_of(node.shape());
  std::optional<int> best;
  double least = 0;
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (!offset.depends_on(position[axis])) continue;
    // Steps are measured from the start, and averaged over a few so that repeated elements count.
    constexpr Int steps = 4;
    Exprs moved(node.rank(), 0);
    const Expr start = sym::substitute(offset, sym::at(moved));
    moved[axis] = steps;
    const double step = std::abs(sym::estimate(sym::substitute(offset, sym::at(moved)) - start));
    if (best && step > least) continue;
    best = axis;
    least = step;
  }
  return best;
}

/// Whether a view repeats its operand along some whole axis.
bool is_broadcast(Value value) {
  const View how = view_of(value);
  return std::ranges::any_of(coordinates_of(how.shape), [&](Expr along) {
    return along != 0 && std::ranges::none_of(how.index, [&](Expr e) { return e.depends_on(along); });
  });
}

std::optional<int> follow_operands(const Node& node, const std::vector<Layout>& layouts) {
  if (node.is(op::view) || node.is(op::gather)) return follow_index(node, layouts[node.input(0)->id].innermost);
  if (!node.is(op::map) && !node.is(op::concat) && !node.is(op::reduce) && !node.is(op::cumulative))
    return std::nullopt;
  for (const Value input : node.inputs) {
    const int innermost = layouts[input->id].innermost;
    if (!input->uses_inputs || is_broadcast(input)) continue;
    if (innermost < node.rank() && !is_row_major(node.shape(), innermost)) return innermost;
  }
  return std::nullopt;
}

struct Ends {
  Expr least;
  Expr greatest;
};

/// Of an index over a shape. Nothing unless it moves by a step of known sign along each axis.
std::optional<Ends> ends_of(Expr index, const Shape& shape) {
  Exprs lowest(shape.size(), 0);
  Exprs highest = lowest;
  for (std::size_t axis = 0; const Expr& along : coordinates_of(shape)) {
    const auto stride = sym::stride_along(index, along);
    const bool rises = stride && sym::known_nonnegative(*stride);
    if (!rises && !(stride && sym::known_at_most(*stride, 0))) return std::nullopt;
    (rises ? highest : lowest)[axis] = shape[axis] - 1;
    ++axis;
  }
  return Ends{sym::substitute(index, sym::at(lowest)), sym::substitute(index, sym::at(highest))};
}

/// The half-precision type that an f32 value was only widened and moved from, or else f32.
DType exact_type_of(Value value) {
  while (value->is(op::contiguous) || (value->is(op::view) && view_of(value).fill == 0)) value = value->input(0);
  if (is_map(value, Scalar::cast)) value = value->input(0);
  return is_half(value->dtype()) ? value->dtype() : DType::f32;
}

/// What must not be stored in a narrower type: an algorithm's result, and the boxes that are compared.
Values kept_exact_by(const Node& node) {
  if (!is_algorithm(node)) return {};
  Values values{&node};
  if (node.is(op::suppress) && node.input(0)->is(op::gather)) values.push_back(viewed(node.input(0)->input(0)));
  return values;
}

}  // namespace

Exprs in_memory_order(Exprs list, int innermost) {
  if (!list.empty()) std::rotate(list.begin() + innermost, list.begin() + innermost + 1, list.end());
  return list;
}

Expr offset_in(const Shape& shape, int innermost, const Exprs& position) {
  return flatten(in_memory_order(position, innermost), in_memory_order(shape, innermost));
}

bool is_row_major(const Shape& shape, int innermost) {
  return shape.empty() || shape[innermost] == 1 || sym::product(std::span(shape).subspan(innermost + 1)) == 1;
}

bool is_product(const Node& node) {
  return node.is(op::contract) || node.is(op::winograd) || node.is(op::linear) || node.is(op::expert_product);
}

bool has_outer_depth(const Node& node, const Traits& traits) {
  if (!node.find<Int>("depth_is_outer") || !traits.takes_outer_depth || multiplies_codes(node) ||
      node.rank() <= node.get<Int>("batch_axes") + 1) {
    return false;
  }
  const DType storage = traits.activation_storage(traits.type_of(node, false));
  // Padding these axes would change the result's shape.
  const Int piece = traits.piece_of(storage);
  return traits.takes_outer_depth(storage) && node.extent(-1).divisor() % piece == 0 &&
         node.extent(-2).divisor() % piece == 0;
}

Expr row_count(const Node& product) {
  return sym::product(part(product.shape(), product.get<Int>("batch_axes"), product.rank() - 1));
}

bool is_unpacked(const Node& node, const Traits& traits) {
  // With more, one packing for all the rows costs less than one for each block of them.
  constexpr Int most_rows = 528;
  if (!traits.packs_as_it_goes || !node.is(op::contract) || multiplies_codes(node) || node.get<Int>("depth") != 1 ||
      has_outer_depth(node, traits))
    return false;
  // An operand's guards can only give zeros.
  if (view_of(node.input(1)).fill != 0) return false;
  // What a kernel computes can be stored packed at no cost.
  return node.dtype() == DType::f64 ||
         (viewed(node.input(1))->op->is_external && row_count(node).range().low <= most_rows &&
          traits.activation_storage(traits.type_of(node, false)) == DType::f32);
}

std::optional<Padding> as_padding(const Shape& operand, View how) {
  const Exprs guards = how.guards;
  const auto take_guard = [&](Expr edge) {
    std::erase(how.guards, edge);
    return std::ranges::count(guards, edge) > 0;
  };
  Exprs before(operand.size(), 0);
  Exprs after(operand.size(), 0);
  for (std::size_t axis = 0; axis < operand.size(); ++axis) {
    const Expr read = how.index[axis];
    const Expr room = operand[axis] - 1 - read;
    const bool guards_start = take_guard(read);
    const bool guards_end = take_guard(room);
    // Where another axis's guard fails, this index may be anything.
    const bool moves_with_a_guard = std::ranges::any_of(coordinates_of(how.shape), [&](Expr along) {
      return read.depends_on(along) && std::ranges::any_of(guards, [&](Expr e) { return e.depends_on(along); });
    });
    if (!guards_start && !guards_end && !moves_with_a_guard) continue;
    const auto ends = ends_of(read, how.shape);
    if (!ends) return std::nullopt;
    before[axis] = sym::max(-ends->least, 0);
    after[axis] = sym::max(ends->greatest + 1 - operand[axis], 0);
    how.index[axis] += before[axis];
  }
  return how.guards.empty() ? std::optional(Padding{before, after, how}) : std::nullopt;
}

std::vector<Streamed> streamed_operands(const Node& node, const Traits& traits) {
  const auto type = [&] { return traits.type_of(node, !is_product(node)); };
  const auto rows_of = [&](std::size_t position) {
    return Streamed{position, node.input(position)->rank() - 1, traits.activation_storage(type())};
  };
  // A back end that multiplies f16 as f32 widens a cache as it reads it, which saves a copy of it in each run.
  const auto keys_or_values = [&] {
    Streamed rows = rows_of(1);
    const Value source = viewed(node.input(1));
    const Value table = source->is(op::gather) ? viewed(source->input(0)) : source;
    const bool is_cache = table->is(op::input) || table->is(op::scatter);
    if (source->is(op::scaled_codes)) rows.storage = DType::i8;
    if (is_cache && traits.activation_storage(DType::f16) == DType::f32 && source->dtype() == DType::f16 &&
        rows.storage == DType::f32 && sym::mod(node.input(1)->extent(-1), traits.piece_of(DType::f16)) == 0)
      rows.storage = DType::f16;
    return rows;
  };
  if (node.is_static()) return {};
  if (node.is(op::scores)) return {rows_of(0), keys_or_values()};
  if (node.is(op::attend) && weighing_of(node) != Weighing::statistics) return {keys_or_values()};
  if (!is_product(node)) return {};
  if (has_outer_depth(node, traits)) return {{0, node.rank() - 2, rows_of(0).storage}, rows_of(1)};
  std::vector<Streamed> streams{rows_of(0)};
  if (layout_of(node) || is_unpacked(node, traits)) return streams;
  const Value rhs = node.input(1);
  const int axis = rhs->rank() - (traits.panel_for || node.find<Int>("rhs_depth_is_outer") ? 1 : 2);
  if (multiplies_codes(node)) return {{0, node.input(0)->rank() - 1, node.input(0)->dtype()}, {1, axis, rhs->dtype()}};
  const Value matrices = is_indexed(rhs) ? rhs->input(0) : rhs;
  const bool is_weight = viewed(matrices)->is_static();
  const DType storage = (is_weight ? traits.weight_storage : traits.activation_storage)(type());
  // Panels are widened as they are read, so weights that were half precision can stay so.
  streams.push_back(
      {1, axis, is_weight && traits.panel_for && storage == DType::f32 ? exact_type_of(matrices) : storage});
  return streams;
}

std::optional<int> layout_for_streaming(Value operand, int axis) {
  const Value source = viewed(operand);
  const View how = view_of(operand);
  const Expr along = sym::coordinate(axis, operand->extent(axis));
  if (source->rank() == 0 || (!how.guards.empty() && (how.fill != 0 || !operand->extent(axis).constant())) ||
      std::ranges::any_of(how.guards, [&](Expr guard) { return guard.depends_on(along); })) {
    return std::nullopt;
  }
  for (int innermost = source->rank() - 1; innermost >= 0; --innermost) {
    if (along == 0 || sym::stride_along(offset_in(source->shape(), innermost, how.index), along) == 1) return innermost;
  }
  return std::nullopt;
}

std::vector<bool> fixed_in_memory(const Graph& graph) {
  std::vector<bool> is_fixed;
  for (const Node& node : graph.nodes()) {
    is_fixed.push_back(node.op->is_external || node.is(op::contiguous) || node.is_static() || is_algorithm(node));
    if (!node.op->is_external) continue;
    for (const Value input : node.inputs) is_fixed[input->id] = true;
  }
  for (const Value result : graph.results()) is_fixed[result->id] = true;
  return is_fixed;
}

std::vector<bool> wide_residuals(const Graph& graph, const Traits& traits) {
  std::vector<bool> is_residual(graph.nodes().size());
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend() && traits.keeps_residuals_wide; ++node) {
    const Value terms = node->is(op::reduce) ? node->input(0) : &*node;
    const bool sums_squares = node->is(op::reduce) && is_map(terms, Scalar::mul) && terms->input(0) == terms->input(1);
    const bool passes_on = is_map(terms, Scalar::add) || is_map(terms, Scalar::sub) || terms->find<Exprs>("inverse");
    if (!sums_squares && !(is_residual[node->id] && passes_on && !node->is(op::reduce))) continue;
    for (const Value input : terms->inputs) is_residual[input->id] = input->dtype() == DType::f32;
  }
  return is_residual;
}

std::vector<Layout> choose_layouts(const Graph& graph, const Traits& traits) {
  std::vector<Layout> layouts;
  for (const bool is_wide : wide_residuals(graph, traits))
    layouts.push_back({.storage = is_wide ? std::optional(DType::f32) : std::nullopt});
  std::vector<std::optional<int>> demanded(layouts.size());
  for (const Node& node : graph.nodes()) {
    for (const auto& [position, axis, storage] : streamed_operands(node, traits)) {
      const Value operand =
          node.input(position)->is(op::scaled_codes) ? node.input(position)->input(0) : node.input(position);
      const Value read = is_indexed(operand) ? operand->input(0) : operand;
      const int id = viewed(read)->id;
      layouts[id].storage = storage;
      demanded[id] = layout_for_streaming(read, axis + read->rank() - operand->rank());
    }
    for (const Value value : kept_exact_by(node)) {
      if (!layouts[value->id].storage) layouts[value->id].storage = value->dtype();
    }
    if (!node.op->is_external) continue;
    for (const Value value : joined(node.inputs, {&node})) layouts[value->id].storage = value->dtype();
  }
  const std::vector<bool> is_fixed = fixed_in_memory(graph);
  for (const Node& node : graph.nodes()) {
    std::optional<int> chosen;
    if (!is_fixed[node.id]) chosen = demanded[node.id] ? demanded[node.id] : follow_operands(node, layouts);
    layouts[node.id].innermost = chosen.value_or(std::max(node.rank() - 1, 0));
  }
  return layouts;
}

}  // namespace ferrule::passes
