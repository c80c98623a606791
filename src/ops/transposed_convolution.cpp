// Transposed convolution. In neither of its two forms does a zero of ours meet an infinity of the user's.
//
// In general it is a product, which gives each pixel's contribution to every tap, and then an overlap-add. With weights
// that are known to be finite it is a sub-pixel convolution instead, which stores no contributions.
#include <algorithm>
#include <cmath>

#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

Type infer_overlap_add(const Node& node) {
  expect_operands(node, 1);
  const Value patches = node.input(0);
  const Shape& lengths = node.get<Exprs>("lengths");
  const auto are_steps = [&](const Ints& list) {
    return list.size() == lengths.size() && std::ranges::all_of(list, [](Int step) { return step > 0; });
  };
  if (patches->rank() != 2 + 2 * std::ssize(lengths) || node.get<Exprs>("before").size() != lengths.size() ||
      !are_steps(node.get<Ints>("strides")) || !are_steps(node.get<Ints>("dilations"))) {
    fail("cannot add up the windows {} into {}", to_string(patches->type), lengths);
  }
  return {patches->dtype(), joined(part(patches->shape(), 0, 2), lengths)};
}

/// Whether the windows lie side by side and fill the result, so that there is nothing to add.
bool are_tiles(const Node& node) {
  const Value patches = node.input(0);
  const int rank = node.rank() - 2;
  for (int i = 0; i < rank; ++i) {
    const Int stride = node.get<Ints>("strides")[i];
    if (patches->extent(2 + rank + i) != stride || node.get<Ints>("dilations")[i] != 1 ||
        node.get<Exprs>("before")[i] != 0 || node.extent(2 + i) != patches->extent(2 + i) * stride)
      return false;
  }
  return true;
}

/// A rearrangement, which the product before it can store directly.
Value joined_tiles(Builder& b, const Node& node) {
  const int rank = node.rank() - 2;
  Ints order{0, 1};
  for (int i = 0; i < rank; ++i) order.insert(order.end(), {2 + i, 2 + rank + i});
  return reshape(b, transpose(b, node.input(0), order), node.shape());
}

/// The sum over the last `depth` axes. A few terms are faster unrolled, as an elementwise loop.
Value sum_of_taps(Builder& b, Value taps, int depth) {
  constexpr Int most_unrolled = 16;
  const Int count = sym::product(axes_from(taps, taps->rank() - depth)).constant().value_or(0);
  if (count < 1 || count > most_unrolled) return reduce(b, Scalar::add, taps, axes_between(-depth, 0));
  const Value listed = reshape(b, taps, joined(part(taps->shape(), 0, taps->rank() - depth), {count}));
  Value sum = nullptr;
  for (Int tap = 0; tap < count; ++tap) sum = plus(b, sum, widened(b, pick(b, listed, -1, tap)));
  return cast(b, sum, taps->dtype());
}

/// Each element gathers the taps that cover it, so nothing is scattered.
Value decompose_overlap_add(Builder& b, const Node& node) {
  if (are_tiles(node)) return joined_tiles(b, node);
  const Value patches = node.input(0);
  const int rank = node.rank() - 2;
  const Ints& strides = node.get<Ints>("strides");
  const Ints& dilations = node.get<Ints>("dilations");
  const auto kernel = [&](int i) { return patches->extent(2 + rank + i); };
  View how{.shape = node.shape()};
  // Without dilation, only every stride-th tap can fall on an element.
  for (int i = 0; i < rank; ++i)
    how.shape.push_back(dilations[i] == 1 ? sym::ceil_div(kernel(i), strides[i]) : kernel(i));
  const Exprs at = coordinates_of(how.shape);
  how.index = part(at, 0, 2);
  Exprs taps;
  for (int i = 0; i < rank; ++i) {
    const Expr padded = at[2 + i] + node.get<Exprs>("before")[i];
    const Expr candidate = at[2 + rank + i];
    Expr window = sym::floor_div(padded, strides[i]) - candidate;
    Expr tap = candidate * strides[i] + sym::mod(padded, strides[i]);
    if (dilations[i] > 1) {
      const Expr start = padded - candidate * dilations[i];
      window = sym::floor_div(start, strides[i]);
      tap = candidate;
      how.guards.push_back(-sym::mod(start, strides[i]));
    }
    how.guards.insert(how.guards.end(), {window, patches->extent(2 + i) - 1 - window, kernel(i) - 1 - tap});
    how.index.push_back(window);
    taps.push_back(tap);
  }
  how.index = joined(how.index, taps);
  return sum_of_taps(b, view(b, patches, how), rank);
}

