#include <algorithm>
#include <map>

#include "ops/blocks.hpp"
#include "ops/experts.hpp"
#include "ops/movement.hpp"
#include "passes/layouts.hpp"
#include "passes/lookups.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// With fewer channels than this, a window's rows are padded in memory, so that a whole row of taps is one run.
constexpr Int few_channels = 16;
// So few rows or columns of a product are summed as a plain reduction.
constexpr Int few_lines = 4;
// With fewer terms, adding up the lanes costs more than the idle ones do.
constexpr Int least_dot_terms = 64;
// With more, each key is read so often that copying it costs less than looking it up each time.
constexpr Int few_queries = 16;

Value padded_to(Builder& b, Value x, int axis, Expr extent) {
  return extent == x->extent(axis) ? x : pad_axis(b, x, axis, 0, extent - x->extent(axis));
}

/// A copy of `x` in which `axis` is innermost.
Value copied(Builder& b, Value x, int axis) {
  return move_axis(b, b.add(op::contiguous, {move_axis(b, x, axis, -1)}), -1, axis);
}

Value packed_in_panels(Builder& b, Value rhs, Int batch_axes, const Panel& panel) {
  const int last = rhs->rank() - 1;
  rhs = padded_to(b, rhs, last - 1, sym::round_up(rhs->extent(last - 1), panel.group));
  // Axes along which the matrix repeats are stored once.
  Shape distinct = rhs->shape();
  const View how = view_of(rhs);
  const Exprs position = coordinates_of(distinct);
  for (int axis = 0; axis < batch_axes; ++axis) {
    const auto moves = [&](Expr e) { return e.depends_on(position[axis]); };
    if (std::ranges::none_of(joined(how.index, how.guards), moves)) distinct[axis] = 1;
  }
  const Shape batch = part(distinct, 0, batch_axes);
  const Shape depth = part(distinct, batch_axes, last);
  const Expr panels = sym::ceil_div(distinct[last], panel.width);
  Value x = view(b, rhs, {.shape = distinct, .index = coordinates_of(distinct)});
  x = padded_to(b, x, last, panels * panel.width);
  // Splitting the last axis of the depth spares the packing kernel its divisions, unless the whole needs padding.
  Shape groups = depth;
  groups.back() = sym::floor_div(groups.back(), panel.group);
  if (sym::product(groups).divisor() % panel.steps != 0) {
    groups = {sym::round_up(sym::product(groups), panel.steps)};
    x = reshape(b, x, joined(batch, {sym::product(depth), x->extent(-1)}));
    x = padded_to(b, x, static_cast<int>(batch_axes), groups[0] * panel.group);
  }
  x = reshape(b, x, joined(joined(batch, groups), {panel.group, panels, panel.width}));
  x = move_axis(b, move_axis(b, x, -2, batch_axes), -2, -1);
  const Value stored =
      reshape(b, b.add(op::contiguous, {x}), joined(batch, {panels, sym::product(groups), panel.width, panel.group}));
  const Expr term = flatten(part(position, batch_axes, last), depth);
  const Exprs within =
      joined(coordinates_of(batch), {sym::floor_div(position[last], panel.width), sym::floor_div(term, panel.group),
                                     sym::mod(position[last], panel.width), sym::mod(term, panel.group)});
  const Exprs index = sym::substitute(view_of(stored).index, sym::at(within));
  return b.add(op::view, {viewed(stored)}, {{"shape", rhs->shape()}, {"index", index}, {"guards", Exprs{}}});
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
  return b.add(op::reduce, {mul(b, cast(b, left, product.dtype()), cast(b, right, product.dtype()))},
               {{"op", Scalar::add}, {"depth", depth}, {"is_product", Int{1}}});
}

/// Whether a product reads each element of a changing right operand so seldom that any copy would cost more than the
/// arithmetic.
bool has_few_rows(const Node& node, const Traits& traits) {
  if (!node.is(op::contract) || multiplies_codes(node) || node.get<Int>("depth") != 1 ||
      !viewed(node.input(1))->op->is_external)
    return false;
  return row_count(node).range().high <= (traits.panel_for ? few_lines : 1);
}

