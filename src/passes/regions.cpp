// concat(f(x[0:n]), f(x[n:2n]), ...) -> f(x), and the switches that keep the parts of a region apart.
#include <algorithm>
#include <map>

#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

constexpr std::size_t max_slices = 64;
constexpr std::size_t max_chain = 256;

bool is_resize(Value value) {
  if (!value->is(op::view) || value->rank() != 4 || viewed(value)->rank() != 4 || !value->uses_inputs) return false;
  const Exprs at = coordinates_of(value->shape());
  const Exprs index = view_of(value).index;
  return at[3] != 0 && index[2] == sym::floor_div(at[2], 2) && index[3] == sym::floor_div(at[3], 2);
}

/// Builds one chain that does the work of the concatenated ones.
class ChainMerger {
 public:
  ChainMerger(Builder& b, const Node& concat, const Values& pieces)
      : b_(b),
        shape_(concat.shape()),
        in_slice_(coordinates_of(shape_)),
        slice_(sym::floor_div(in_slice_[0], pieces[0]->extent(0))) {
    in_slice_[0] = sym::mod(in_slice_[0], pieces[0]->extent(0));
  }

  /// `nodes` are the same step of each chain. Null if they differ.
  Value merged(const Values& nodes) {
    if (done_.contains(nodes)) return done_[nodes];
    if (done_.size() == max_chain) return nullptr;
    done_[nodes] = nullptr;
    const Value first = nodes.front();
    const auto all = [&](auto holds) { return std::ranges::all_of(nodes, holds); };
    if (all([&](Value node) { return node == first; }))
      return done_[nodes] = view(b_, first, {.shape = shape_, .index = in_slice_});
    if (all([&](Value node) {
          return node->is(op::view) && node->inputs == first->inputs && node->type == first->type;
        })) {
      return done_[nodes] = merged_slices(nodes);
    }
    if (!first->is(op::map) ||
        !all([&](Value node) { return is_map(node, first->get<Scalar>("op")) && node->type == first->type; }))
      return nullptr;
    Values inputs;
    for (std::size_t i = 0; i < first->inputs.size(); ++i) {
      Values operands;
      for (const Value node : nodes) operands.push_back(node->input(i));
      if (!inputs.emplace_back(merged(operands))) return nullptr;
    }
    b_.set_source(first->source);
    return done_[nodes] = b_.add(op::map, inputs, first->attributes);
  }

  bool has_prologue = false;

 private:
  /// The views must step evenly through their operand, in the order of the concatenation.
  Value merged_slices(const Values& views) {
    Exprs index = view_of(views[0]).index;
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      const Expr step = view_of(views[1]).index[axis] - index[axis];
      for (Int slice = 0; slice < std::ssize(views); ++slice) {
        const View how = view_of(views[slice]);
        if (!how.guards.empty() || how.index[axis] != index[axis] + step * slice) return nullptr;
      }
      index[axis] = sym::recombine(sym::substitute(index[axis], sym::at(in_slice_)) +
                                   sym::substitute(step, sym::at(in_slice_)) * slice_);
    }
    has_prologue |= is_resize(views[0]);
    return view(b_, viewed(views[0]), {.shape = shape_, .index = index});
  }

  Builder& b_;
  Shape shape_;
  Exprs in_slice_;
  Expr slice_;
  std::map<Values, Value> done_;
};

// Each piece of any concat is written in place, so a batch region of several launches needs no rewrite.
Value batch_region(Builder& b, const Node& old, Values pieces, const FusionOptions& options) {
  if (old.get<Int>("axis") != 0 || pieces.size() < 2 || pieces[0] == pieces[1] || !pieces[0]->is(op::map) ||
      pieces[0]->elements() == 0)
    return nullptr;
  ChainMerger merger(b, old, pieces);
  const Value merged = merger.merged(pieces);
  b.set_source(old.source);
  if (!merged) return nullptr;
  if (options.batch_regions)
    return options.batch_single_kernel && !merger.has_prologue && pieces.size() <= max_slices ? merged : nullptr;
  for (Value& piece : pieces) piece = contiguous(b, piece);
  return concat(b, pieces, 0);
}

}  // namespace

Graph form_regions(const Graph& graph, const FusionOptions& options) {
  const auto applies = [&](const Node& node) {
    return (node.is(op::concat) && node.uses_inputs) || (!options.region_prologue && is_resize(&node));
  };
  if (std::ranges::none_of(graph.nodes(), applies)) return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!applies(old)) return nullptr;
    return old.is(op::concat) ? batch_region(b, old, inputs, options)
                              : contiguous(b, b.add(op::view, inputs, old.attributes));
  });
}

}  // namespace ferrule::passes