bool is_known_finite(Value value) {
  if (!is_float(value->dtype())) return true;
  if (value->is(op::view)) return std::isfinite(view_of(value).fill) && is_known_finite(value->input(0));
  if (is_map(value, Scalar::cast) && size_of(value->dtype()) > size_of(value->input(0)->dtype()))
    return is_float(value->input(0)->dtype()) && is_known_finite(value->input(0));
  if (!value->is(op::constant)) return false;
  const Tensor& tensor = value->get<Tensor>("value");
  for (Int i = 0, size = tensor.size(); i < size; ++i) {
    if (!std::isfinite(load_element(tensor.dtype(), tensor.data(), i).real)) return false;
  }
  return true;
}

/// Along each axis, output `q * stride + p` sees only the taps `t * stride + p`. So the phases `p` become more output
/// channels of an ordinary convolution, and a view interleaves them. Where the stride does not divide the kernel, the
/// later phases have a tap less, and a convolution of their own.
class SubPixel {
 public:
  SubPixel(Builder& b, Value x, Value weights, const Shape& lengths, const Window& window, Int groups)
      : b_(b), x_(x), weights_(weights), lengths_(lengths), window_(window), groups_(groups) {}

  Value build() {
    View interleaved{.shape = joined({x_->extent(0), outputs() * groups_}, lengths_)};
    const Exprs at = coordinates_of(interleaved.shape);
    Exprs phases;
    Exprs positions;
    for (int i = 0; i < rank(); ++i) {
      phases.push_back(sym::mod(at[2 + i] + skipped(i), window_.strides[i]));
      positions.push_back(sym::floor_div(at[2 + i] + skipped(i), window_.strides[i]));
    }
    interleaved.index = joined(joined(Exprs{at[0], sym::floor_div(at[1], outputs())}, phases),
                               joined({sym::mod(at[1], outputs())}, positions));
    return view(b_, all_phases({}), interleaved);
  }

 private:
  /// A run of phases along one axis.
  struct Phases {
    Int first;
    Int count;
    Int taps;
  };

  int rank() const { return x_->rank() - 2; }
  Expr outputs() const { return weights_->extent(1); }
  /// How many of the first phases the padding crops.
  Expr skipped(int axis) const { return sym::mod(window_.before[axis], window_.strides[axis]); }

  /// [batch, groups, phases..., outputs, positions...], with the runs of the first axes chosen.
  Value all_phases(const std::vector<Phases>& chosen) {
    const int axis = static_cast<int>(chosen.size());
    if (axis == rank()) return convolved(chosen);
    const Int stride = window_.strides[axis];
    const Int kernel = *weights_->extent(2 + axis).constant();
    const Int longer = kernel % stride;
    Values runs;
    for (const Phases run :
         {Phases{0, longer, kernel / stride + 1}, Phases{longer, stride - longer, kernel / stride}}) {
      if (run.count > 0) runs.push_back(all_phases(joined(chosen, {run})));
    }
    return concat(b_, runs, 2 + axis);
  }

