#include "ops/winograd.hpp"

#include <algorithm>

#include "ops/rules.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// The transforms work on whole vectors of channels, and with few channels they cost more than they save.
constexpr Int channel_multiple = 16;
constexpr Int min_channels = 32;
// A core multiplies about this many times while one weight arrives from memory.
constexpr double multiplications_per_weight = 15;
constexpr double multiplications_per_transformed_weight = 170;
constexpr double usual_batch = 8;

/// The tile that is fastest for one image, or 0 for a direct convolution. Larger tiles multiply less, but have more
/// weights to read, and waste more at the image's edge.
Int best_tile(const Node& conv) {
  // Weights that change, as in training, are transformed in each run, which a whole batch must pay for.
  const double changes = conv.input(1)->is_static() ? 0
                                                    : multiplications_per_transformed_weight /
                                                          std::clamp(sym::estimate(conv.extent(0)), 1.0, usual_batch);
  const auto cost = [&](Int tile) {
    const double tiles = sym::estimate(sym::ceil_div(conv.extent(2), tile) * sym::ceil_div(conv.extent(3), tile));
    const double transforms =
        tile == 1 ? 0 : 24 / sym::estimate(conv.input(1)->extent(0)) + 24 / sym::estimate(conv.input(1)->extent(1));
    return static_cast<double>((tile + 2) * (tile + 2)) *
           (std::max(tiles * (1 + transforms), multiplications_per_weight) + (tile == 1 ? 0 : changes));
  };
  const Int tile = cost(4) < cost(2) ? 4 : 2;
  return cost(tile) < cost(1) ? tile : 0;
}

bool is_candidate(const Node& node) {
  if (!node.is(op::conv) || node.dtype() != DType::f32 || node.is_static() || !fixed_sizes(node.input(1)->shape()))
    return false;
  if (std::ranges::all_of(node.inputs, is_quantized)) return false;
  const Ints sizes = *fixed_sizes(node.input(1)->shape());
  return sizes == Ints{sizes[0], sizes[1], 3, 3} && std::min(sizes[0], sizes[1]) >= min_channels &&
         sizes[1] % channel_multiple == 0 && node.get<Int>("groups") == 1 && node.get<Ints>("strides") == Ints{1, 1} &&
         node.get<Ints>("dilations") == Ints{1, 1};
}

}  // namespace

Graph use_winograd(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes(), is_candidate)) return graph;
  return rewrite(graph, [](Builder& b, const Node& old, const Values& inputs) {
    const Int tile = is_candidate(old) ? best_tile(old) : 0;
    return tile > 0 ? winograd_conv(b, old, inputs[0], inputs[1], tile) : nullptr;
  });
}

}  // namespace ferrule::passes
