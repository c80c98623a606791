// Whole models under threads and interrupts, and the cores that they may use.
#include <gtest/gtest.h>

#include <climits>
#include <fstream>
#include <thread>

#include "ferrule/ferrule.hpp"
#include "runtime/cores.hpp"

namespace ferrule {
namespace {

Tensor filled(const std::vector<std::int64_t>& shape, float value) {
  Tensor tensor(DType::f32, shape);
  std::ranges::fill(tensor.values<float>(), value);
  return tensor;
}

TEST(Concurrency, EightThreadsCompileRunAndSetParams) {
  Graph graph;
  const Value calls = graph.state("calls", {});
  graph.update(calls, calls + 1.0);
  graph.output("y", matmul(graph.input("x", {"rows", 256}), graph.param("w", filled({256, 256}, 1))) + calls);
  const CompileOptions options = CompileOptions().threads(2).cache_max_bytes(0);
  const Model model = compile(graph, options);
  std::vector<std::jthread> threads;
  for (int thread = 1; thread <= 8; ++thread) {
    threads.emplace_back([&, thread] {
      const Session session = thread > 6 ? compile(graph, options).session() : model.session();
      for (int run = 0; run < 30; ++run) {
        if (thread == 1) model.set_param("w", filled({256, 256}, 1));
        const Tensor y =
            session.run({{"x", filled({run % 3 * 100 + thread, 256}, static_cast<float>(thread))}}).front();
        EXPECT_EQ(std::ranges::count(y.values<float>(), 256 * thread + run), y.size());
      }
    });
  }
}

TEST(Concurrency, TheTightestQuotaCounts) {
  const std::filesystem::path root = testing::TempDir() + "cgroups";
  std::filesystem::remove_all(root);
  const auto write = [&](const char* name, const char* text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  const auto cores_for = [&](const char* membership) {
    write("membership", membership);
    return runtime::quota_cores(root / "membership", root);
  };
  write("slice/job/cpu.max", "max 100000\n");
  EXPECT_EQ(cores_for("0::/slice/job\n"), INT_MAX);
  write("slice/cpu.max", "250000 100000\n");
  EXPECT_EQ(cores_for("0::/slice/job\n"), 3);
  write("cpu/cpu.cfs_quota_us", "-1\n");
  write("cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cores_for("2:cpuset:/slice\n1:cpu,cpuacct:/elsewhere\n0::/\n"), INT_MAX);
  write("cpu/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(cores_for("2:cpuset:/slice\n1:cpu,cpuacct:/elsewhere\n0::/\n"), 1);
}

}  // namespace
}  // namespace ferrule
