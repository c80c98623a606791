// By default, random numbers are Philox4x32-10, written in primitives. The key is the seed and the node, and the
// counter is the element, the run and the loop iteration. So every device and thread count gives the same numbers.
#include <algorithm>
#include <bit>
#include <numbers>

#include "import/onnx/ops/families.hpp"
#include "ops/random.hpp"
#include "ops/training.hpp"

namespace ferrule::onnx {
namespace {

// Any odd number with well-mixed bits keeps the iterations of nested loops apart.
constexpr double iteration_multiplier = 0xD2511F53;

/// How many runs the session has made.
Value run_counter(Builder& top) {
  const std::string name = "random_runs";
  for (const State& declared : top.graph().states) {
    if (name_of(declared.current) == name) return declared.current;
  }
  const Value runs = state(top, name, {DType::u32, {}});
  top.set_next(runs, add(top, runs, 1));
  return runs;
}

// Dropout's seed is an integer, and the others are floats.
double seed_of(Call& call) {
  const std::uint32_t fallback = call.rng().seed;
  return call.op_type() == "Dropout" ? static_cast<double>(call.integer("seed", fallback))
                                     : call.real("seed", fallback);
}

Words random_words(Call& call, const Shape& shape) {
  Builder& b = call.b;
  if (call.rng().backend == Rng::Backend::ort) fail("the rng backend 'ort' has no stream for this op. Use philox");
  const Value element = index(b, shape, flatten(coordinates_of(shape), shape));
  Value iteration = scalar(b, 0, DType::u32);
  for (const Value nested : call.iterations())
    iteration = add(b, mul(b, iteration, iteration_multiplier), cast(b, nested, DType::u32));
  const Value run = b.local(run_counter(call.top_builder()));
  const Value high = map(b, Scalar::shift_right, {element, 32});
  // Both halves of the seed count, so that neither a fraction nor a large integer is lost.
  const auto seed = std::bit_cast<std::uint64_t>(seed_of(call));
  return philox(
      b, {cast(b, element, DType::u32), cast(b, high, DType::u32), run, iteration},
      {static_cast<std::uint32_t>(seed ^ (seed >> 32)), static_cast<std::uint32_t>(call.next_random_stream())});
}

/// The values of a whole node from a backend other than Philox, or else null.
Value from_other_backend(Call& call, const Shape& shape, DType dtype, bool is_normal, double first, double second) {
  Builder& b = call.b;
  const double seed = seed_of(call);
  if (call.rng().backend == Rng::Backend::philox) return nullptr;
  if (call.rng().backend == Rng::Backend::zero) return full(b, shape, 0, dtype);
  if (&b != &call.top_builder()) fail("the rng backend 'ort' does not reach into loops and branches. Use philox");
  const DType real = real_type_for(dtype);
  const Value start = cast(b, index(b, {}, static_cast<Int>(std::clamp(seed, -0x1p62, 0x1p62))), DType::u32);
  const auto draw = [&](Value state) {
    return ort_draws(b, state, shape, is_normal, scalar(b, first, real), scalar(b, second, real));
  };
  // Dropout seeds a new engine in each run, and the others keep theirs, whose state is never 0.
  if (call.op_type() == "Dropout") return cast(b, draw(add(b, start, run_counter(b))).values, dtype);
  const Value engine = state(b, fmt::format("random_engine_{}", call.next_random_stream()), {DType::u32, {}});
  const Draws draws = draw(where(b, equal(b, engine, 0), start, engine));
  b.set_next(engine, draws.next_state);
  return cast(b, draws.values, dtype);
}

/// In [0, 1), with as many bits as `dtype` holds exactly, so that no rounding reaches 1. Half types come as f32.
Value unit_interval(Builder& b, Value high, Value low, DType dtype) {
  if (!contains(Domain::floats, dtype)) fail("random numbers cannot be {}", name_of(dtype));
  if (dtype == DType::f64) {
    const Value tail = cast(b, map(b, Scalar::shift_right, {low, 11}), dtype);
    return add(b, mul(b, cast(b, high, dtype), 0x1p-32), mul(b, tail, 0x1p-53));
  }
  const int bits = is_half(dtype) ? format_of(dtype).mantissa_bits + 1 : 24;
  return div(b, cast(b, map(b, Scalar::shift_right, {high, 32 - bits}), DType::f32), 1 << bits);
}

Value uniform(Call& call, const Shape& shape, DType dtype) {
  if (call.rng().backend == Rng::Backend::zero || call.op_type() == "Dropout") {
    if (const Value other = from_other_backend(call, shape, real_type_for(dtype), false, 0, 1)) return other;
  }
  const Words words = random_words(call, shape);
  return unit_interval(call.b, words[0], words[1], dtype);
}

Type requested_type(Call& call) {
  if (call.op_type().ends_with("Like"))
    return {type_attribute(call, "dtype", call.input(0)->dtype()), call.input(0)->shape()};
  const Ints sizes = call.integers("shape");
  return {type_attribute(call, "dtype", DType::f32), Shape(sizes.begin(), sizes.end())};
}

Item random_uniform(Call& call) {
  Builder& b = call.b;
  const auto [dtype, shape] = requested_type(call);
  const double low = call.real("low", 0);
  if (const Value other = from_other_backend(call, shape, dtype, false, low, call.real("high", 1))) return other;
  return cast(b, add(b, mul(b, uniform(call, shape, dtype), call.real("high", 1) - low), low), dtype);
}

/// The Box-Muller transform.
Item random_normal(Call& call) {
  Builder& b = call.b;
  const auto [dtype, shape] = requested_type(call);
  if (const Value other = from_other_backend(call, shape, dtype, true, call.real("mean", 0), call.real("scale", 1)))
    return other;
  const DType real = is_half(dtype) ? DType::f32 : dtype;
  const Words words = random_words(call, shape);
  const Value radius = sqrt(b, mul(b, log(b, sub(b, 1, unit_interval(b, words[0], words[1], real))), -2));
  const Value angle = mul(b, unit_interval(b, words[2], words[3], real), 2 * std::numbers::pi);
  const Value normal = mul(b, radius, map(b, Scalar::cos, {angle}));
  return cast(b, add(b, mul(b, normal, call.real("scale", 1)), call.real("mean", 0)), dtype);
}

Item bernoulli(Call& call) {
  Builder& b = call.b;
  const Value chance = widened(b, call.input(0));
  const Value draws = less(b, uniform(call, chance->shape(), chance->dtype()), chance);
  return cast(b, draws, type_attribute(call, "dtype", call.input(0)->dtype()));
}

/// A sample is the number of classes whose cumulative weight its draw reaches.
Item multinomial(Call& call) {
  Builder& b = call.b;
  const Value sums = cumulative(b, Scalar::add, softmax(b, widened(b, input_of_rank(call, 0, 2)), 1), 1);
  const Value bounds = unsqueeze(b, sums, 1);
  const Value draws = uniform(call, {sums->extent(0), count_attribute(call, "sample_size", 1), 1}, sums->dtype());
  const Value is_passed = less_equal(b, bounds, mul(b, draws, slice(b, bounds, 2, sums->extent(1) - 1, 1)));
  return reduce(b, Scalar::add, cast(b, is_passed, type_attribute(call, "dtype", DType::i32)), {2});
}

Item switchable_dropout(Call& call) {
  call.item(2);  // The trainer decides the mode.
  call.ignore("seed");
  const double ratio = call.has(1) ? call.fixed_reals(scalar_input(call, 1)).front() : call.real("ratio", 0.5);
  const Value factors = dropout_factors(call.b, call.input(0), ratio);
  call.set(1, cast(call.b, less(call.b, 0, factors), call.opset < 10 ? factors->dtype() : DType::boolean));
  return mul(call.b, call.input(0), factors);
}

Item dropout(Call& call) {
  if (call.is_for_training()) return switchable_dropout(call);
  Builder& b = call.b;
  const Value x = call.input(0);
  const Value is_training = call.has(2) ? scalar_input(call, 2) : scalar(b, 0, DType::boolean);
  if (call.known_integers(is_training) == Exprs{0}) {
    call.ignore("ratio");
    call.ignore("seed");
    call.set(1, full(b, x->shape(), 1, call.opset < 10 ? x->dtype() : DType::boolean));
    return x;
  }
  const Value wide = cast(b, x, real_type_for(x->dtype()));
  const Value given = call.has(1) ? cast(b, scalar_input(call, 1), wide->dtype()) : scalar(b, 0.5, wide->dtype());
  const Value ratio = where(b, is_training, given, 0);
  const Value is_kept = less_equal(b, ratio, uniform(call, x->shape(), wide->dtype()));
  call.set(1, is_kept);
  return cast(b, where(b, is_kept, div(b, wide, sub(b, 1, ratio)), 0), x->dtype());
}

}  // namespace

OpRows random_ops() {
  return {
      {"Bernoulli", bernoulli},
      {"Dropout", dropout},
      {"Multinomial", multinomial},
      {"RandomNormal", random_normal},
      {"RandomNormalLike", random_normal},
      {"RandomUniform", random_uniform},
      {"RandomUniformLike", random_uniform},
  };
}

}  // namespace ferrule::onnx
