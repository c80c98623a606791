// fourier -> `fft` kernels.
//
// A length with small factors that fits the cache or shared memory takes one kernel. A longer one takes two, by the
// four-step algorithm. Any other length, or an unknown one, becomes a convolution of a convenient length (Bluestein's
// algorithm). What lies between two kernels is elementwise, and is computed by the second as it reads.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/algorithms.hpp"
#include "ops/movement.hpp"
#include "ops/shorthand.hpp"
#include "ops/spectrum.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// A shorter transform would not repay a second kernel, however few its rows.
constexpr Int least_split_length = 256;
// Fewer columns than this are treated as rows, and their result is transposed.
constexpr Int least_columns = 8;
constexpr Int least_symbolic_factor = 4;
// A spectrum within a page costs next to nothing to store.
constexpr double least_saved_bytes = 4096;

struct Complex {
  Value re;
  Value im = nullptr;  ///< Null for a real signal.

  Complex changed(const std::function<Value(Value)>& change) const { return {change(re), im ? change(im) : nullptr}; }
};

/// Which way a transform goes, and the one number that its result is multiplied by.
struct Sense {
  bool is_inverse;
  Value scale = nullptr;  ///< Null means 1.
};

/// Signals are [groups, rows, n].
class FourierLowering {
 public:
  /// An unknown length takes three transforms in every run, whose errors would add up in f32.
  FourierLowering(Builder& b, const RowLimits& limits, DType given, Expr length)
      : b_(b),
        limits_(limits),
        given_(given),
        dtype_(given == DType::f64 || !length.constant() ? DType::f64 : DType::f32) {}

  /// Of [..., 1 or 2].
  Complex parts_of(Value x) {
    x = cast(b_, x, dtype_);
    return {pick(b_, x, -1, 0), x->extent(-1) == 2 ? pick(b_, x, -1, 1) : nullptr};
  }
  Complex reshaped(const Complex& x, const Shape& shape) {
    return x.changed([&](Value each) { return reshape(b_, each, shape); });
  }
  /// A spectrum is made in its last shape, [..., 2], since a view of it may cost a copy.
  Value reshaped(Value x, const Shape& shape) {
    if (x->is(op::concat)) {
      const Complex parts = reshaped(Complex{x->input(0), x->input(1)}, with_extent(shape, -1, 1));
      return concat(b_, {parts.re, parts.im}, -1);
    }
    if (!x->is(op::fft)) return reshape(b_, x, shape);
    Attributes attributes = x->attributes;
    std::ranges::find(attributes, "shape", &Attributes::value_type::first)->second = shape;
    return b_.add(op::fft, x->inputs, attributes);
  }

  bool takes_one_kernel(const Complex& x) const {
    const Int n = x.re->extent(2).constant().value_or(0);
    const Int points = !x.im && n % 2 == 0 ? n / 2 : n;
    const bool has_few_rows = x.re->extent(1).range().high < limits_.least_fft_rows;
    return radices_of(n) && points <= limits_.fft_points && !(has_few_rows && n >= least_split_length);
  }

  Value transform(const Complex& x, Expr bins, Sense sense, FftLayout layout) {
    if (takes_one_kernel(x)) return kernel(x, bins, sense, layout);
    const Int n = x.re->extent(2).constant().value_or(0);
    const Value rows = radices_of(n) ? four_step(x, middle_factors(n), bins, sense) : bluestein(x, bins, sense);
    return layout == FftLayout::columns ? transpose(b_, rows, {0, 2, 1, 3}) : rows;
  }

 private:
  struct Factors {
    Expr first;
    Expr second;
  };

  static Factors middle_factors(Int n) {
    auto first = static_cast<Int>(std::sqrt(static_cast<double>(n)));
    while (n % first != 0) --first;
    return {first, n / first};
  }

  /// sin(2 pi x) in f64, for x within a quarter of zero. A table may have to be made in every run, and unlike the C
  /// library's function, Taylor's series is vectorised.
  Value sine_of_turns(Value x) {
    constexpr int degree = 21;
    const Value angle = mul(b_, x, 2 * std::numbers::pi);
    const Value squared = square(b_, angle);
    Value series = scalar(b_, 1 / std::tgamma(degree + 1), DType::f64);
    for (int power = degree - 2; power > 0; power -= 2)
      series = sub(b_, 1 / std::tgamma(power + 1), mul(b_, series, squared));
    return mul(b_, series, angle);
  }

  /// exp(-2 pi i turns / period), where the turns are an expression over `shape`. Its zeros are exact, so that a real
  /// signal's middle bin is real.
  Complex roots(const Shape& shape, Expr turns, Expr period, bool conjugated = false) {
    const Value fraction = div(b_, cast(b_, index(b_, shape, turns), DType::f64), number(b_, period, DType::f64));
    const Value nearest = mul(b_, sub(b_, fraction, round(b_, fraction)), conjugated ? 1 : -1);
    const Value reflected = maximum(b_, minimum(b_, nearest, sub(b_, 0.5, nearest)), sub(b_, -0.5, nearest));
    return {cast(b_, sine_of_turns(sub(b_, 0.25, abs(b_, nearest))), dtype_),
            cast(b_, sine_of_turns(reflected), dtype_)};
  }