  Value convolved(const std::vector<Phases>& runs) {
    Shape channels{groups_};
    Shape taps;
    Shape positions;
    Window window{.strides = Ints(rank(), 1), .dilations = window_.dilations};
    for (int i = 0; i < rank(); ++i) {
      channels.emplace_back(runs[i].count);
      taps.emplace_back(runs[i].taps);
      positions.push_back(sym::ceil_div(skipped(i) + lengths_[i], window_.strides[i]));
      const Int reach = (runs[i].taps - 1) * window.dilations[i];
      window.before.push_back(reach - sym::floor_div(window_.before[i], window_.strides[i]));
      window.after.push_back(positions[i] + reach - x_->extent(2 + i) - window.before[i]);
    }
    channels.push_back(outputs());
    const Shape shape = joined(joined({x_->extent(0)}, channels), positions);
    if (sym::product(taps) == 0) return full(b_, shape, 0, x_->dtype());

    const Expr inputs = sym::floor_div(weights_->extent(0), groups_);
    View by_phase{.shape = joined(joined(channels, {inputs}), taps)};
    const Exprs at = coordinates_of(by_phase.shape);
    by_phase.index = {at[0] * inputs + at[rank() + 2], at[rank() + 1]};
    for (int i = 0; i < rank(); ++i)
      by_phase.index.push_back((taps[i] - 1 - at[rank() + 3 + i]) * window_.strides[i] + runs[i].first + at[1 + i]);
    const Value filters = reshape(b_, view(b_, weights_, by_phase), joined({sym::product(channels), inputs}, taps));
    return reshape(b_, conv(b_, x_, filters, window, groups_), shape);
  }

  Builder& b_;
  const Value x_;
  const Value weights_;
  const Shape& lengths_;
  const Window& window_;
  const Int groups_;
};

/// [batch, outputs, positions..., kernel...]
Value contributions(Builder& b, Value x, Value weights, Int groups) {
  const Shape positions = part(x->shape(), 2, x->rank());
  const Shape kernel = part(weights->shape(), 2, weights->rank());
  const Expr inputs = sym::floor_div(weights->extent(0), groups);
  const Expr outputs = weights->extent(1);
  const Value grouped = reshape(b, x, joined({x->extent(0), groups, inputs}, positions));
  const Value lhs = move_axis(b, move_axis(b, grouped, 2, -1), 1, 0);
  const Value rhs = reshape(b, move_axis(b, weights, 1, -1), {groups, inputs, sym::product(kernel) * outputs});
  const Shape pixels = joined({groups, x->extent(0)}, positions);
  const Value products = reshape(b, contract(b, lhs, rhs, 1, 1), joined(joined(pixels, kernel), {outputs}));
  return reshape(b, move_axis(b, move_axis(b, products, 0, 1), -1, 2),
                 joined(joined({x->extent(0), groups * outputs}, positions), kernel));
}

}  // namespace

const Op op::overlap_add{"overlap_add", infer_overlap_add, decompose_overlap_add};

Value overlap_add(Builder& b, Value patches, const Shape& lengths, const Window& window) {
  return b.add(
      op::overlap_add, {patches},
      {{"lengths", lengths}, {"strides", window.strides}, {"dilations", window.dilations}, {"before", window.before}});
}

Value conv_transpose(Builder& b, Value x, Value weights, const Shape& lengths, const Window& window, Int groups) {
  const std::string complaint =
      fmt::format("cannot convolve {} with the transpose of {}", to_string(x->type), to_string(weights->type));
  if (x->dtype() != weights->dtype()) fail("{}", complaint);
  b.unify(x->extent(1), weights->extent(0), complaint);
  b.unify(sym::mod(weights->extent(0), groups), 0, "the groups must divide the channels");
  // With both a stride and a dilation, every phase has taps of its own.
  const bool has_even_phases = std::ranges::equal(
      window.strides, window.dilations, [](Int stride, Int dilation) { return stride == 1 || dilation == 1; });
  const bool has_fixed_kernel = sym::product(part(weights->shape(), 2, weights->rank())).constant().has_value();
  if (has_even_phases && has_fixed_kernel && is_known_finite(weights))
    return SubPixel(b, x, weights, lengths, window, groups).build();
  return overlap_add(b, contributions(b, x, weights, groups), lengths, window);
}

}  // namespace ferrule::ir