/// Whether a batch has matrices so small that a GPU's block for each would mostly idle.
bool has_tiny_matrices(const Node& node, const Traits& traits) {
  constexpr Int most_results = 64;
  constexpr Int most_terms = 4096;
  if (!node.is(op::contract) || multiplies_codes(node) || traits.panel_for || node.get<Int>("batch_axes") == 0)
    return false;
  const Int batch_axes = node.get<Int>("batch_axes");
  const Expr terms = row_count(node) * sym::product(part(node.input(1)->shape(), batch_axes, node.input(1)->rank()));
  return (row_count(node) * node.extent(-1)).range().high <= most_results && terms.range().high <= most_terms &&
         sym::product(part(node.shape(), 0, batch_axes)) != 1;
}

/// Whether most lanes of a tile would idle. Tensor cores have those to spare.
bool has_few_columns(const Node& node, const Traits& traits) {
  if (!node.is(op::contract) || multiplies_codes(node)) return false;
  // On a GPU, a small product such as a classifier's last layer would have a few tiles, each with a long walk.
  constexpr Int narrowest_tile = 16;
  constexpr Int few_multiplications = 1 << 21;
  const Expr terms = sym::product(node.input(0)->shape());
  const bool is_small = !traits.panel_for && (terms * node.extent(-1)).range().high <= few_multiplications;
  return node.extent(-1).range().high <= (is_small ? narrowest_tile : few_lines) &&
         size_of(traits.activation_storage(traits.type_of(node, false))) >= 4 && !node.find<Int>("depth_is_outer") &&
         sym::estimate(node.input(0)->extent(-1)) >= few_channels &&
         sym::estimate(sym::product(part(node.input(0)->shape(), node.rank() - 1, node.input(0)->rank()))) >=
             least_dot_terms;
}

/// The values that some heavy op streams row by row.
std::vector<bool> streamed_by_rows(const Graph& graph, const Traits& traits) {
  std::vector<bool> is_streamed(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    for (const Streamed& stream : streamed_operands(node, traits)) {
      const Value source = viewed(node.input(stream.position));
      const auto innermost = layout_for_streaming(node.input(stream.position), stream.axis);
      if (stream.position == 0 && innermost && is_row_major(source->shape(), *innermost))
        is_streamed[source->id] = true;
    }
  }
  return is_streamed;
}

class Arranger {
 public:
  Arranger(const Graph& graph, const Traits& traits)
      : traits_(traits),
        was_fixed_(fixed_in_memory(graph)),
        was_wide_(wide_residuals(graph, traits)),
        was_read_by_rows_(streamed_by_rows(graph, traits)) {
    for (const Node& node : graph.nodes()) {
      if (!node.is(op::attend)) continue;
      for (const Value scores : scores_under(node.input(0))) attention_of_[scores] = &node;
    }
  }

  Value visit(Builder& b, const Node& old, Values inputs) {
    const bool is_moved = !inputs.empty() && old.is(op::view) && moved_.contains(inputs[0]);
    for (Value& input : inputs) input = moved_.contains(input) ? moved_.at(input) : input;
    const Value value = is_moved ? view(b, inputs[0], view_of(&old)) : arranged(b, old, std::move(inputs));
    if (was_fixed_[old.id]) fixed_.insert(value);
    if (was_wide_[old.id]) wide_.insert(value);
    if (was_read_by_rows_[old.id]) read_by_rows_.insert(value);
    return value;
  }

 private:
  bool is_native(const Node& product) const {
    const std::pair operands(product.input(0)->dtype(), product.input(1)->dtype());
    if (product.dtype() == DType::f64) return !traits_.panel_for || is_unpacked(product, traits_);
    if (!multiplies_codes(product)) return is_float(product.dtype());
    if (is_float(product.dtype())) return traits_.multiplies_f8;
    const bool is_small = operands == std::pair(DType::u8, DType::i8) && product.find<Int>("rhs_is_small");
    return operands == traits_.integer_operands || (is_small && traits_.multiplies_small_bytes);
  }

