// The arena planner and the thread pool.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "dice.hpp"
#include "runtime/arena.hpp"
#include "runtime/thread_pool.hpp"

namespace ferrule {
namespace {

using runtime::Buffer;

TEST(Arena, BuffersThatAreAliveTogetherNeverOverlap) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const Int alignment = Int{1} << dice.between(3, 9);
    runtime::Program program;
    runtime::Timeline timeline;
    std::vector<int> last_use;
    for (int step = 0; step < 40; ++step) {
      program.buffers.push_back({Buffer::Kind::temporary, 0, DType::f32, dice.between(0, 500)});
      timeline.push_back({step, static_cast<int>(dice.between(std::max(step - 6, 0), step))});
      last_use.push_back(step);
      last_use[timeline.back().back()] = step;
    }
    program.arena_alignment = alignment;
    const auto [offsets, bytes] = plan_arena(program, timeline, {});
    const auto end_of = [&](int buffer) { return offsets[buffer] + *program.buffers[buffer].bytes().constant(); };
    for (int a = 0; a < std::ssize(last_use); ++a) {
      ASSERT_EQ(offsets[a] % alignment, 0) << "seed " << seed;
      ASSERT_LE(end_of(a), bytes) << "seed " << seed;
      for (int b = a + 1; b <= last_use[a]; ++b) {
        ASSERT_TRUE(end_of(a) <= offsets[b] || end_of(b) <= offsets[a]) << "seed " << seed;
      }
    }
  }
}

TEST(Arena, AChainNeedsTwoBuffers) {
  runtime::Program program;
  runtime::Timeline timeline;
  program.buffers.assign(10, {Buffer::Kind::temporary, 0, DType::f32, 64});
  for (int step = 1; step < 10; ++step) timeline.push_back({step - 1, step});
  EXPECT_EQ(plan_arena(program, timeline, {}).bytes, 2 * 256);
}

/// Each step adds the last one's results, reversed, so a task that runs early, twice or never changes the answer.
bool pool_computes_in_order(int threads) {
  constexpr Int tasks = 1000;
  constexpr int steps = 30;
  const auto add_reversed = [](const Int* arguments, Int begin, Int end, void*) {
    auto* before = reinterpret_cast<Int*>(arguments[0]);
    for (Int task = begin; task < end; ++task) before[tasks + task] += before[tasks - 1 - task] + 1;
  };
  Ints rows(tasks * (steps + 1));
  std::iota(rows.begin(), rows.begin() + tasks, 0);
  Ints arguments(steps);
  std::vector<runtime::Counter> counters(steps * (threads + 1));
  std::vector<runtime::Work> work;
  for (int step = 0; step < steps; ++step) {
    arguments[step] = reinterpret_cast<Int>(&rows[step * tasks]);
    work.push_back({add_reversed, &arguments[step], tasks, 7, 1 + step % threads, &counters[step * (threads + 1)]});
  }
  runtime::run_steps(work, threads, nullptr, 0);
  Ints expected(tasks);
  std::iota(expected.begin(), expected.end(), steps);
  return std::ranges::equal(std::span(rows).last(tasks), expected);
}

TEST(ThreadPool, RunsEachTaskOnceAndStepsInOrder) {
  for (const int threads : {1, 2, 5}) EXPECT_TRUE(pool_computes_in_order(threads)) << threads << " threads";
}

TEST(ThreadPool, ServesSeveralCallersAtOnce) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([] {
      for (int run = 0; run < 10; ++run) EXPECT_TRUE(pool_computes_in_order(2));
    });
  }
}

TEST(ThreadPool, SurvivesFork) {
  ASSERT_TRUE(pool_computes_in_order(2));
  const pid_t child = fork();
  if (child == 0) _exit(pool_computes_in_order(2) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace ferrule
