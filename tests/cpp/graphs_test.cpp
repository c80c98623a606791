// Random graphs, compiled against the interpreter and through the text form.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "dice.hpp"
#include "graph/text.hpp"
#include "interpreter/interpreter.hpp"
#include "model/compiled_graph.hpp"
#include "ops/ops.hpp"

namespace ferrule::ir {
namespace {

Tensor random_tensor(Dice& dice, const Ints& shape) {
  const Tensor tensor(DType::f32, shape);
  for (float& element : tensor.values<float>()) element = static_cast<float>(dice.between(-100, 100)) / 64;
  return tensor;
}

class GraphMaker {
 public:
  explicit GraphMaker(unsigned seed) : dice_(seed) {}

  Graph make() {
    Shape shape{sym::symbol("n"), dice_.among<Int>({1, 3, 8}), dice_.among<Int>({2, 17, 32})};
    std::swap(shape[0], shape[dice_.between(0, 2)]);
    values_ = {input(b_, "x", {DType::f32, shape}), input(b_, "y", {DType::f32, shape})};
    for (Int steps = dice_.between(3, 12); steps > 0; --steps) {
      const Value x = dice_.one_in(4) ? dice_.among(values_) : values_.back();
      values_.push_back(step(x->rank() == 0 ? unsqueeze(b_, x, 0) : x));
    }
    b_.declare_output("last", values_.back());
    b_.declare_output("other", dice_.among(values_));
    return without_dead_nodes(b_.graph());
  }

 private:
  Value weights(const Ints& shape) { return constant(b_, random_tensor(dice_, shape)); }

  Value partner_of(Value x) {
    Values alike;
    std::ranges::copy_if(values_, std::back_inserter(alike), [&](Value other) { return other->type == x->type; });
    return alike.empty() ? x : dice_.among(alike);
  }

  Value moved(Value x, Int axis) {
    const Expr extent = x->extent(axis);
    Exprs before(x->rank(), 0);
    Exprs after(x->rank(), 0);
    before[axis] = dice_.between(0, 2);
    after[axis] = dice_.between(0, 2);
    switch (dice_.between(0, 5)) {
      case 0: return move_axis(b_, x, axis, dice_.between(0, x->rank() - 1));
      case 1:
        return reshape(b_, x,
                       {sym::product(part(x->shape(), 0, axis)), sym::product(part(x->shape(), axis, x->rank()))});
      case 2: return slice_range(b_, x, axis, dice_.between(0, 1), extent, dice_.between(1, 2));
      case 3: return slice_range(b_, x, axis, -1, -extent - 1, -1);
      case 4: return pad(b_, x, before, after, dice_.among<double>({0, 0.5}));
      default: return x->rank() > 3 ? x : broadcast_to(b_, x, joined({2}, x->shape()));
    }
  }

  Value product(Value x) {
    const auto depth = x->extent(-1).constant();
    if (depth && !dice_.one_in(4)) return tanh(b_, matmul(b_, x, weights({*depth, dice_.among<Int>({1, 5, 50})})));
    if (x->rank() < 2) return x;
    if (dice_.one_in(2))
      return attention(b_, x, partner_of(x), partner_of(x), {.scale = 0.2, .causal = dice_.one_in(2)});
    return tanh(b_, matmul(b_, x, move_axis(b_, partner_of(x), -1, -2)));
  }

  Value step(Value x) {
    const Int axis = dice_.between(0, x->rank() - 1);
    const auto width = x->extent(-1).constant();
    switch (dice_.between(0, 12)) {
      case 0: return dice_.one_in(2) ? sigmoid(b_, x) : relu(b_, x);
      case 1:
      case 2: return map(b_, dice_.among<Scalar>({Scalar::add, Scalar::mul, Scalar::max}), {x, partner_of(x)});
      case 3: return width ? add(b_, x, weights({*width})) : neg(b_, x);
      case 4: return tanh(b_, reduce(b_, dice_.among<Scalar>({Scalar::add, Scalar::max}), x, {axis}, dice_.one_in(2)));
      case 5: return dice_.one_in(2) ? softmax(b_, x, axis) : sub(b_, x, mean(b_, x, {axis}, true));
      case 6: return concat(b_, {x, partner_of(x)}, axis);
      case 7: return tanh(b_, cumulative(b_, Scalar::add, x, axis));
      case 8:
      case 9: return product(x);
      default: return moved(x, axis);
    }
  }

