#include "ops/spectrum.hpp"

#include "ops/selection.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

Type infer_fourier(const Node& node) {
  expect_operands(node, 1);
  const Value x = node.input(0);
  if (x->rank() < 2 || (x->extent(-1) != 1 && x->extent(-1) != 2) || !is_float(x->dtype()))
    fail("a Fourier transform takes [..., n, 1 or 2] floats, not {}", to_string(x->type));
  axis_count(node, "inverse", 1);
  const auto& bins = node.get<Exprs>("bins");
  if (bins.size() != 1) fail("'bins' of fourier must be one size");
  return {x->dtype(), with_extent(with_extent(x->shape(), transformed_axis(node), bins.front()), -1, 2)};
}

Type infer_segment_power(const Node& node) {
  expect_operands(node, 1);
  const Value x = node.input(0);
  if (x->rank() < 3 || x->extent(-1) != 2 || x->extent(-2) == 0 || !contains(Domain::floats, x->dtype())) {
    fail("a spectrum is [..., segments, n, 2] floats, not {}", to_string(x->type));
  }
  return {x->dtype(), joined(part(x->shape(), 0, x->rank() - 3), {sym::floor_div(x->extent(-2), 2) + 1})};
}

Value decompose_segment_power(Builder& b, const Node& node) {
  const Value half = slice(b, node.input(0), -2, 0, node.extent(-1));
  return reduce(b, Scalar::add, mul(b, half, half), {-3, -1});
}

}  // namespace

const Op op::fourier{"fourier", infer_fourier};
const Op op::segment_power{"segment_power", infer_segment_power, decompose_segment_power};

Value fourier(Builder& b, Value x, Int axis, bool inverse, std::optional<Expr> bins) {
  const int along = checked_axis(axis, x->rank());
  return b.add(op::fourier, {x},
               {{"inner_axes", Int{x->rank() - 2 - along}},
                {"inverse", Int{inverse}},
                {"bins", Exprs{bins.value_or(x->extent(along))}}});
}

int transformed_axis(const Node& fourier) {
  const int last = fourier.input(0)->rank() - 2;
  return last - axis_count(fourier, "inner_axes", last);
}

std::pair<Value, Value> welch_peaks(Builder& b, Value spectrum, Int count) {
  const Value sums = b.add(op::segment_power, {spectrum});
  const Expr bins = sums->extent(-1);
  if (count < 1) fail("the count of peaks must be positive, not {}", count);
  b.require(spectrum->extent(-2) - 1, "the segments are empty");
  b.require(bins - count, fmt::format("{} bins cannot hold {} peaks", bins, count));
  const Value bin = iota(b, {bins}, 0);
  const Value is_end = map(b, Scalar::bit_or, {equal(b, bin, 0), equal(b, bin, index(b, {}, bins - 1))});
  const Value segments = number(b, spectrum->extent(-3), sums->dtype());
  const Value powers = div(b, where(b, is_end, sums, mul(b, sums, 2)), segments);
  const Chosen strongest = top_k(b, powers, count, -1, true);
  return {strongest.indices, strongest.values};
}

}  // namespace ferrule::ir