  Complex times(const Complex& x, const Complex& y) {
    if (!x.im) return {mul(b_, x.re, y.re), mul(b_, x.re, y.im)};
    return {sub(b_, mul(b_, x.re, y.re), mul(b_, x.im, y.im)), add(b_, mul(b_, x.re, y.im), mul(b_, x.im, y.re))};
  }

  Value scale_of(const Sense& sense) { return sense.scale ? cast(b_, sense.scale, dtype_) : scalar(b_, 1, dtype_); }

  Value kernel(const Complex& x, Expr bins, Sense sense, FftLayout layout) {
    const Shape& signal = x.re->shape();
    const Complex table = roots({signal[2]}, sym::coordinate(0, signal[2]), signal[2]);
    Values operands{table.re, table.im, scale_of(sense), x.re};
    for (Value& operand : operands) operand = broadcast_to(b_, operand, signal);
    if (x.im) operands.push_back(x.im);
    Shape shape{signal[0], signal[1], bins, 2};
    if (layout == FftLayout::columns) std::swap(shape[1], shape[2]);
    if (layout == FftLayout::power) shape = {signal[0], sym::ceil_div(signal[1], summed_rows), bins};
    return b_.add(op::fft, operands,
                  {{"bins", Exprs{bins}},
                   {"inverse", Int{sense.is_inverse}},
                   {"layout", static_cast<Int>(layout)},
                   {"shape", shape}});
  }

  /// Each row is a matrix [first, second]: transform its columns, multiply by twiddle factors, and transform its rows.
  /// Both kernels read across their rows, so neither needs a transposed copy.
  Value four_step(const Complex& x, const Factors& factors, Expr bins, Sense sense) {
    const auto [first, second] = factors;
    const auto columns_of = [&](const Complex& matrices, Expr wanted, Sense step, FftLayout layout) {
      const Complex columns = matrices.changed([&](Value each) { return transpose(b_, each, {0, 2, 1}); });
      return columns.re->extent(2).constant() ? transform(columns, wanted, step, layout)
                                              : kernel(columns, wanted, step, layout);
    };
    const Shape& signal = x.re->shape();
    const Value halfway =
        columns_of(reshaped(x, {signal[0] * signal[1], first, second}), first, {sense.is_inverse}, FftLayout::rows);
    const Shape matrix{second, first};
    const Complex twiddles = roots(matrix, sym::product(coordinates_of(matrix)), first * second, sense.is_inverse);
    const Expr wanted = bins == signal[2] ? second : sym::ceil_div(bins, first);
    const Value spectrum = columns_of(times(parts_of(halfway), twiddles), wanted, sense, FftLayout::columns);
    return slice(b_, reshaped(spectrum, {signal[0], signal[1], wanted * first, 2}), 2, 0, bins);
  }

  /// Powers of two whose product is at least `length`, and less than twice that.
  Factors powers_covering(Expr length) {
    const Int most = limits_.most_fft_points;
    b_.require(most * most - length,
               fmt::format("on this device, a Fourier transform of more than {} points needs a fixed length",
                           most * most / 2));
    Expr first = least_symbolic_factor;
    for (Int power = least_symbolic_factor; power < most; power *= 2)
      first = sym::max(first, sym::clamp(length - power * power, 0, 1) * (2 * power));
    return {first, doubled_until(least_symbolic_factor, sym::ceil_div(length, first), most)};
  }

  static Int convenient_length(Int least) {
    const auto doubled = [&](Int odd) { return *doubled_until(odd, least, INT64_MAX / 4).constant(); };
    return std::min({doubled(1), doubled(3), doubled(5)});
  }

  /// j k = (j^2 + k^2 - (k - j)^2) / 2, so the transform is a convolution between two products by a chirp.
  Value bluestein(const Complex& x, Expr bins, Sense sense) {
    const Expr n = x.re->extent(2);
    std::optional<Factors> factors;
    if (!n.constant()) factors = powers_covering(2 * n - 1);
    const Expr length = factors ? factors->first * factors->second : Expr(convenient_length(2 * *n.constant() - 1));
    const auto whole_transform = [&](const Complex& signal, bool backwards) {
      return factors ? four_step(signal, *factors, length, {backwards})
                     : transform(signal, length, {backwards}, FftLayout::rows);
    };

    // The filter is the conjugate of the chirp, and wraps around.
    const Expr position = sym::coordinate(0, length);
    const Expr distance = sym::min(position, length - position);
    const Complex filter = roots({length}, sym::mod(distance * distance, 2 * n), sym::max(2 * n, 1), !sense.is_inverse);
    const Complex chirp{filter.re, neg(b_, filter.im)};
    const Value scale = div(b_, scale_of(sense), number(b_, length, dtype_));
    const Complex scaled = filter.changed([&](Value each) { return mul(b_, each, scale); });
    const Complex response = parts_of(whole_transform(reshaped(scaled, {1, 1, length}), false));
    const Complex padded = x.changed([&](Value each) { return pad_axis(b_, each, 2, 0, length - n); });
    const Complex spectrum = parts_of(whole_transform(times(padded, chirp), false));
    const Value convolved = slice(b_, whole_transform(times(spectrum, response), true), 2, 0, bins);
    const Complex result =
        times(parts_of(convolved), chirp.changed([&](Value each) { return slice(b_, each, 0, 0, bins); }));
    return stack(b_, {cast(b_, result.re, given_), cast(b_, result.im, given_)}, -1);
  }

