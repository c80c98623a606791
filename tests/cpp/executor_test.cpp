// Programs that are written by hand, with C++ functions as their kernels.
#include "runtime/executor.hpp"

#include <gtest/gtest.h>

#include <cstdlib>

#include "runtime/devices/cpu/driver.hpp"

namespace ferrule::runtime {
namespace {

using enum Buffer::Kind;

Int* buffer(const Int* arguments, int number) { return reinterpret_cast<Int*>(arguments[number]); }

/// It has one task, and stores to its last buffer.
Kernel kernel_of(KernelFunction function, std::size_t buffers) {
  const auto code = std::make_shared<cpu::KernelCode>();
  code->tasks = 1;
  code->function = function;
  Kernel kernel{.kind = "loop", .uses = std::vector<Kernel::Use>(buffers, {.loads = 1}), .code = code};
  kernel.uses.back() = {.stores = 1};
  return kernel;
}

/// Sums the iterations' numbers in two buffers that alternate, and collects each sum.
Program running_sums() {
  enum : std::uint8_t { trips, total, sums, iteration, next, piece };
  const auto clear = [](const Int* arguments, Int, Int, void*) { *buffer(arguments, 0) = 0; };
  const auto add = [](const Int* arguments, Int, Int, void*) {
    *buffer(arguments, 2) = *buffer(arguments, 3) = *buffer(arguments, 0) + *buffer(arguments, 1);
  };
  const Expr n = sym::symbol("n");
  const Loop loop{.trips = {.value = n},
                  .starts = {.value = 1},
                  .continues = {.value = 1},
                  .iteration = iteration,
                  .body = {{Block{{{1, {total, iteration, piece, next}}}}}},
                  .carried = {{{total}, {next}}},
                  .collected = {{{piece}, {sums, {n}}}}};
  Program program{.inputs = {{"trips", {DType::i64, {1}}, {n}}},
                  .outputs = {{"total", {DType::i64}}, {"sums", {DType::i64, {n}}}},
                  .buffers = {{input, 0, DType::i64, 1}, {output, 0, DType::i64, 1}, {output, 1, DType::i64, n}},
                  .kernels = {kernel_of(clear, 1), kernel_of(add, 4)},
                  .steps = {{Block{{{0, {total}}}}}, {loop}}};
  program.buffers.resize(piece + 1, {temporary, 0, DType::i64, 1});
  return program;
}

TEST(Executor, RunsALoopOfEveryLength) {
  const Program program = running_sums();
  const Executor executor(program, {}, {});
  for (Int trips = 0; trips < 200; ++trips) {
    const std::vector<Tensor> outputs = executor.run({{i64_tensor({trips}, {1})}}, {}, {});
    ASSERT_EQ(element(outputs[0], 0).integer, trips * (trips - 1) / 2);
    ASSERT_EQ(outputs[1].shape(), Ints{trips});
    for (Int i = 0; i < trips; ++i) ASSERT_EQ(element(outputs[1], i).integer, i * (i + 1) / 2);
  }
}

void read_with_guard_pages(Int position) {
  const auto read = [](const Int* arguments, Int, Int, void*) {
    *buffer(arguments, 1) = buffer(arguments, 0)[arguments[2]];
  };
  const Program program{.inputs = {{"x", {DType::i64, {5}}}},
                        .outputs = {{"y", {DType::i64}}},
                        .buffers = {{input, 0, DType::i64, 5}, {output, 0, DType::i64, 1}},
                        .kernels = {kernel_of(read, 2)},
                        .steps = {{Block{{{0, {0, 1}, {position}}}}}}};
  setenv("FERRULE_GUARD_PAGES", "1", 1);
  const Executor executor(program, {}, {});
  unsetenv("FERRULE_GUARD_PAGES");
  EXPECT_EQ(element(executor.run({{i64_tensor({0, 1, 2, 3, 4}, {5})}}, {}, {}).front(), 0).integer, position);
}

TEST(GuardPagesDeathTest, AReadOneElementPastEitherEndFaults) {
  read_with_guard_pages(0);
  read_with_guard_pages(4);
  EXPECT_DEATH(read_with_guard_pages(-1), "");
  EXPECT_DEATH(read_with_guard_pages(5), "");
}

}  // namespace
}  // namespace ferrule::runtime
