// Reductions over sliding windows, which are pools or running totals, and the gradient of a pool.
//
// A window here may slide along any axis, while the graph's windows leave the first two alone. So an operand gets two
// leading axes of size 1. Its own keep their order, and channels that are last stay last in memory.
#include "import/stablehlo/ops/families.hpp"
#include "import/stablehlo/ops/reductions.hpp"
#include "ops/movement.hpp"
#include "ops/pooling.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

Value as_image(Builder& b, Value x) { return reshape(b, x, joined({1, 1}, x->shape())); }
Value from_image(Builder& b, Value x) { return reshape(b, x, axes_from(x, 2)); }

Pooling pooling_of(const Shape& kernel, const Ints& strides, const Ints& dilations, const Exprs& padding) {
  Pooling pool{kernel, {strides, dilations}};
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    pool.window.before.push_back(padding[2 * i]);
    pool.window.after.push_back(padding[2 * i + 1]);
  }
  return pool;
}

Pooling pooling_in(const Call& call) {
  const Int rank = call[0]->rank();
  return pooling_of(as_exprs(call.positive_integers("window_dimensions", rank)),
                    call.positive_integers("window_strides", rank), call.positive_integers("window_dilations", rank),
                    as_exprs(call.integers("padding", 2 * rank, 0)));
}

struct Scan {
  int axis;
  bool is_reversed;
};

/// JAX writes a running total as a window as long as its axis, with padding on one side.
std::optional<Scan> as_scan(Value x, const Pooling& pool) {
  const auto& [strides, dilations, before, after] = pool.window;
  std::optional<Scan> scan;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (strides[axis] != 1 || dilations[axis] != 1) return std::nullopt;
    if (pool.kernel[axis] == 1 && before[axis] == 0 && after[axis] == 0) continue;
    const bool has_one_side =
        (before[axis] == 0 || after[axis] == 0) && before[axis] + after[axis] == x->extent(axis) - 1;
    if (scan || pool.kernel[axis] != x->extent(axis) || !has_one_side) return std::nullopt;
    scan = {axis, before[axis] == 0};
  }
  return scan;
}

Value pooled(Builder& b, Value x, Scalar op, const Pooling& pool) {
  if (const auto scan = as_scan(x, pool)) {
    if (!scan->is_reversed) return cumulative(b, op, x, scan->axis);
    return flip(b, cumulative(b, op, flip(b, x, scan->axis), scan->axis), scan->axis);
  }
  const Value image = as_image(b, x);
  if (op == Scalar::max) return from_image(b, max_pool(b, image, pool));
  if (op == Scalar::add) return from_image(b, sum_pool(b, image, pool));
  const double identity = to_double(identity_of(op, x->dtype()), x->dtype());
  return from_image(b, reduce(b, op, pool_windows(b, image, pool, identity), pool.taps()));
}

/// The Hillis-Steele scan: each step doubles the run of elements that a position has combined.
Values scanned(Builder& b, const Reduction& reduction, const Scan& scan, Int length) {
  Values totals = reduction.inputs;
  const Exprs none(totals.front()->rank(), 0);
  for (Int run = 1; run < length; run *= 2) {
    const Int shift = scan.is_reversed ? -run : run;
    Values shifted;
    for (std::size_t i = 0; i < totals.size(); ++i) {
      shifted.push_back(padded(b, totals[i], reduction.initial[i], with_extent(none, scan.axis, shift),
                               with_extent(none, scan.axis, -shift), none));
    }
    totals = scan.is_reversed ? reduction.combiner()(b, totals, shifted) : reduction.combiner()(b, shifted, totals);
  }
  return totals;
}

/// `spacing` is that between the elements of the inputs.
Items reduce_windows(Builder& b, const Reduction& reduction, Pooling pool, const Ints& spacing) {
  const Value first = reduction.inputs.front();
  const Ints each_input = axes_between(0, std::ssize(reduction.inputs));
  const bool is_dense = spacing == Ints(first->rank(), 1);
  // Padding must be a number that a view can hold, which the ends of the 64-bit integers are not.
  const auto is_pool = [&](Int i) {
    const Value x = reduction.inputs[i];
    const bool has_fill = is_float(x->dtype()) || bits_of(x->dtype()) < 64 || reduction.op_of(i) == Scalar::add;
    return reduction.starts_from_identity(i) && (has_fill || as_scan(x, pool));
  };
  Values results;
  if (is_dense && std::ranges::all_of(each_input, is_pool)) {
    for (const Int i : each_input) results.push_back(pooled(b, reduction.inputs[i], *reduction.op_of(i), pool));
    return grouped_like(reduction.items, results);
  }
  // The specification takes the initial value to be an identity, however often it is used.
  if (const auto scan = as_scan(first, pool); scan && is_dense && !reduction.is_separable()) {
    if (const auto length = first->extent(scan->axis).constant())
      return grouped_like(reduction.items, scanned(b, reduction, *scan, *length));
  }
  Exprs between;
  for (const Int step : spacing) between.emplace_back(step - 1);
  const Exprs before = std::exchange(pool.window.before, Exprs(first->rank(), 0));
  const Exprs after = std::exchange(pool.window.after, Exprs(first->rank(), 0));
  for (const Int i : each_input) {
    const Value whole = padded(b, reduction.inputs[i], reduction.initial[i], before, after, between);
    results.push_back(from_image(b, pool_windows(b, as_image(b, whole), pool, 0)));
  }
  return grouped_like(reduction.items, reduction.over(b, results, axes_between(first->rank(), 2 * first->rank())));
}

