// Philox against its published answers, and the GPU's region interpreter, compiled for the CPU, against the reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "codegen/cuda/regions.hpp"
#include "compiler/compiler.hpp"
#include "dice.hpp"
#include "interpreter/interpreter.hpp"
#include "ops/ops.hpp"
#include "ops/random.hpp"

// What `region.cuh` takes from the prelude.
namespace skeleton {

#define DEVICE inline
using std::bit_cast;
using i64 = std::int64_t;
using u32 = std::uint32_t;
using f32 = float;
using f16 = std::integral_constant<ferrule::DType, ferrule::DType::f16>;
using bf16 = std::integral_constant<ferrule::DType, ferrule::DType::bf16>;

template <class Type>
f32 narrow(f32 x) {
  return static_cast<f32>(ferrule::number_of(x, Type::value).real);
}
inline f32 widen(f32 x) { return x; }
inline f32 maximum(f32 a, f32 b) { return std::max(a, b); }
inline f32 minimum(f32 a, f32 b) { return std::min(a, b); }
inline i64 quotient(i64 a, i64 d) { return a / d; }

#include "codegen/cuda/skeletons/region.cuh"

}  // namespace skeleton

namespace ferrule::ir {
namespace {

TEST(Philox, GivesThePublishedAnswers) {
  using Four = std::array<std::uint32_t, 4>;
  const auto of = [](const Four& counter, std::array<std::uint32_t, 2> key) {
    Builder b;
    Words words;
    std::ranges::transform(counter, words.begin(), [&](double word) { return scalar(b, word, DType::u32); });
    for (const Value word : philox(b, words, key)) b.declare_output(std::to_string(word->id), word);
    Four result;
    std::ranges::transform(interpret(b.graph(), {}), result.begin(),
                           [](const Tensor& t) { return element(t, 0).integer; });
    return result;
  };
  EXPECT_EQ(of({}, {}), (Four{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(of({~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}), (Four{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(of({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}),
            (Four{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

Value random_step(Builder& b, Dice& dice, Value x, Value y) {
  using enum Scalar;
  const Value positive = ir::add(b, map(b, abs, {x}), 1);
  switch (dice.between(0, 7)) {
    case 0: return map(b, dice.among<Scalar>({tanh, neg, sin, cos, atan}), {x});
    case 1: return map(b, dice.among<Scalar>({log, sqrt}), {positive});
    case 2: return dice.among<Value>({gelu(b, x), gelu(b, x, true), silu(b, x), sigmoid(b, x), relu(b, x)});
    case 3: return where(b, map(b, dice.among<Scalar>({eq, ne, lt, le}), {y, 0.5}), x, y);
    case 4: return dice.one_in(2) ? ir::div(b, y, positive) : map(b, pow, {positive, map(b, tanh, {y})});
    case 5:
      return ir::add(
          b, x, ir::cast(b, ir::cast(b, ir::div(b, y, 3), dice.among<DType>({DType::f16, DType::bf16})), DType::f32));
    default: return map(b, dice.among<Scalar>({add, sub, mul, min, max}), {x, y});
  }
}

/// Its inputs are plain, broadcast, sliced backwards, and resized.
Graph random_region(Dice& dice) {
  Builder b;
  const Shape shape{sym::symbol("n"), dice.among<Int>({1, 3}), 4, 6};
  const Exprs at = coordinates_of(shape);
  const Value small = input(b, "small", {DType::f32, {shape[0], shape[1], 2, 3}});
  const Values sides{
      input(b, "channels", {DType::f32, {shape[1], 1, 1}}),
      slice(b, input(b, "wide", {DType::f32, {4, 9}}), 1, 7, 6, -1),
      view(b, small, {.shape = shape, .index = {at[0], at[1], sym::floor_div(at[2], 2), sym::floor_div(at[3], 2)}})};
  Value x = neg(b, input(b, "x", {DType::f32, shape}));
  for (int step = 0; step < 4; ++step) x = random_step(b, dice, x, broadcast_to(b, dice.among(sides), shape));
  b.declare_output("y", x);
  return without_dead_nodes(b.graph());
}

TEST(Regions, TheInterpreterOfEncodingsMatchesTheReference) {
  constexpr Int n = 2;
  int encoded = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    Dice dice(seed);
    const Graph graph = random_region(dice);
    compiler::Compiler compiler(CompileOptions{});
    const lir::Lowered& lowered = compiler.analyze(graph).lir;
    const runtime::Program& program = lowered.program;
    const auto& launches = std::get<runtime::Block>(program.steps.front().action).launches;
    // An operand that is computed before it is broadcast gets a kernel of its own.
    if (launches.size() > 1) continue;
    ASSERT_TRUE(lowered.kernels[0].region) << "seed " << seed << "\n" << to_string(lowered);
    ++encoded;

    std::vector<Tensor> inputs;
    for (const Value input : graph.inputs) {
      inputs.emplace_back(DType::f32,
                          *fixed_sizes(sym::substitute(input->shape(), sym::replacing(sym::symbol("n"), n))));
      for (float& element : inputs.back().values<float>()) element = static_cast<float>(dice.between(-8, 8)) / 4;
    }
    const Tensor expected = interpret(graph, inputs).front();
    const Tensor actual(DType::f32, expected.shape());
    Ints arguments;
    for (const int number : launches[0].buffers) {
      const lir::Buffer& buffer = program.buffers[number];
      arguments.push_back(
          reinterpret_cast<Int>((buffer.kind == lir::Buffer::Kind::input ? inputs[buffer.position] : actual).data()));
    }
    cuda::describe_region(arguments, *lowered.kernels[0].region, {&n, 1});
    skeleton::Region region;
    ASSERT_EQ(arguments.size() * sizeof(Int), sizeof region);
    std::memcpy(&region, arguments.data(), sizeof region);
    for (Int thread = 0; thread < actual.size() + 9; ++thread) skeleton::interpret(region, thread);
    for (Int i = 0; i < actual.size(); ++i)
      ASSERT_NEAR(element(actual, i).real, element(expected, i).real, 1e-4) << "seed " << seed;
  }
  EXPECT_GT(encoded, 50);
}

}  // namespace
}  // namespace ferrule::ir