  Value arranged(Builder& b, const Node& old, Values inputs) {
    if (old.is_static() || inputs.empty()) return b.add(*old.op, inputs, old.attributes);
    if (old.is(op::contract) && (!is_native(old) || traits_.is_decomposed(old)))
      return as_reduction(b, old, inputs[0], inputs[1]);
    if (has_few_rows(old, traits_) || has_tiny_matrices(old, traits_))
      return as_reduction(b, old, inputs[0], inputs[1]);
    if (has_few_columns(old, traits_)) {
      const int depth = old.input(1)->rank() - 2;
      return as_reduction(b, old, inputs[0], inputs[1]->is_static() ? copied(b, inputs[1], depth) : inputs[1]);
    }
    if (lie_across_depth(old, inputs)) {
      const Attributes hinted = joined(old.attributes, {{"depth_is_outer", Int{1}}});
      return arranged(b, *b.add(op::contract, inputs, hinted), inputs);
    }
    std::vector<Streamed> streams = streamed_operands(old, traits_);
    const Int matrix_axes = old.is(op::contract) ? old.get<Int>("batch_axes") : Int{old.is(op::expert_product)};
    const bool is_outer = has_outer_depth(old, traits_);
    const bool is_rhs_outer = !is_outer && inputs.size() == 2 && can_stay_across_depth(old, inputs[1], -1) &&
                              is_settled(inputs[1]) &&
                              inputs[1]->extent(-2).divisor() % traits_.piece_of(streams[1].storage) == 0;
    if (is_rhs_outer) streams[1].axis = inputs[1]->rank() - 1;
    for (const auto& [position, axis, storage] : streams) {
      Value& operand = inputs[position];
      std::optional<Panel> panel;
      if (is_product(old) && position == 1 && traits_.panel_for && !is_outer)
        panel = traits_.panel_for(streams[0].storage, static_cast<Int>(sym::estimate(old.extent(-1))));
      const Value indexed = position == 1 && !is_outer ? as_indexed(b, old, operand, axis, storage, panel) : nullptr;
      if (indexed) {
        operand = indexed;
      } else if (panel) {
        operand = packed_in_panels(b, operand, matrix_axes, *panel);
      } else {
        // Only a product's left operand may have guards.
        const bool may_have_guards =
            is_product(old) && !old.is(op::linear) && !old.is(op::expert_product) && position == 0;
        if (!may_have_guards && !view_of(operand).guards.empty()) operand = copied(b, operand, axis);
        // A copy of a convolution's weights has all the taps of a column together, so that it is a plain matrix.
        const int columns = old.is(op::contract) && position == 1 && axis < operand->rank() - 1 && !traits_.panel_for
                                ? static_cast<int>(old.get<Int>("batch_axes"))
                                : -1;
        operand = columns < 0 || columns == axis
                      ? streamable(b, operand, axis, storage)
                      : move_axis(b, streamable(b, move_axis(b, operand, -1, columns), axis + 1, storage), columns, -1);
      }
    }
    Attributes attributes = old.attributes;
    std::erase_if(attributes, [&](const auto& attribute) {
      return attribute.first == "is_unpacked" || (attribute.first == "depth_is_outer" && !is_outer);
    });
    if (is_unpacked(old, traits_)) attributes.emplace_back("is_unpacked", Int{1});
    if (is_rhs_outer) attributes.emplace_back("rhs_depth_is_outer", Int{1});
    const Value result = b.add(*old.op, inputs, attributes);
    if (!old.is(op::attend) || result->extent(-1) == old.extent(-1)) return result;
    // The values were padded to whole pieces.
    return b.add(op::contiguous, {padded_to(b, result, old.rank() - 1, old.extent(-1))});
  }