Items reduce_window(Call& call) {
  // A window may be longer than its input.
  if (const auto zeros = call.declared_zeros(); zeros && std::ranges::any_of(*zeros, is_empty)) return *zeros;
  return reduce_windows(call.b, Reduction(call, call.size() / 2), pooling_in(call),
                        call.positive_integers("base_dilations", call[0]->rank()));
}

// (inputs..., initial values..., window, strides, base dilations, window dilations, padding)
Items dynamic_reduce_window(Call& call) {
  const Int first = call.size() - 5;
  const Reduction reduction(call, first / 2);
  const Int rank = call[0]->rank();
  const auto steps = [&](Int position) {
    const auto numbers = fixed_sizes(call.sizes(position, rank));
    if (!numbers || std::ranges::any_of(*numbers, [](Int step) { return step < 1; }))
      fail("its strides and dilations must be fixed and positive");
    return *numbers;
  };
  const Pooling pool =
      pooling_of(call.sizes(first, rank), steps(first + 1), steps(first + 3), call.sizes(first + 4, 2 * rank));
  return reduce_windows(call.b, reduction, pool, steps(first + 2));
}

/// The number of the tap that each window selects, in row-major order. Padding is never selected.
Value selected_taps(Builder& b, Value x, const Pooling& pool, const Computation& prefers) {
  const Int rank = x->rank();
  const Value patches = from_image(b, pool_windows(b, as_image(b, x), pool, 0));
  const Shape rows = joined(part(patches->shape(), 0, rank), {sym::product(pool.kernel)});
  const Value is_inside = pool_windows(b, as_image(b, full(b, x->shape(), 1, DType::boolean)), pool, 0);
  const bool is_padded = !view_of(is_inside).guards.empty();
  constexpr int nowhere = -1;
  Value taps = cast(b, iota(b, rows, -1), DType::i32);
  if (is_padded) taps = where(b, reshape(b, is_inside, rows), taps, nowhere);

  const auto choose = [&](Builder& inner, const Values& left, const Values& right) -> Values {
    Value keeps = both(inner, prefers(inner, {left[0], right[0]}).front(), differ(inner, left[1], nowhere));
    if (is_padded) keeps = either(inner, keeps, equal(inner, right[1], nowhere));
    return {where(inner, keeps, left[0], right[0]), where(inner, keeps, left[1], right[1])};
  };
  const Values none{scalar(b, 0, x->dtype()), scalar(b, nowhere, DType::i32)};
  return reduce_last_axis(b, {reshape(b, patches, rows), taps}, none, choose)[1];
}

// (operand, source, initial value). Nothing is scattered: each element sums the windows that selected it.
Value select_and_scatter(Call& call) {
  Builder& b = call.b;
  const Value x = call[0];
  const Pooling pool = pooling_in(call);
  const Computation prefers(call, {x, x}, 0);
  const Computation combines(call, {call[1], call[1]}, 1);
  combines.expect_combination();
  if (prefers.results.size() != 1 || prefers.results[0]->dtype() != DType::boolean)
    fail("its first region must give a flag");
  if (combines.op_of(0) != Scalar::add) fail("its second region must be a sum");

  const Value chosen = selected_taps(b, x, pool, prefers);
  const Shape each_window = joined(chosen->shape(), Shape(x->rank(), 1));
  const Value source = reshape(b, conformed(b, call[1], chosen->shape()), each_window);
  const Value taps = cast(b, index(b, pool.kernel, flatten(coordinates_of(pool.kernel), pool.kernel)), DType::i32);
  const Value patches = where(b, equal(b, reshape(b, chosen, each_window), taps), source, 0);
  const Value sums = from_image(b, overlap_add(b, as_image(b, patches), x->shape(), pool.window));
  return add(b, sums, conformed(b, call[2], {}));
}

}  // namespace

Converters window_ops() {
  return {
      {"@stablehlo.dynamic_reduce_window", {dynamic_reduce_window, Converter::handled}},
      {"stablehlo.reduce_window", {reduce_window, Converter::handled}},
      {"stablehlo.select_and_scatter", {select_and_scatter}},
  };
}

}  // namespace ferrule::stablehlo
