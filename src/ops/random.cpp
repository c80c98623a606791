#include "ops/random.hpp"

#include "ops/host.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

constexpr std::array<double, 2> multipliers{0xD2511F53, 0xCD9E8D57};
constexpr std::array<std::uint32_t, 2> key_steps{0x9E3779B9, 0xBB67AE85};

Value low_word(Builder& b, Value x) { return cast(b, x, DType::u32); }
Value high_word(Builder& b, Value x) { return low_word(b, map(b, Scalar::shift_right, {x, 32})); }

}  // namespace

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

Value random_bits(Builder& b, Value seed, const Shape& shape, Int stream) {
  if (seed->type != Type{DType::u32, {2}}) fail("the seed must be u32[2], not {}", to_string(seed->type));
  const Value position = index(b, shape, flatten(coordinates_of(shape), shape));
  const auto word = [&](Int which) { return pick(b, seed, 0, Expr(which)); };
  const Words counter{low_word(b, position), high_word(b, position), word(0), word(1)};
  return philox(b, counter, {static_cast<std::uint32_t>(stream), static_cast<std::uint32_t>(stream >> 32)})[0];
}

Draws ort_draws(Builder& b, Value state, const Shape& shape, bool is_normal, Value first, Value second) {
  // A host call has one result, so the next state follows the values.
  const Expr count = sym::product(shape);
  const Value all = b.add(
      op::host_call, {state, index(b, {}, count), first, second},
      {{"function", is_normal ? "ort_normal" : "ort_uniform"}, {"dtype", DType::f64}, {"shape", Shape{count + 1}}});
  return {cast(b, reshape(b, slice(b, all, 0, 0, count), shape), first->dtype()),
          cast(b, reshape(b, slice(b, all, 0, count, 1), {}), DType::u32)};
}

}  // namespace ferrule::ir