  /// Whether a product's operand changes from run to run, and in row-major memory runs along `axis`, which is not of
  /// the depth. A back end that packs its operands anyway gains nothing by that.
  bool can_stay_across_depth(const Node& product, Value operand, int axis) const {
    if (!product.is(op::contract) || multiplies_codes(product) || traits_.panel_for || !traits_.takes_outer_depth)
      return false;
    const DType storage = traits_.activation_storage(traits_.type_of(product, false));
    const Value source = viewed(operand);
    const auto innermost = layout_for_streaming(operand, checked_axis(axis, operand->rank()));
    return traits_.takes_outer_depth(storage) && !source->is_static() && innermost &&
           is_row_major(source->shape(), *innermost) &&
           operand->extent(axis).divisor() % traits_.piece_of(storage) == 0;
  }

  /// Whether what an operand views is row-major, or best so, whatever this reader wants.
  bool is_settled(Value operand) const {
    const Value source = viewed(operand);
    return read_by_rows_.contains(source) || fixed_.contains(source) ||
           (is_map(source, Scalar::cast) && fixed_.contains(source->input(0)));
  }

  /// Whether a product lacks the hint that its depth is outermost, though it is, as in a gradient that PyTorch derived.
  bool lie_across_depth(const Node& product, const Values& operands) const {
    return can_stay_across_depth(product, operands.back(), -1) && !product.find<Int>("depth_is_outer") &&
           product.rank() > product.get<Int>("batch_axes") + 1 &&
           can_stay_across_depth(product, operands[0], product.rank() - 2) &&
           // An image counts as row-major with its channels outermost, which is not how it is best stored.
           (is_settled(operands[0]) || (viewed(operands[0])->rank() == 2 && is_settled(operands[1])));
  }

  /// Of `scores`, or of the `attend` above them.
  bool reads_codes(const Node& heavy) const {
    if (heavy.is(op::scores) && !attention_of_.contains(&heavy)) return false;
    const Node& attend = heavy.is(op::attend) ? heavy : *attention_of_.at(&heavy);
    const Values scores = scores_under(attend.input(0));
    if (scores.size() != 1 || weighing_of(attend) != Weighing::softmax || !traits_.attends_to_codes) return false;
    const auto sizes = fixed_sizes(Shape{attend.extent(-2), scores.front()->input(0)->extent(-1), attend.extent(-1)});
    return sizes && traits_.attends_to_codes(traits_.activation_storage(traits_.type_of(attend, true)), (*sizes)[0],
                                             (*sizes)[1], (*sizes)[2]);
  }

  /// Where the right operand of a product, or the keys or values of attention, are rows of a table, as the weights of
  /// experts and the pages of a cache are. Null unless they can be read from there with no copy in each run.
  Value as_indexed(Builder& b, const Node& heavy, Value operand, int axis, DType storage,
                   const std::optional<Panel>& panel) {
    const bool is_attention = heavy.is(op::scores) || heavy.is(op::attend);
    if (is_attention ? heavy.extent(-2).range().high > few_queries : !heavy.is(op::contract)) return nullptr;
    if (is_attention && reads_codes(heavy)) {
      if (const Value codes = as_scaled_codes(b, operand)) return codes;
    }
    const int outer_axes = is_attention ? axis : static_cast<int>(heavy.get<Int>("batch_axes"));
    const std::optional<Lookup> lookup = as_lookup(b, operand, outer_axes);
    if (!lookup || lookup->indices.empty() || operand->elements() == 0) return nullptr;
    const Value table = lookup->table;
    const int variables = table->rank() - operand->rank();
    const bool is_arranged_once =
        table->is_static() && sym::known_at_most(table->elements(), viewed(table)->elements());
    if (panel) {
      if (!is_arranged_once) return nullptr;
      return indexed_operand(b, *lookup, packed_in_panels(b, table, variables + outer_axes, *panel), outer_axes);
    }
    const Value streamed = streamable(b, table, variables + axis, storage);
    return streamed == table || is_arranged_once ? indexed_operand(b, *lookup, streamed, outer_axes) : nullptr;
  }

