// Runs into the caller's own memory.
#include <gtest/gtest.h>

#include <array>

#include "ferrule/ferrule.hpp"

namespace ferrule {
namespace {

TEST(Session, WritesIntoGivenOutputsAndRefusesOthers) {
  Graph graph;
  const Value x = graph.input("x", {"n"});
  graph.output("doubled", x * 2.0);
  // Its size is known only in the run, so it is copied.
  graph.output("positive", gather(x, flat_nonzero(greater(x, 0.0))));
  const Model model = compile(graph, CompileOptions().cache_max_bytes(0));
  std::array<float, 3> given{1, -2, 3};
  std::array<float, 6> memory{};
  const std::array inputs{Tensor(DType::f32, {3}, given.data())};
  const auto outputs = [&](std::int64_t doubled, std::int64_t positive) {
    return std::array{Tensor(DType::f32, {doubled}, memory.data()), Tensor(DType::f32, {positive}, &memory[3])};
  };
  model.run_into(inputs, outputs(3, 2));
  EXPECT_EQ(memory, (std::array<float, 6>{2, -4, 6, 1, 3, 0}));
  EXPECT_THROW(model.run_into(inputs, outputs(2, 2)), InputError);
  EXPECT_THROW(model.run_into(inputs, outputs(3, 1)), InputError);
  EXPECT_THROW(model.run_into(inputs, inputs), InputError);
}

}  // namespace
}  // namespace ferrule
