// Group and instance norms, in pieces.
//
// As one row kernel, such a norm would give a whole group to one thread or one block of a GPU. After a convolution,
// whose channels are innermost, it would also use a few bytes of each cache line. So one kernel takes the sums of short
// runs of pixels, for each channel, in whichever layout they have. A small one joins those by Chan's formula, and what
// is left is elementwise.
#include <algorithm>

#include "ops/rules.hpp"
#include "ops/shorthand.hpp"
#include "ops/training.hpp"
#include "passes/images.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// A run is summed in one walk, relative to its first element. That loses at most this factor to cancellation.
constexpr Int usual_run = 64;
constexpr Int long_row = 1 << 15;

/// A norm's operand as [batch, channels, positions...], with so many channels in each row.
struct Groups {
  Value image;
  Int channels;
};

std::optional<Groups> groups_of(const Node& norm, Value x) {
  const View how = view_of(x);
  const Value source = viewed(x);
  const bool is_reshape =
      how.guards.empty() && source->elements() == x->elements() && source->rank() > 2 &&
      sym::recombine(flatten(how.index, source->shape())) == flatten(coordinates_of(how.shape), how.shape);
  const Expr length = sym::product(axes_from(x, x->rank() - static_cast<int>(norm.get<Int>("depth"))));
  for (const Value image : {is_reshape ? source : x, x}) {
    if (image->rank() < 3) continue;
    const Expr pixels = sym::product(axes_from(image, 2));
    const Int channels = sym::floor_div(length, pixels).constant().value_or(0);
    if (channels > 0 && channels * pixels == length && image->extent(1).divisor() % channels == 0 &&
        sym::estimate(pixels) >= 2 * usual_run)
      return Groups{image, channels};
  }
  return std::nullopt;
}

/// Whether a norm's operand is a view, as [batch, groups, channels, positions...], of an image with channels last.
bool groups_last_axis(const Node& norm) {
  const Value x = norm.input(0);
  if (x->rank() < 4 || norm.get<Int>("depth") != x->rank() - 2 || x->extent(2).constant().value_or(0) < 2) return false;
  const View how = view_of(x);
  const Expr offset = flatten(how.index, viewed(x)->shape());
  return sym::stride_along(offset, coordinates_of(how.shape)[2]) == 1 &&
         sym::estimate(sym::product(axes_from(x, 3))) >= 2 * usual_run;
}

Groups with_groups_joined(Builder& b, Value x) {
  const Shape shape = joined({x->extent(0), x->extent(1) * x->extent(2)}, axes_from(x, 3));
  return {reshape(b, x, shape), *x->extent(2).constant()};
}

Int run_for(Expr pixels) {
  for (Int run = usual_run; run >= usual_run / 2; --run) {
    if (pixels.divisor() % run == 0) return run;
  }
  return usual_run;
}

/// The same node, which keeps its type under any storage policy.
Value kept_wide(Builder& b, Value x) {
  if (x->inputs.empty() || x->is(op::view) || x->find<Int>("stays_wide")) return x;
  return b.add(*x->op, x->inputs, joined(x->attributes, {{"stays_wide", Int{1}}}));
}