  Dice dice_;
  Builder b_;
  Values values_;
};

std::vector<Tensor> inputs_for(const Graph& graph, Int n, Dice& dice) {
  std::vector<Tensor> inputs;
  for (const Value input : graph.inputs) {
    inputs.push_back(
        random_tensor(dice, *fixed_sizes(sym::substitute(input->shape(), sym::replacing(sym::symbol("n"), n)))));
  }
  return inputs;
}

void expect_close(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    ASSERT_EQ(actual[i].shape(), expected[i].shape());
    for (Int at = 0; at < expected[i].size(); ++at) {
      const float wanted = expected[i].values<float>()[at];
      ASSERT_NEAR(actual[i].values<float>()[at], wanted, 2e-4 * (1 + std::abs(wanted)))
          << "output " << i << " at " << at;
    }
  }
}

/// Half are the defaults. None may change a result.
CompileOptions random_options(Dice& dice) {
  CompileOptions options = CompileOptions().cache_dir("");
  for (Int count = dice.one_in(2) ? 0 : 3; count > 0; --count) {
    options.apply_json(dice.among<const char*>(
        {R"({"optimize": false})", R"({"optimize": "cleanup"})", R"({"constant_folding": false})",
         R"({"transpose_propagate": "down"})", R"({"reshape_propagate": "down"})", R"({"fusion_target": "cuda"})",
         R"({"fusion_opts": {"skip_fusion": true}})", R"({"fusion_opts": {"max_steps": 2, "max_inputs": 2}})",
         R"({"fusion_opts": {"elementwise_regions": false, "batch_regions": false}})",
         R"({"kernel_dispatch": "force_common"})", R"({"arena_alignment": 8})", R"({"donated_args": ["x", "y"]})",
         R"({"opt_level": 0})"}));
  }
  return options;
}

constexpr unsigned graphs_per_test = 50;

class RandomGraphs : public testing::TestWithParam<unsigned> {};

TEST_P(RandomGraphs, CompiledCodeMatchesTheInterpreter) {
  for (unsigned seed = GetParam(); seed < GetParam() + graphs_per_test && !HasFailure(); ++seed) {
    const Graph graph = GraphMaker(seed).make();
    Dice dice(~seed);
    const CompileOptions options = random_options(dice);
    SCOPED_TRACE(fmt::format("seed {}\n{}{}", seed, print(graph), options.to_json()));
    const detail::CompiledGraph compiled(graph, options);
    runtime::SessionState state;
    for (const Int n : {5, 0, 1, 19}) {
      SCOPED_TRACE(fmt::format("n = {}", n));
      const std::vector<Tensor> inputs = inputs_for(graph, n, dice);
      std::vector<Tensor> donated;
      std::ranges::transform(inputs, std::back_inserter(donated), [](const Tensor& each) { return copy_of(each); });
      expect_close(compiled.instance().run(donated, state, {}), interpret(graph, inputs));
    }
  }
}

TEST_P(RandomGraphs, TextRoundTrips) {
  for (unsigned seed = GetParam(); seed < GetParam() + graphs_per_test; ++seed) {
    const Graph graph = GraphMaker(seed).make();
    const Graph parsed = parse(print(graph), op::named);
    ASSERT_EQ(print(parsed), print(graph));
    Dice dice(seed);
    const std::vector<Tensor> inputs = inputs_for(graph, 2, dice);
    expect_close(interpret(parsed, inputs), interpret(graph, inputs));
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomGraphs, testing::Range(0U, 8 * graphs_per_test, graphs_per_test));

}  // namespace
}  // namespace ferrule::ir
