#include "passes/images.hpp"

#include <algorithm>
#include <map>

#include "ops/convolution.hpp"
#include "ops/rules.hpp"
#include "ops/training.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

constexpr int channel_axis = 1;
// The buffer is filled with zeros first, which a shorter chain does not repay.
constexpr std::size_t shortest_chain = 4;

/// How many of the pieces of `next` make up all of `last`, or 0.
std::size_t shared_pieces(const Node& last, const Node& next) {
  if (next.input(0) == &last) return 1;
  const bool is_prefix = last.inputs.size() < next.inputs.size() &&
                         std::ranges::equal(last.inputs, std::span(next.inputs).first(last.inputs.size()));
  return is_prefix ? last.inputs.size() : 0;
}

/// Concats of channels, each of which starts with the one before it, and is not read after the next.
std::vector<Values> chains_in(const Graph& graph) {
  const std::vector<bool> is_image = from_convolutions(graph);
  std::vector<int> last_reader(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    for (const Value input : node.inputs) last_reader[viewed(input)->id] = node.id;
  }
  for (const Value result : graph.results()) last_reader[viewed(result)->id] = INT32_MAX;
  std::vector<Values> chains;
  for (const Node& node : graph.nodes()) {
    if (!node.is(op::concat) || !is_image[node.id] || node.get<Int>("axis") != channel_axis || node.is_static())
      continue;
    const auto chain = std::ranges::find_if(chains, [&](const Values& links) {
      return last_reader[links.back()->id] <= node.id && shared_pieces(*links.back(), node) > 0;
    });
    (chain == chains.end() ? chains.emplace_back() : *chain).push_back(&node);
  }
  std::erase_if(chains, [](const Values& links) { return links.size() < shortest_chain; });
  return chains;
}

}  // namespace

std::vector<bool> from_convolutions(const Graph& graph) {
  std::vector<bool> is_image;
  for (const Node& node : graph.nodes()) {
    const auto passes_on = [&](Value input) { return is_image[input->id] && input->rank() == node.rank(); };
    bool follows = std::ranges::any_of(node.inputs, passes_on);
    if (node.is(op::view) && node.rank() > 2 && node.input(0)->rank() > 2) {
      const Exprs index = view_of(&node).index;
      const Exprs at = coordinates_of(node.shape());
      follows = is_image[node.input(0)->id] && index[1].depends_on(at[1]) && index.back().depends_on(at.back());
    }
    is_image.push_back(node.is(op::conv) || node.is(op::overlap_add) || follows);
  }
  return is_image;
}

Graph grow_concats(const Graph& graph) {
  struct Link {
    Value before;
    Value last;
  };
  std::map<Value, Link> links;
  for (const Values& chain : chains_in(graph)) {
    for (Value before = nullptr; const Value link : chain) links[link] = {std::exchange(before, link), chain.back()};
  }
  if (links.empty()) return graph;

  // For each chain, with the channels last. A scatter whose data is not read again writes in place.
  std::map<Value, Value> buffers;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& pieces) -> Value {
    if (!links.contains(&old)) return nullptr;
    const auto [before, last] = links.at(&old);
    Value& buffer = buffers[last];
    if (!before) buffer = move_axis(b, full(b, last->shape(), 0, old.dtype()), channel_axis, -1);
    Expr filled = before ? before->extent(channel_axis) : 0;
    for (const Value piece : std::span(pieces).subspan(before ? shared_pieces(*before, old) : 0)) {
      const Value pixels = move_axis(b, piece, channel_axis, -1);
      Exprs index = coordinates_of(pixels->shape());
      index.back() += std::exchange(filled, filled + pixels->extent(-1));
      buffer = b.add(op::scatter, {buffer, pixels},
                     {{"shape", pixels->shape()}, {"extents", Exprs{}}, {"index", index}, {"is_concat", Int{1}}});
    }
    const Shape shape = joined(part(buffer->shape(), 0, old.rank() - 1), {filled});
    return move_axis(b, view(b, buffer, {.shape = shape, .index = coordinates_of(shape)}), -1, channel_axis);
  });
}

}  // namespace ferrule::passes