/// With `interleaves`, neighbouring pixels go to neighbouring runs.
Value normalized(Builder& b, const Groups& groups, double epsilon, bool interleaves) {
  const auto [image, width] = groups;
  const Shape channels = part(image->shape(), 0, 2);
  const Expr pixels = sym::product(axes_from(image, 2));
  const Int run = run_for(pixels);
  const Expr runs = sym::ceil_div(pixels, run);
  const auto cheap = [&](Value x) { return x->is(op::map) ? recomputed(b, x) : x; };
  const auto wide = [&](Value x) { return kept_wide(b, x); };

  // Short runs are filled up with zeros.
  const Shape shape = joined(channels, {runs, run});
  const Exprs at = coordinates_of(shape);
  const Value flat = reshape(b, image, joined(channels, {pixels}));
  const auto pixel_at = [&](const Shape& in, Expr position) {
    return cheap(widened(b, view(b, flat, {.shape = in, .index = {at[0], at[1], position}})));
  };
  const Expr first = interleaves ? at[2] : at[2] * run;
  const Expr step = interleaves ? runs : 1;
  const Expr position = first + at[3] * step;
  const bool is_even = runs * run == pixels;
  Value offsets =
      cheap(sub(b, pixel_at(shape, is_even ? position : sym::min(position, pixels - 1)), pixel_at(shape, first)));
  if (!is_even) offsets = cheap(where(b, less(b, index(b, shape, position - pixels), 0), offsets, 0));
  const Value sums = wide(reduce(b, Scalar::add, offsets, {-1}));
  const Value squares = wide(reduce(b, Scalar::add, square(b, offsets), {-1}));

  const DType real = sums->dtype();
  const Shape grouped{channels[0], sym::floor_div(channels[1], width), width, runs};
  const auto in_groups = [&](Value x) {
    const Value by_group = reshape(b, x, grouped);
    return interleaves ? by_group : move_axis(b, by_group, 2, 3);
  };
  const Value counts = in_groups(
      cast(b, index(b, sums->shape(), is_even ? run : sym::min(sym::ceil_div(pixels - first, step), run)), real));
  const Value mean_offsets = cheap(div(b, in_groups(sums), counts));
  const Value means = cheap(add(b, in_groups(pixel_at(sums->shape(), first)), mean_offsets));
  const auto average = [&](Value totals) {
    return div(b, reduce(b, Scalar::add, totals, {2, 3}, true), number(b, pixels * width, real));
  };
  const Value mean = wide(average(mul(b, means, counts)));
  const Value within = relu(b, sub(b, in_groups(squares), mul(b, in_groups(sums), mean_offsets)));
  const Value variance = average(add(b, within, mul(b, square(b, sub(b, means, mean)), counts)));
  const Value scale = wide(div(b, 1, sqrt(b, add(b, variance, epsilon))));

  const auto for_channels = [&](Value statistic) {
    const Value spread = reshape(b, broadcast_to(b, statistic, {grouped[0], grouped[1], width, 1}), channels);
    return reshape(b, width == 1 ? spread : wide(contiguous(b, spread)), joined(channels, Shape(image->rank() - 2, 1)));
  };
  return cast(b, mul(b, sub(b, widened(b, image), for_channels(mean)), for_channels(scale)), image->dtype());
}

}  // namespace

Graph split_norms(const Graph& graph, const Traits& traits) {
  const std::vector<bool> is_image = from_convolutions(graph);
  const auto is_split = [&](const Node& node) {
    const auto groups = node.is(op::layer_norm) && !node.is_static() ? groups_of(node, node.input(0)) : std::nullopt;
    if (!groups) return false;
    const Expr length = sym::product(axes_from(groups->image, 2)) * groups->channels;
    // A length that is not known yet is taken to be long only if it is that of a picture.
    const Int likely_length = groups->image->rank() > 3 ? length.range().high : length.range().low;
    const bool has_groups = groups->image->rank() > 3 && groups->channels > 1;
    return is_image[groups->image->id] || has_groups || (traits.needs_many_rows && likely_length >= long_row);
  };
  const auto has_channels_last = [&](const Node& node) {
    return node.is(op::layer_norm) && !node.is_static() && !traits.needs_many_rows && groups_last_axis(node);
  };
  if (std::ranges::none_of(graph.nodes(), is_split) && std::ranges::none_of(graph.nodes(), has_channels_last))
    return graph;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    const auto in_pieces = [&](const Groups& groups, bool interleaves) {
      return reshape(b, normalized(b, groups, old.get<double>("epsilon"), interleaves), old.shape());
    };
    if (has_channels_last(old)) return in_pieces(with_groups_joined(b, inputs[0]), false);
    const auto groups = is_split(old) ? groups_of(old, inputs[0]) : std::nullopt;
    if (!groups) return nullptr;
    // Where pixels are innermost, this gives each of a CPU's lanes a run of its own, and so spares adding across them.
    return in_pieces(*groups, !traits.needs_many_rows && !is_image[groups_of(old, old.input(0))->image->id]);
  });
}

}  // namespace ferrule::passes
