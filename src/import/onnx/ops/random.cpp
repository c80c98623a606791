// Random numbers are Philox4x32-10, written in primitives. The key is the seed and the node, and the counter is the
// element, the run and the loop iteration. So every device and thread count gives the same numbers.
#include <array>
#include <bit>
#include <numbers>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

using Words = std::array<Value, 4>;

constexpr double default_seed = 42;
constexpr std::array<double, 2> multipliers{0xD2511F53, 0xCD9E8D57};
constexpr std::array<std::uint32_t, 2> key_steps{0x9E3779B9, 0xBB67AE85};

Value low_word(Builder& b, Value x) { return cast(b, x, DType::u32); }
Value high_word(Builder& b, Value x) { return low_word(b, map(b, Scalar::shift_right, {x, 32})); }

Words philox(Builder& b, Words counter, std::array<std::uint32_t, 2> key) {
  for (int round = 0; round < 10; ++round) {
    const Value first = mul(b, cast(b, counter[0], DType::u64), multipliers[0]);
    const Value second = mul(b, cast(b, counter[2], DType::u64), multipliers[1]);
    const auto mixed = [&](Value product, Value word, double round_key) {
      return map(b, Scalar::bit_xor, {map(b, Scalar::bit_xor, {high_word(b, product), word}), round_key});
    };
    counter = {mixed(second, counter[1], key[0]), low_word(b, second), mixed(first, counter[3], key[1]),
               low_word(b, first)};
    key = {key[0] + key_steps[0], key[1] + key_steps[1]};
  }
  return counter;
}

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

Words random_words(Call& call, const Shape& shape) {
  Builder& b = call.b;
  // Dropout's seed is an integer, and the others are floats.
  const double seed = call.op_type() == "Dropout" ? static_cast<double>(call.integer("seed", default_seed))
                                                  : call.real("seed", default_seed);
  const Value element = index(b, shape, flatten(coordinates_of(shape), shape));
  Value iteration = scalar(b, 0, DType::u32);
  for (const Value nested : call.iterations())
    iteration = add(b, mul(b, iteration, multipliers[0]), low_word(b, nested));
  const Value run = b.local(run_counter(call.top_builder()));
  return philox(
      b, {low_word(b, element), high_word(b, element), run, iteration},
      {std::bit_cast<std::uint32_t>(static_cast<float>(seed)), static_cast<std::uint32_t>(call.next_random_stream())});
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
  return cast(b, add(b, mul(b, uniform(call, shape, dtype), call.real("high", 1) - low), low), dtype);
}

/// The Box-Muller transform.
Item random_normal(Call& call) {
  Builder& b = call.b;
  const auto [dtype, shape] = requested_type(call);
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

Item dropout(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const Value is_training = call.has(2) ? scalar_input(call, 2) : scalar(b, 0, DType::boolean);
  if (call.known_integers(is_training) == Exprs{0}) {
    call.ignore("ratio");
    call.ignore("seed");
    call.set(1, full(b, x->shape(), 1, call.opset < 10 ? x->dtype() : DType::boolean));
    return x;
  }
  const Value wide = cast(b, x, x->dtype() == DType::f64 ? DType::f64 : DType::f32);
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