  Builder& b_;
  const RowLimits& limits_;
  const DType given_;
  const DType dtype_;  ///< That it computes in.
};

/// Whether every element is the same integer, as a float. Its reciprocal then cannot overflow.
bool is_one_integer(Value x) {
  const Value one = viewed(x);
  return view_of(x).guards.empty() && one->rank() == 0 && is_map(one, Scalar::cast) &&
         is_integer(one->input(0)->dtype());
}

Value lowered(Builder& b, const Node& node, Value scale, const RowLimits& limits) {
  const int axis = transformed_axis(node);
  const Expr n = node.input(0)->extent(axis);
  const Expr bins = node.extent(axis);
  b.require(n - bins, fmt::format("a Fourier transform of {} points has no {} bins", n, bins));
  if (node.elements() == 0) return full(b, node.shape(), 0, node.dtype());
  const Expr outer = sym::product(part(node.shape(), 0, axis));
  const Expr inner = sym::product(part(node.shape(), axis + 1, node.rank() - 1));
  const bool has_columns = inner.range().high >= least_columns;

  FourierLowering lowering(b, limits, node.dtype(), n);
  const Complex parts = lowering.parts_of(move_axis(b, node.input(0), axis, -2));
  const Complex rows = lowering.reshaped(parts, has_columns ? Shape{outer, inner, n} : Shape{1, outer * inner, n});
  Value y = lowering.transform(rows, bins, {node.get<Int>("inverse") != 0, scale},
                               has_columns ? FftLayout::columns : FftLayout::rows);
  if (!has_columns && inner != 1) y = transpose(b, lowering.reshaped(y, {outer, inner, bins, 2}), {0, 2, 1, 3});
  return cast(b, lowering.reshaped(y, node.shape()), node.dtype());
}

}  // namespace

Graph fuse_welch_peaks(const Graph& graph, const RowLimits& limits) {
  if (std::ranges::count(graph.nodes(), &op::segment_power, &Node::op) == 0) return graph;
  const std::vector<Values> users = uses_of(graph);
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (!old.is(op::segment_power)) return nullptr;
    const Value spectrum = inputs[0];
    if (!spectrum->is(op::fourier) || spectrum->get<Int>("inner_axes") != 0 || users[old.input(0)->id].size() != 1 ||
        sym::estimate(spectrum->elements()) * static_cast<double>(size_of(old.dtype())) <= least_saved_bytes) {
      return nullptr;
    }
    RowLimits unsplit = limits;
    unsplit.least_fft_rows = 0;
    const Value x = spectrum->input(0);
    FourierLowering lowering(b, unsplit, old.dtype(), x->extent(-2));
    const Expr signals = sym::product(part(old.shape(), 0, old.rank() - 1));
    const Complex segments = lowering.reshaped(lowering.parts_of(x), {signals, x->extent(-3), x->extent(-2)});
    if (!lowering.takes_one_kernel(segments)) return nullptr;
    const Value sums =
        lowering.transform(segments, old.extent(-1), {spectrum->get<Int>("inverse") != 0}, FftLayout::power);
    return cast(b, reshape(b, reduce(b, Scalar::add, sums, {1}), old.shape()), old.dtype());
  });
}

Graph lower_fourier(const Graph& graph, const RowLimits& limits) {
  if (std::ranges::count(graph.nodes(), &op::fourier, &Node::op) == 0) return graph;
  const std::vector<Values> users = uses_of(graph);
  // The kernels do the division of an inverse transform themselves.
  const auto is_divided = [&](Value node) {
    if (!node->is(op::fourier) || users[node->id].size() != 1 || is_half(node->dtype())) return false;
    const Value user = users[node->id].front();
    return is_map(user, Scalar::div) && user->input(0) == node && is_one_integer(user->input(1));
  };
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) -> Value {
    if (old.is(op::fourier) && !is_divided(&old))
      return lowered(b, *b.add(op::fourier, inputs, old.attributes), nullptr, limits);
    if (!old.is(op::map) || !is_divided(old.input(0))) return nullptr;
    return lowered(b, *inputs[0], div(b, 1, viewed(inputs[1])), limits);
  });
}

}  // namespace ferrule::passes
