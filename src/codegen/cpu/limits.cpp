// What the machine can do at best: multiply with nothing to wait for, and read memory with nothing to compute.
#include "codegen/cpu/limits.hpp"

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

#include "base/memory.hpp"
#include "codegen/cpu/llvm/toolchain.hpp"
#include "codegen/cpu/matrix_unit.hpp"
#include "codegen/cpu/tile.hpp"
#include "runtime/thread_pool.hpp"

namespace ferrule::cpu {
namespace {

constexpr Int tasks_per_thread = 256;
// Larger than any cache.
constexpr Int memory_bytes = 512 << 20;
constexpr Int scratch_bytes = 64 << 10;
constexpr int depth_words = 128;
constexpr int repeats = 64;
// Long enough for a waking thread to have found a core of its own.
constexpr std::chrono::milliseconds measuring_time{250};

/// The best of a few runs, since other programs can only slow one down.
double seconds_for(const Function& f, Int tasks, int threads, const void* argument) {
  Library library;
  const auto function =
      reinterpret_cast<runtime::KernelFunction>(library.load(compile_to_object(f.text(), f.target, 2), Function::name));
  const auto scratch = allocate(scratch_bytes * threads);
  // As a float of either width this is about 0.75. Zeros would use less power, and so run faster.
  std::memset(scratch.get(), 0x3f, scratch_bytes * threads);
  std::vector<runtime::Counter> counters(threads + 1);
  const auto word = reinterpret_cast<Int>(argument);
  const runtime::Work work{function, &word, tasks, 1, threads, counters.data()};
  double best = INFINITY;
  const auto end = std::chrono::steady_clock::now() + measuring_time;
  while (std::chrono::steady_clock::now() < end) {
    const auto start = std::chrono::steady_clock::now();
    runtime::run_steps({&work, 1}, threads, scratch.get(), scratch_bytes);
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

double flops_per_second(const Target& target, DType lhs, int threads) {
  const bool uses_unit = MatrixUnit::multiplies(lhs, target);
  const int rows = uses_unit ? MatrixUnit::side : target.registers >= 32 ? 12 : 6;
  const int lanes = lanes_of(lhs, target);
  const int width = 2 * lanes;
  const Type word = word_type(lhs);
  Function f(target);
  const Operand panel = f.address(f.scratch, i8, scratch_bytes / 2);
  const Operand sums = f.address(panel, i8, scratch_bytes / 4);
  const auto multiply = [&](const Operand&) {
    if (uses_unit)
      return MatrixUnit::multiply(f, {lhs, f.scratch, depth_words * 4 + 64, rows, panel, depth_words, sums});
    Tile tile(f, lhs, rows, 2);
    tile.load(sums);
    // Fused multiplications can share their operands. Others would then be computed only once.
    const int row_pitch = lhs == DType::i16 ? depth_words + 16 : 0;
    // Unrolled, its loads would be gathered in front and spill the sums.
    unrolled_loop(f, depth_words, depth_words, 1, [&](const Operand& base, int offset) {
      tile.accumulate(
          [&](int row) {
            return f.load(word, f.address(f.address(f.scratch, word, base), word, offset + row * row_pitch));
          },
          [&](int column) {
            return f.load(word.times(lanes),
                          f.address(f.address(panel, word, f.mul(base, width)), word, offset * width + column * lanes));
          });
    });
    tile.store(sums);
  };
  const auto all = [&] { f.loop(f.mul(f.begin, repeats), f.mul(f.end, repeats), 1, multiply); };
  if (uses_unit) {
    MatrixUnit::use(f, all);
  } else {
    all();
  }
  const Int tasks = tasks_per_thread * threads;
  return 2.0 * rows * width * depth_words * elements_per_word(lhs) * repeats * static_cast<double>(tasks) /
         seconds_for(f, tasks, threads, nullptr);
}

double bytes_per_second(const Target& target, int threads) {
  constexpr Int task_bytes = 1 << 20;
  // A core has more misses in flight if it reads in several places.
  constexpr Int streams = 4;
  const auto memory = allocate(memory_bytes);
  std::memset(memory.get(), 1, memory_bytes);
  const Type line = i32.times(16);
  Function f(target);
  const Variable seen = f.variable(integer(0, line));
  f.loop(f.begin, f.end, 1, [&](const Operand& task) {
    const Operand start = f.address(f.argument(0, pointer), i8, f.mul(task, task_bytes));
    f.loop(0, task_bytes / streams, line.bytes(), [&](const Operand& at) {
      for (Int i = 0; i < streams; ++i) {
        f.set(seen,
              f.binary("or", f.get(seen), f.load(line, f.address(start, i8, f.add(at, i * task_bytes / streams)))));
      }
    });
  });
  f.store(f.get(seen), f.scratch);
  return memory_bytes / seconds_for(f, memory_bytes / task_bytes, threads, memory.get());
}

}  // namespace

runtime::Limits limits_of(const Target& target, DType lhs, int threads) {
  static std::mutex mutex;
  static std::map<std::tuple<std::string, DType, int>, double> flops;
  static std::map<int, double> bytes;
  const std::scoped_lock lock(mutex);
  double& multiplying = flops[{target.processor.name, lhs, threads}];
  double& reading = bytes[threads];
  if (multiplying == 0) multiplying = flops_per_second(target, lhs, threads);
  if (reading == 0) reading = bytes_per_second(target, threads);
  return {multiplying, reading};
}

}  // namespace ferrule::cpu