  /// Records what `source` must look like in memory, unless that is settled otherwise.
  bool claim(Value source, int innermost, DType storage) {
    const bool is_fixed = fixed_.contains(source) || source->is(op::contiguous);
    if (source->is_static() || source->is(op::view)) return false;
    // Where readers disagree, one gets a copy anyway, and the producer may as well write its rows.
    if ((is_fixed || read_by_rows_.contains(source)) && !is_row_major(source->shape(), innermost)) return false;
    if ((is_fixed || wide_.contains(source)) && storage != source->dtype()) return false;
    const std::pair wanted(innermost, storage);
    return claims_.emplace(source, wanted).first->second == wanted;
  }

  /// Attention writes its heads side by side for the product after it. Later readers then use that one copy too.
  Value moved(Builder& b, Value operand, Value copy) {
    if (const auto inverse = view_of(operand).inverse)
      moved_.emplace(viewed(operand), view(b, copy, {.shape = viewed(operand)->shape(), .index = *inverse}));
    return copy;
  }

  /// Pads `axis` with zeros to a whole number of aligned pieces.
  Value streamable(Builder& b, Value operand, int axis, DType storage) {
    const Int piece = traits_.piece_of(storage);
    const Expr extent = operand->extent(axis);
    const Expr padded = sym::round_up(extent, piece);
    const auto plain_copy = [&] { return copied(b, padded_to(b, operand, axis, padded), axis); };
    const auto innermost = layout_for_streaming(operand, axis);
    if (!innermost && padded == extent && viewed(operand)->is(op::attend)) return moved(b, operand, plain_copy());
    if (!innermost || viewed(operand)->is_static()) return plain_copy();

    const Value source = viewed(operand);
    View how = view_of(operand);
    const Expr along = sym::coordinate(axis, extent);
    const Expr row_start = offset_in(source->shape(), *innermost, how.index) - along;
    const bool is_aligned = padded == extent && row_start.divisor() % piece == 0;
    // A window in three dimensions has so many taps that the copy pays for a full vector of channels too.
    const Int most_channels = how.guards.size() > 4 ? few_channels : few_channels - 1;
    const bool joins_taps = traits_.panel_for && !how.guards.empty() && extent.range().high <= most_channels;
    const auto padding = joins_taps ? as_padding(source->shape(), how) : std::nullopt;
    if (is_aligned && !padding) {
      return claim(source, *innermost, storage) ? operand : view(b, copied(b, source, *innermost), how);
    }
    // Padding the source is cheaper than padding a view of overlapping windows.
    const Exprs none(source->rank(), 0);
    auto [before, after, windows] = padding.value_or(Padding{none, none, how});
    if (is_aligned && piece == 1) {
      // Padding an axis of size 1 changes which layouts will do.
      const Value edged = pad(b, source, before, after);
      const auto layout = layout_for_streaming(view(b, contiguous(b, edged), windows), axis);
      return layout ? view(b, copied(b, edged, *layout), windows) : plain_copy();
    }
    for (int whole = 0; whole < source->rank() && operand->is(op::view); ++whole) {
      const auto moves = [&](Expr e) { return e.depends_on(along); };
      if (how.index[whole] != along || source->extent(whole) != extent || std::ranges::count_if(how.index, moves) > 1)
        continue;
      windows.shape[axis] = padded;
      windows.index[whole] = sym::coordinate(axis, padded);
      windows.inverse.reset();
      after[whole] = padded - extent;
      return view(b, copied(b, pad(b, source, before, after), whole), windows);
    }
    return plain_copy();
  }

  const Traits& traits_;
  std::vector<bool> was_fixed_;
  std::vector<bool> was_wide_;
  std::vector<bool> was_read_by_rows_;
  std::set<Value> read_by_rows_;
  std::set<Value> fixed_;
  std::set<Value> wide_;
  std::map<Value, Value> attention_of_;
  std::map<Value, Value> moved_;
  std::map<Value, std::pair<int, DType>> claims_;
};

}  // namespace

Graph arrange_operands(const Graph& graph, const Traits& traits) {
  Arranger arranger(graph, traits);
  return rewrite(graph,
                 [&](Builder& b, const Node& old, const Values& inputs) { return arranger.visit(b, old, inputs); });
}

}  // namespace ferrule::passes
